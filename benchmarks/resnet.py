"""ResNet-18 under the protocol of the authors' reference figures, with its outputs stored."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

import captum_metrics as metrics
from captum_faithful import LoadedModel, load_model
from captum_faithful.models.preprocessing import plain

from .harness import Scores, load
from .query_cache import CachedModel

COLUMNS = ("queries", "deletion", "insertion", "ins - del", "PNN", "area", "dis")
Method = Callable[[Any, Tensor], Tensor]


def load_resnet() -> LoadedModel:
    """A plain bilinear resize to 224x224, with no crop."""
    model = load_model("resnet18.a1_in1k", device="cpu")
    whole = plain((224, 224), (224, 224), Image.Resampling.BILINEAR)
    return LoadedModel(**vars(model) | {"_preprocessing": whole})


class Judge:
    def __init__(self, cache: Path) -> None:
        self.loaded = load_resnet()
        self.model = CachedModel(self.loaded.module, cache / "resnet18.sqlite")

    def __call__(self, method: Method, path: Path) -> Scores:
        model, x = self.model, load(self.loaded, path)
        model.n_queries = 0
        maps = method(model, x)
        queries = model.n_queries
        deletion = metrics.deletion(model, x, maps, steps=14)
        insertion = metrics.insertion(model, x, maps, steps=14, kernel_size=11, sigma=5)
        confidence = metrics.pnn(model, x, maps), metrics.area(maps), metrics.dis(model, x, maps)
        scores = (queries, deletion, insertion, insertion - deletion, *confidence)
        return dict(zip(COLUMNS, map(float, scores), strict=True))
