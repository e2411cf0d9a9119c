"""The mean and standard deviation with which a model's inputs are normalised."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

PerChannel = float | Sequence[float] | Tensor


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, pixels: Tensor) -> Tensor:
        """From [0, 1] to the model's input space, for (..., C, H, W)."""
        mean, std = self._for(pixels)
        return (pixels - mean) / std

    def undo(self, inputs: Tensor) -> Tensor:
        mean, std = self._for(inputs)
        return torch.addcmul(mean, inputs, std)

    def rescale(self, differences: Tensor) -> Tensor:
        """The same for differences between pixels, such as noise."""
        return differences / self._for(differences)[1]

    def _for(self, images: Tensor) -> list[Tensor]:
        columns = [images.new_tensor(values)[:, None, None] for values in self]
        return [c if len(c) == images.shape[-3] else c.mean() for c in columns]


IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_HALVES = Normalisation((0.5,) * 3, (0.5,) * 3)
_CLIP = Normalisation((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
# A transformers model does not carry its preprocessing; these are its processors' defaults.
_BY_MODEL_TYPE = {"vit": _HALVES, "beit": _HALVES, "siglip": _HALVES, "clip": _CLIP}


def make_normalisation(
    mean: PerChannel | None, std: PerChannel | None, default: Normalisation
) -> Normalisation:
    """`default`, with whichever of `mean` and `std` is given in its place."""
    made = Normalisation(
        default.mean if mean is None else _floats(mean),
        default.std if std is None else _floats(std),
    )
    if not (all(map(math.isfinite, made.mean + made.std)) and min(made.std) > 0):
        raise ValueError(f"mean must be finite and std positive, not {mean!r} and {std!r}.")
    return made


def configured_normalisation(models: Sequence[nn.Module]) -> Normalisation:
    """What timm, open_clip or transformers attached to the model, or else ImageNet's."""
    for module in (module for model in models for module in model.modules()):
        for name in ("pretrained_cfg", "preprocess_cfg"):
            config: Any = getattr(module, name, None)
            if isinstance(config, Mapping) and "mean" in config and "std" in config:
                return make_normalisation(config["mean"], config["std"], IMAGENET)
        model_type = getattr(getattr(module, "config", None), "model_type", None)
        if model_type in _BY_MODEL_TYPE:
            return _BY_MODEL_TYPE[model_type]
    return IMAGENET


def _floats(values: PerChannel) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten().tolist())
