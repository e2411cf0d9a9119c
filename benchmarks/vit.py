"""ViT-B under the protocol of the authors' reference figures."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_common.score.outputs import unwrap
from captum_faithful import LoadedModel, load_model, read_dataset

from .harness import Scores, load, sample_images
from .query_cache import CachedModel

COLUMNS = ("deletion", "insertion", "ins - del")
_BLACK = -1.0


class ReleasedCoIBA(CoIBA):
    """With the default of release 0.1: the paper's fit, shortened."""

    _PRESETS: ClassVar = {
        "fast": replace(
            CoIBA._PRESETS["paper"], n_updates=7, n_noise_samples=1, start=2.0, averaged_share=0.5
        )
    }


def load_vit() -> LoadedModel:
    return load_model("hf:google/vit-base-patch16-224", device="cpu")


def load_siglip(data: Path) -> LoadedModel:
    """As a zero-shot classifier: a softmax over the classes of the first 100 images."""
    dataset = read_dataset(data / "imagenet")
    names = {
        dataset.classes[sample.annotation().labels[0]].name for sample in dataset.samples[:100]
    }
    prompts = [f"This is a photo of a {name.split(',')[0].lower()}." for name in sorted(names)]
    model = load_model("hf:google/siglip-base-patch16-224", prompts=prompts, device="cpu")
    model.module.output_kind = "logits"
    return model


def calibrated(model: LoadedModel, data: Path, cache: Path, kind: type[CoIBA] = CoIBA) -> CoIBA:
    """An explainer with the statistics of 32 photos that no benchmark reports on."""
    file = cache / "CoIBA-32.safetensors"
    if not file.exists():
        photos = (load(model, path) for path in sample_images(data, "calibrate")[-32:])
        CoIBA(model.module).calibrate(photos).save_statistics(file)
    return kind(model.module).load_statistics(file)


class Judge:
    def __init__(self, cache: Path, model: LoadedModel | None = None, half: bool = False) -> None:
        self.loaded, self._half = model or load_vit(), half
        self.model = CachedModel(self.logits, cache / f"vit-base{'-bfloat16' * half}.sqlite")

    def logits(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=self._half):
            return unwrap(self.loaded.module(x)).float()

    def __call__(self, method: Callable[[Tensor], Tensor], path: Path, steps: int = 14) -> Scores:
        x = load(self.loaded, path)
        maps = method(x)
        deletion = float(metrics.deletion(self.model, x, maps, _BLACK, steps=steps))
        insertion = float(metrics.insertion(self.model, x, maps, steps=steps))
        return {"deletion": deletion, "insertion": insertion, "ins - del": insertion - deletion}
