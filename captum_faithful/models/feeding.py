"""This module chooses the preprocessing that feeds a model.

It follows the user's arguments, or else the model's library. If neither says how the images were
prepared, it raises an error: a wrong guess would still give maps that look plausible.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captum_common.normalisation import Normalisation, PerChannel, make_normalisation

from ..images import PixelRange, is_deep, to_deep
from ..names import find_function
from .loaded import ModelParts
from .preprocessing import (
    Preprocessing,
    Size,
    Transform,
    gives_one_size,
    image_mode,
    measure_transform,
    noise_photo,
    plain,
)

# A candidate makes a preprocessing, or raises a ValueError. It is called only if it is needed.
Candidate = Callable[[], Preprocessing]

# ImageNet's usual preprocessing crops 224 of 256 pixels.
_IMAGENET_SIZE = (224, 224)
_IMAGENET_CROP_SHARE = 0.875

# A transform is repeated this often to see whether it is random. The chance of missing a random
# flip is then below 1 in 30,000.
_REPEATS = 16

# A transform counts as linear if an image of this 8-bit grey comes back, to within the tolerance,
# after it is transformed and the measured normalisation is undone.
_GREY_LEVEL = 102
_GREY_TOLERANCE = 0.01

_TRANSFORM_CONTRACT = (
    "transform must turn one PIL image into a float tensor (C, H, W), with C = 1 or 3"
)


@dataclass(frozen=True)
class Feeding:
    """This record holds the arguments of `load_model` that describe the model's input."""

    transform: Transform | str | None
    size: Size | None
    mean: PerChannel | None
    std: PerChannel | None
    pixel_range: PixelRange

    def input_size(self) -> Size | None:
        """Return the size that the user gave, or that their transform produces, if any.

        Some networks, such as a ViT, have to be built for their input size.
        """
        if self.size is not None or self._custom_transform is None:
            return self.size
        outcome = self._colour_outcome
        # An error is not final yet, since the transform may still work on grey images.
        return None if isinstance(outcome, ValueError) else outcome.size

    def candidates(self, name: str, parts: ModelParts) -> list[Candidate]:
        """Return the preprocessings to try on the network, in order.

        Usually there are two, for colour and for grey, since only a run can show which of them the
        network takes.
        """
        if self._custom_transform is not None:
            return [self._custom_in_colour, partial(self._measure_custom, n_channels=1)]
        if self.pixel_range is not None:
            raise ValueError(
                "load_model's pixel_range is for a transform of your own. Pass it to read_dataset "
                "or read_image instead."
            )
        return [partial(self._with_overrides, base) for base in self._bases(name, parts)]

    @cached_property
    def _custom_transform(self) -> Transform | None:
        """Return the user's own function, if they gave one."""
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

    @cached_property
    def _colour_outcome(self) -> Preprocessing | ValueError:
        """Measure the user's transform on colour images, and return the result or the error.

        It is cached because it is needed both before and after the network is built.
        """
        try:
            return self._measure_custom(n_channels=3)
        except ValueError as error:
            return error

    def _custom_in_colour(self) -> Preprocessing:
        if isinstance(self._colour_outcome, ValueError):
            raise self._colour_outcome
        return self._colour_outcome

    # A transform that standardises each image divides by zero on our single-colour test images.
    @np.errstate(all="ignore")
    def _measure_custom(self, n_channels: int) -> Preprocessing:
        """Check the user's transform on images with this many channels, and describe it."""
        if self.mean is not None or self.std is not None:
            raise ValueError("Your transform holds the normalisation. Leave mean and std out.")
        mode = image_mode(n_channels)
        transform = self._custom_with_fixed_size(mode)
        typical_input = _checked_output(transform, noise_photo(width=96, height=64).convert(mode))

        preprocessing = measure_transform(transform, "bilinear", n_channels)
        preprocessing = replace(preprocessing, is_custom=True, pixel_range=self.pixel_range)
        if self.size is not None and self.size != preprocessing.size:
            raise ValueError(f"The transform gives the size {preprocessing.size}. Leave size out.")
        if _is_linear(preprocessing):
            return preprocessing
        # No mean and std describe this transform, so take a pair that is good enough for drawing.
        normalisation = _normalisation_spanning(typical_input)
        return replace(preprocessing, normalisation=normalisation, bgr=False, is_linear=False)

    def _custom_with_fixed_size(self, mode: str) -> Transform:
        """Return the user's transform, with a resize before it if it has none of its own."""
        assert self._custom_transform is not None
        transform = _CheckedTransform(self._custom_transform, self.pixel_range)
        if gives_one_size(transform, mode):
            return transform
        if self.size is None:
            raise ValueError(
                "The transform gives each image a size of its own. Add the size that the "
                "model takes, as in size=(32, 32) (--size 32x32)."
            )
        return replace(transform, resize=self.size)

    def _bases(self, name: str, parts: ModelParts) -> list[Preprocessing]:
        """Return the preprocessings to which the user's size, mean and std are then applied."""
        if self.transform == "imagenet":
            size = parts.size or _IMAGENET_SIZE
            height, width = size
            resize = round(height / _IMAGENET_CROP_SHARE) if height == width else size
            return [plain(size, resize, n_channels=3), plain(size, resize, n_channels=1)]

        is_fully_described = all(value is not None for value in (self.size, self.mean, self.std))
        library_applies = self.transform == "library" or not parts.is_retrained
        if parts.preprocessing is not None and library_applies:
            colour = parts.preprocessing
        elif is_fully_described:
            colour = plain(n_channels=3)
        else:
            raise ValueError(self._missing_preprocessing_message(name, parts))
        # The library's values are for colour images. So grey images are tried only if the user's
        # size, mean and std replace all of those values.
        return [colour, plain(n_channels=1)] if is_fully_described else [colour]

    def _with_overrides(self, base: Preprocessing) -> Preprocessing:
        """Return the preprocessing with whichever of size, mean and std the user gave."""
        normalisation = make_normalisation(self.mean, self.std, base.normalisation)
        if self.mean is not None:
            _check_one_per_channel(normalisation.mean, base.n_channels)
        if self.std is not None:
            _check_one_per_channel(normalisation.std, base.n_channels)
        if self.mean is not None and max(normalisation.mean) > 1:
            raise ValueError("mean and std are for pixels from 0 to 1. Divide yours by 255.")

        preprocessing = base
        if normalisation != base.normalisation:
            preprocessing = preprocessing.renormalised(normalisation)
        if self.size is not None:
            preprocessing = preprocessing.resized(self.size)
        return preprocessing

    def _missing_preprocessing_message(self, name: str, parts: ModelParts) -> str:
        library = parts.preprocessing
        usual_size = _IMAGENET_SIZE if library is None else library.size
        height, width = self.size or parts.size or usual_size
        message = (
            f"{name} does not say how its images were prepared. Add one of these. (1) The "
            "transform that you validate with: transform=my_transform (--transform "
            "python:MODULE:NAME). (2) For a plain resize, your values of "
            f"size={(height, width)}, mean=0, std=1 (--size {height}x{width} --mean 0 --std 1); "
            "these leave the pixels from 0 to 1, and std=1/255 gives 0 to 255. (3) For ImageNet's "
            'resize, centre crop and normalisation: transform="imagenet" (--transform imagenet).'
        )
        if library is not None:
            message += (
                " (4) If it was tuned with the pretrained model's own preprocessing: "
                'transform="library" (--transform library).'
            )
        return message


