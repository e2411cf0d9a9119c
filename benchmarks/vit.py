"""ViT-B under the protocol of the authors' reference figures."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_faithful import LoadedModel, load_model

from .harness import Scores, load, sample_images
from .query_cache import CachedModel

COLUMNS = ("deletion", "insertion", "ins - del")
_BLACK = -1.0


def load_vit() -> LoadedModel:
    return load_model("hf:google/vit-base-patch16-224", device="cpu")


def calibrated(
    model: LoadedModel, data: Path, cache: Path, kind: type = CoIBA, n_photos: int = 32
) -> CoIBA:
    """An explainer with the statistics of photos that no benchmark reports on."""
    file = cache / f"{kind.__name__}-{n_photos}.safetensors"
    if not file.exists():
        photos = (load(model, path) for path in sample_images(data, "calibrate")[-n_photos:])
        kind(model.module).calibrate(photos).save_statistics(file)
    return kind(model.module).load_statistics(file)


class Judge:
    def __init__(self, cache: Path) -> None:
        self.loaded = load_vit()
        self.model = CachedModel(self.logits, cache / "vit-base.sqlite")

    def logits(self, x: Tensor) -> Tensor:
        return self.loaded.module(x).logits

    def __call__(self, method: Callable[[Tensor], Tensor], path: Path) -> Scores:
        x = load(self.loaded, path)
        maps = method(x)
        deletion = float(metrics.deletion(self.model, x, maps, _BLACK, steps=14))
        insertion = float(metrics.insertion(self.model, x, maps, steps=14))
        return {"deletion": deletion, "insertion": insertion, "ins - del": insertion - deletion}
