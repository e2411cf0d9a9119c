"""ResNet-18 under the protocol of the authors' reference figures, with its outputs stored."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

import captum_metrics as metrics
from captum_faithful import LoadedModel, load_model
from captum_faithful.models.preprocessing import Preprocessing
from captum_mhe import MHEExplanation, fit_confidence

from .harness import Scores, load
from .query_cache import CachedModel

COLUMNS = ("queries", "deletion", "insertion", "ins - del", "PNN", "area")
FIT_COLUMNS = ("dis unfitted", "dis fitted", "area fitted", "within 0.02")
Method = Callable[[Any, Tensor], Tensor | MHEExplanation]


def load_resnet() -> LoadedModel:
    """A plain bilinear resize to 224x224, with no crop."""
    model = load_model("resnet18.a1_in1k", device="cpu")
    plain = Preprocessing((224, 224), (224, 224), Image.Resampling.BILINEAR)
    return LoadedModel(**vars(model) | {"_preprocessing": plain})


class Judge:
    def __init__(self, cache: Path) -> None:
        self.loaded = load_resnet()
        self.model = CachedModel(self.loaded.module, cache / "resnet18.sqlite")

    def __call__(self, method: Method, path: Path) -> Scores:
        """All but the "fitted" scores are of the map as the method returns it."""
        model, x = self.model, load(self.loaded, path)
        model.n_queries = 0
        result = method(model, x)
        queries = model.n_queries
        maps = result if isinstance(result, Tensor) else result.attribution
        deletion = metrics.deletion(model, x, maps, steps=14)
        insertion = metrics.insertion(model, x, maps, steps=14, kernel_size=11, sigma=5)
        unfitted, diagnostics = metrics.dis(model, x, maps), {}
        if isinstance(result, MHEExplanation):
            unfitted = (result.confidence - result.unfitted_confidence).abs()
            names = ("acceptance_rate", "effective_sample_size", "chain_agreement")
            diagnostics = {name: getattr(result, name) for name in names}
        fitted = maps if getattr(method, "fits_itself", False) else fit_confidence(model, x, maps)
        distance = metrics.dis(model, x, fitted)
        scores = {
            "queries": queries,
            "deletion": deletion,
            "insertion": insertion,
            "ins - del": insertion - deletion,
            "PNN": metrics.pnn(model, x, maps),
            "area": metrics.area(maps),
            "dis unfitted": unfitted,
            "dis fitted": distance,
            "area fitted": metrics.area(fitted),
            "within 0.02": distance <= 0.02,
        }
        return {key: float(value) for key, value in (scores | diagnostics).items()}


class Ours:
    """One of our explainers with some options, at seed 0."""

    def __init__(self, kind: type, **options: Any) -> None:
        self._kind, self._options = kind, options
        self.fits_itself = hasattr(kind, "explain_classes") and options.get("preset") != "paper"

    def __call__(self, model: Any, x: Tensor) -> Tensor | MHEExplanation:
        explainer = self._kind(model)
        return getattr(explainer, "explain", explainer.attribute)(x, seed=0, **self._options)