@dataclass(frozen=True)
class _CheckedTransform:
    """This transform calls the user's function, and explains what is wrong if it misbehaves.

    Attributes:
        function: The user's transform.
        pixel_range: The values for black and white, if the function takes more than 8 bits.
        resize: The size to give an image first, if the function does not resize it.
    """

    function: Transform
    pixel_range: PixelRange
    resize: Size | None = None

    def __call__(self, image: Image.Image) -> Tensor:
        if self.pixel_range is not None and not is_deep(image):  # Our test images have 8 bits.
            image = to_deep(image, self.pixel_range)
        if self.resize is not None:
            height, width = self.resize
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        try:
            inputs = torch.as_tensor(self.function(image))
        except Exception as error:  # The user's code may raise anything.
            raise ValueError(
                f"{_TRANSFORM_CONTRACT}, but it fails on one of mode {image.mode} ({error!r}). If "
                "it takes an array, pass lambda image: my_transform(numpy.array(image)), which is "
                "RGB and not BGR."
            ) from error
        if not inputs.is_floating_point() or inputs.ndim != 3 or len(inputs) not in (1, 3):
            shape = tuple(inputs.shape)
            raise ValueError(
                f"{_TRANSFORM_CONTRACT}, but it gives {inputs.dtype} of shape {shape}."
            )
        # The transforms of torchvision.transforms.v2 return a subclass of Tensor.
        return inputs.as_subclass(Tensor).float()


def _checked_output(transform: Transform, photo: Image.Image) -> Tensor:
    """Return the transformed photo, after checking that it is neither uniform nor random."""
    output = transform(photo)
    has_contrast = output.min() < output.max()  # This is also false if there is a NaN.
    if not has_contrast:
        raise ValueError("The transform gives NaN, or one value throughout, for a photo.")
    if not all(output.equal(transform(photo)) for _ in range(_REPEATS)):
        raise ValueError(
            "The transform gives another result each time. Pass the one that you validate "
            "with, which has no random augmentation."
        )
    return output


def _is_linear(preprocessing: Preprocessing) -> bool:
    """Tell whether the mean and std, measured on a black and a white image, also hold for grey."""
    height, width = preprocessing.size
    grey_image = Image.new("RGB", (64, 64), (_GREY_LEVEL,) * 3)
    restored_grey = preprocessing.pixels(grey_image)[:, height // 2, width // 2]
    restores_grey = bool(((restored_grey - _GREY_LEVEL / 255).abs() < _GREY_TOLERANCE).all())
    # A transform that inverts the image has a negative std.
    return restores_grey and min(preprocessing.normalisation.std) > 0


def _normalisation_spanning(inputs: Tensor) -> Normalisation:
    """Return the normalisation that maps 0 to the lowest of these values, and 1 to the highest."""
    low = inputs.min().item()
    high = inputs.max().item()
    return Normalisation(mean=(low / (low - high),), std=(1 / (high - low),))


def _check_one_per_channel(values: tuple[float, ...], n_channels: int) -> None:
    if len(values) not in (1, n_channels):
        raise ValueError(f"mean and std need 1 or {n_channels} values, not {len(values)}.")
