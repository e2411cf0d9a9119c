"""This module holds the properties of a whole image that a model may take for a sign of a class.

Each can be measured, and changed by some *amount*. If a class differs from the others in one, an
inspection moves the others' images to the class's value, and watches the model. Pixels here are one
image, (C, H, W), in [0, 1].
"""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .pixels import to_photo, to_pixels
from .relief import blurred

# This keeps a ratio finite in a black image.
_DARKEST = 0.02
_JPEG_BLOCK = 8


class Property(NamedTuple):
    """A property says how to measure something of an image, and how to change it.

    Attributes:
        kind: The kind of finding that it gives. Those of one kind share their unit.
        measure: The function from pixels to a number.
        change: The function from pixels, an amount and a random generator to new pixels.
        amounts: The amounts to try, in an order in which the measure rises.
        ordinary: The measure of an ordinary photo. It is None if the change works in only one
            direction, as a blur does.
        less: The word for images that measure less than the others, or None if there is no test.
        more: The word for those that measure more, likewise.
        is_of_file: Whether it concerns the image's file, and not what the model gets of it.
        needs_colour: Whether it is only for images of three channels.
    """

    kind: str
    measure: Callable[[Tensor], float]
    change: Callable[[Tensor, float, torch.Generator], Tensor]
    amounts: Sequence[float]
    ordinary: float | None
    less: str | None
    more: str | None
    is_of_file: bool = False
    needs_colour: bool = False


def _channel_weights(hue: float) -> Tensor:
    """Return how far each channel lies in the direction of a hue, which is given in degrees."""
    return (hue - torch.tensor([0.0, 120, 240])).deg2rad().cos()


def _tint(hue: float, pixels: Tensor) -> float:
    return float((pixels.mean((1, 2)) + _DARKEST).log() @ _channel_weights(hue)) / 1.5


def _tinted(hue: float, pixels: Tensor, amount: float, _: torch.Generator) -> Tensor:
    return pixels * (amount * _channel_weights(hue)).exp()[:, None, None]


def _brightness(pixels: Tensor) -> float:
    return float((pixels.mean() + _DARKEST).log())


def _brightened(pixels: Tensor, amount: float, _: torch.Generator) -> Tensor:
    return pixels * 2**amount


def _contrast(pixels: Tensor) -> float:
    grey = pixels.mean(0)
    return float(((grey.std() + _DARKEST / 10) / (grey.mean() + _DARKEST)).log())


def _contrasted(pixels: Tensor, amount: float, _: torch.Generator) -> Tensor:
    return torch.lerp(pixels.mean(), pixels, 2**amount)


def _saturation(pixels: Tensor) -> float:
    return float((pixels.amax(0) - pixels.amin(0)).mean() / (pixels.mean() + _DARKEST))


def _saturated(pixels: Tensor, amount: float, _: torch.Generator) -> Tensor:
    return torch.lerp(pixels.mean(0), pixels, amount)


def _sharpness(pixels: Tensor) -> float:
    """Return how much fine detail there is, relative to the coarser detail."""
    grey = pixels.mean(0)[None, None]
    fine = (grey - blurred(grey, 0.7)).std()
    coarse = (grey - blurred(grey, 3.0)).std()
    return float(((fine + 1e-4) / (coarse + 1e-3)).log())


def _softened(pixels: Tensor, amount: float, _: torch.Generator) -> Tensor:
    """Blur the pixels. The amount is the blur's sigma, as a share of the longer side."""
    return blurred(pixels[None], amount * max(pixels.shape[1:]))[0]


def _noise(pixels: Tensor) -> float:
    """Return how rough the smoothest quarter of the image is, where no edge can be the cause."""
    roughness = pixels.mean(0).diff(2, dim=0).diff(2, dim=1).abs()
    return float((blurred(roughness[None, None], 2.0).quantile(0.25) + 1e-3).log())


def _noisy(pixels: Tensor, amount: float, generator: torch.Generator) -> Tensor:
    return pixels + amount * torch.randn(pixels.shape, generator=generator)


def _blockiness(pixels: Tensor) -> float:
    """Return how much larger the steps are between JPEG's blocks than within them."""
    grey = pixels.mean(0)
    ratios = []
    for steps in (grey.diff(dim=0).abs().mean(1), grey.diff(dim=1).abs().mean(0)):
        between_blocks = steps[_JPEG_BLOCK - 1 :: _JPEG_BLOCK]
        ratios.append((between_blocks.mean() + 1e-4) / (steps.mean() + 1e-4))
    return float(torch.stack(ratios).log().mean().nan_to_num())


def _compressed(pixels: Tensor, amount: float, _: torch.Generator) -> Tensor:
    """Save the pixels as a JPEG file, whose quality is the amount, and read them again."""
    buffer = io.BytesIO()
    to_photo(pixels).save(buffer, "JPEG", quality=round(amount))
    with Image.open(buffer) as photo:
        return to_pixels(photo)


def _colour(hue: float, less: str, more: str) -> Property:
    amounts = np.linspace(-0.9, 0.9, 7).tolist()
    measure = partial(_tint, hue)
    change = partial(_tinted, hue)
    return Property("colour", measure, change, amounts, 0.0, less, more, needs_colour=True)


# The names are stored in inspection.json, with amounts whose meaning must therefore never change.
PROPERTIES = {
    "red": _colour(0, less="more cyan", more="redder"),
    "orange": _colour(30, less="more sky blue", more="more orange"),
    "yellow": _colour(60, less="bluer", more="yellower"),
    "lime": _colour(90, less="more violet", more="more lime green"),
    "green": _colour(120, less="more magenta", more="greener"),
    "sea green": _colour(150, less="pinker", more="more sea green"),
    "brightness": Property(
        "brightness",
        _brightness,
        _brightened,
        amounts=(-3, -2, -1, -0.5, 0, 0.5, 1, 2),
        ordinary=-0.75,
        less="darker",
        more="brighter",
    ),
    "contrast": Property(
        "contrast",
        _contrast,
        _contrasted,
        amounts=(-3, -2, -1, -0.5, 0, 0.5, 1, 2),
        ordinary=-0.8,
        less="lower in contrast",
        more="higher in contrast",
    ),
    "saturation": Property(
        "saturation",
        _saturation,
        _saturated,
        amounts=(0, 0.3, 0.6, 1, 1.5, 2, 3),
        ordinary=0.3,
        less="greyer",
        more="more colourful",
        needs_colour=True,
    ),
    "sharpness": Property(
        "sharpness",
        _sharpness,
        _softened,
        amounts=(0.03, 0.015, 0.01, 0.007, 0.005, 0.003, 0.001),
        ordinary=None,
        less="blurrier",
        more=None,
    ),
    "noise": Property(
        "noise",
        _noise,
        _noisy,
        amounts=(0, 0.01, 0.02, 0.04, 0.07, 0.12, 0.25),
        ordinary=None,
        less=None,
        more="noisier",
        is_of_file=True,
    ),
    "compression": Property(
        "JPEG quality",
        _blockiness,
        _compressed,
        amounts=(90, 60, 40, 25, 15, 10, 6, 3),
        ordinary=None,
        less=None,
        more="more heavily compressed",
        is_of_file=True,
    ),
}


def separation(values: np.ndarray, other_values: np.ndarray) -> float:
    """Return the chance that one of the values exceeds one of the others. It is their AUC."""
    return float(np.sign(values[:, None] - other_values).mean() + 1) / 2
