"""How a model is fed: as the user says, or else as its library says. Nothing else is assumed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captum_common.normalisation import Normalisation, PerChannel, make_normalisation

from ..images import PixelRange, in_range, is_deep
from ..names import find_function
from .loaded import ModelParts
from .preprocessing import (
    Preprocessing,
    Size,
    Transform,
    gives_one_size,
    measured,
    noise_photo,
    plain,
)

_IMAGENET_SIZE = (224, 224)
_IMAGENET_CROP = 0.875  # of the resized image
_REPEATS = 16  # a random flip goes unnoticed once in 30,000 times
_UNTOLD = (
    "{name} does not say how its images were prepared. Add one of these. (1) The transform that "
    "you validate with: transform=my_transform (--transform python:MODULE:NAME). (2) For a plain "
    "resize, your values of size={size}, mean=0, std=1 (--size {size_flag} --mean 0 --std 1); "
    "these leave the pixels from 0 to 1, and std=1/255 gives 0 to 255. (3) For ImageNet's "
    'resize, centre crop and normalisation: transform="imagenet" (--transform imagenet).'
)
_AS_PRETRAINED = (
    " (4) If it was tuned with the pretrained model's own preprocessing: "
    'transform="library" (--transform library).'
)


@dataclass(frozen=True)
class Feeding:
    """The arguments of `load_model` that describe the model's input."""

    transform: Transform | str | None
    size: Size | None
    mean: PerChannel | None
    std: PerChannel | None
    pixel_range: PixelRange

    @property
    def function(self) -> Transform | None:
        """Return the user's own transform, if there is one."""
        if self.transform in (None, "imagenet", "library"):
            return None
        if isinstance(self.transform, str) and self.transform.startswith("python:"):
            return find_function(self.transform.removeprefix("python:"))
        if not callable(self.transform):
            raise ValueError(
                'transform must be a function, "imagenet", "library" or "python:MODULE:NAME", '
                f"not {self.transform!r}."
            )
        return self.transform

    def input_size(self) -> Size | None:
        """Return the size that the user gave or implied, for a network that is built for one."""
        if self.size is None and self.function is not None:
            with suppress(ValueError):  # `candidates` tries it in grey too, and has the last word
                return self._from_function(self.function, n_channels=3).size
        return self.size

    def candidates(self, name: str, parts: ModelParts) -> list[Callable[[], Preprocessing]]:
        """Return how to make the preprocessing, and then its grey form if the network must tell."""
        library = parts.preprocessing
        if self.function is not None:
            return [partial(self._from_function, self.function, n) for n in (3, 1)]
        if self.pixel_range is not None:
            raise ValueError(
                "load_model's pixel_range is for a transform of your own. Pass it to read_dataset "
                "or read_image instead."
            )
        is_told = all(value is not None for value in (self.size, self.mean, self.std))
        if self.transform == "imagenet":
            size = parts.size or _IMAGENET_SIZE
            resize = round(size[0] / _IMAGENET_CROP) if size[0] == size[1] else size
            bases = [plain(size, resize, n_channels=n) for n in (3, 1)]
        elif library is not None and (self.transform == "library" or not parts.is_retrained):
            bases = [library, plain(n_channels=1)] if is_told else [library]
        elif is_told:
            bases = [plain(n_channels=n) for n in (3, 1)]
        else:
            height, width = self.size or parts.size or (library.size if library else _IMAGENET_SIZE)
            message = _UNTOLD.format(name=name, size=(height, width), size_flag=f"{height}x{width}")
            raise ValueError(message if library is None else message + _AS_PRETRAINED)
        return [partial(self._overridden, base) for base in bases]

    def _overridden(self, base: Preprocessing) -> Preprocessing:
        normalisation = make_normalisation(self.mean, self.std, base.normalisation)
        for given, values in zip((self.mean, self.std), normalisation, strict=True):
            if given is not None and len(values) not in (1, base.n_channels):
                raise ValueError(
                    f"mean and std need 1 or {base.n_channels} values, not {len(values)}."
                )
        if self.mean is not None and max(normalisation.mean) > 1:
            raise ValueError("mean and std are for pixels from 0 to 1. Divide yours by 255.")
        if normalisation != base.normalisation:
            base = base.renormalised(normalisation)
        return base if self.size is None else base.resized(self.size)

    @np.errstate(all="ignore")  # a scale for each image divides by zero on the flat probes
    def _from_function(self, function: Transform, n_channels: int) -> Preprocessing:
        if self.mean is not None or self.std is not None:
            raise ValueError("Your transform holds the normalisation. Leave mean and std out.")
        mode = "L" if n_channels == 1 else "RGB"
        transform = partial(_transformed, function, None, self.pixel_range)
        if not gives_one_size(transform, mode):
            if self.size is None:
                raise ValueError(
                    "The transform gives each image a size of its own. Add the size that the "
                    "model takes, as in size=(32, 32) (--size 32x32)."
                )
            transform = partial(_transformed, function, self.size, self.pixel_range)
        photo = noise_photo(96, 64).convert(mode)
        first = transform(photo)
        if not first.min() < first.max():
            raise ValueError("The transform gives NaN, or one value throughout, for a photo.")
        if any(not first.equal(transform(photo)) for _ in range(_REPEATS)):
            raise ValueError(
                "The transform gives another result each time. Pass the one that you validate "
                "with, which has no random augmentation."
            )
        preprocessing = replace(
            measured(transform, "bilinear", n_channels), is_users=True, pixel_range=self.pixel_range
        )
        if self.size not in (None, preprocessing.size):
            raise ValueError(f"The transform gives the size {preprocessing.size}. Leave size out.")
        if _is_linear(preprocessing):
            return preprocessing
        low, high = first.min().item(), first.max().item()
        span = Normalisation((low / (low - high),), (1 / (high - low),))
        return replace(preprocessing, normalisation=span, bgr=False, is_linear=False)


def _transformed(
    function: Transform, size: Size | None, pixel_range: PixelRange, image: Image.Image
) -> Tensor:
    expected = "transform must turn one PIL image into a float tensor (C, H, W), with C = 1 or 3"
    if pixel_range is not None and not is_deep(image):  # as our probes are not
        image = in_range(image, pixel_range)
    if size is not None:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    try:
        x = torch.as_tensor(function(image))
    except Exception as error:  # it is the user's code
        raise ValueError(
            f"{expected}, but it fails on one of mode {image.mode} ({error!r}). If it takes an "
            "array, pass lambda image: my_transform(numpy.array(image)), which is RGB and not BGR."
        ) from error
    if not x.is_floating_point() or x.ndim != 3 or len(x) not in (1, 3):
        raise ValueError(f"{expected}, but it gives {x.dtype} of shape {tuple(x.shape)}.")
    return x.as_subclass(Tensor).float()


def _is_linear(preprocessing: Preprocessing) -> bool:
    """Tell whether the mean and the std that black and white gave also hold for a grey."""
    height, width = preprocessing.size
    grey = preprocessing.pixels(Image.new("RGB", (64, 64), (102, 102, 102)))
    fits_grey = ((grey[:, height // 2, width // 2] - 0.4).abs() < 0.01).all()
    return bool(fits_grey) and min(preprocessing.normalisation.std) > 0
