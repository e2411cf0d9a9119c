"""A normalisation is the mean and the standard deviation that turn pixels into a model's inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .storage import all_modules_of

# The user may give one number for all the channels, or a number for each.
PerChannel = float | Sequence[float] | Tensor


class Normalisation(NamedTuple):
    """A normalisation maps pixels in [0, 1] to (pixels - mean) / std, channel by channel.

    Its methods take tensors of shape (..., C, H, W).
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, pixels: Tensor) -> Tensor:
        """Turn pixels in [0, 1] into the model's inputs."""
        mean = _broadcastable(self.mean, pixels)
        std = _broadcastable(self.std, pixels)
        return (pixels - mean) / std

    def undo(self, inputs: Tensor) -> Tensor:
        """Turn the model's inputs back into pixels, which are mean + inputs * std."""
        mean = _broadcastable(self.mean, inputs)
        std = _broadcastable(self.std, inputs)
        return torch.addcmul(mean, inputs, std)

    def rescale(self, differences: Tensor) -> Tensor:
        """Turn differences between pixels, such as noise, into differences between inputs."""
        return differences / _broadcastable(self.std, differences)


IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_MINUS_ONE_TO_ONE = Normalisation(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
_CLIP = Normalisation(
    mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711)
)
# A transformers model does not carry its preprocessing, so these are its processor's defaults.
_BY_MODEL_TYPE = {
    "vit": _MINUS_ONE_TO_ONE,
    "beit": _MINUS_ONE_TO_ONE,
    "siglip": _MINUS_ONE_TO_ONE,
    "clip": _CLIP,
}
# timm and open_clip attach their preprocessing to a model under these names.
_CONFIG_ATTRIBUTES = ("pretrained_cfg", "preprocess_cfg")


def make_normalisation(
    mean: PerChannel | None, std: PerChannel | None, default: Normalisation
) -> Normalisation:
    """Check a mean and a standard deviation, and take whichever is None from `default`."""
    means = default.mean if mean is None else _as_floats(mean)
    stds = default.std if std is None else _as_floats(std)
    are_finite = all(math.isfinite(value) for value in means + stds)
    if not are_finite or min(stds) <= 0:
        raise ValueError(f"mean must be finite and std positive, not {mean!r} and {std!r}.")
    return Normalisation(means, stds)


def configured_normalisation(models: Sequence[nn.Module]) -> Normalisation:
    """Return the normalisation that the model's library implies, or else ImageNet's."""
    for module in all_modules_of(models):
        for attribute in _CONFIG_ATTRIBUTES:
            config = getattr(module, attribute, None)
            if isinstance(config, Mapping) and "mean" in config and "std" in config:
                return make_normalisation(config["mean"], config["std"], IMAGENET)
        transformers_config = getattr(module, "config", None)
        model_type = getattr(transformers_config, "model_type", None)
        if model_type in _BY_MODEL_TYPE:
            return _BY_MODEL_TYPE[model_type]
    return IMAGENET


def _broadcastable(per_channel: tuple[float, ...], images: Tensor) -> Tensor:
    """Return the values as a tensor that broadcasts to the images.

    If the images have another number of channels, as grey ones do, the values are averaged.
    """
    values = images.new_tensor(per_channel)[:, None, None]
    n_channels = images.shape[-3]
    return values if len(values) == n_channels else values.mean()


def _as_floats(values: PerChannel) -> tuple[float, ...]:
    tensor = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    return tuple(tensor.flatten().tolist())
