"""This module describes a model's preprocessing, which turns a PIL image into the model's input.

To draw a map or to place a box, we must know a transform's normalisation and its crop. A transform
may be any function, so we measure these by passing test images through it.

"Pixels" are (C, H, W) in [0, 1] and in RGB order. "Inputs" are what the model takes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captum_common.normalisation import IMAGENET, Normalisation

from ..images import PixelRange, deep_original, to_eight_bits
from ..limits import MOST_ASPECT_RATIO

Transform = Callable[[Image.Image], Tensor]

# A size is a height and a width, in this order. Pillow has them the other way round.
Size = tuple[int, int]

# These are the sizes of the test images, in Pillow's order: (width, height).
_SQUARE = (64, 64)
_WIDE = (96, 48)

# A measured mean or std is rounded to this many decimals, which removes the error of float32.
_DECIMALS = 6

# Padding looks the same for every image. So a pixel of the model's input comes from the image if
# its value for a white image exceeds its value for a black one by more than this.
_FULL_CONTRAST = 0.99


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """A preprocessing is a transform together with what is known about it.

    Attributes:
        transform: The function from a PIL image to the model's input.
        size: The height and width of the model's input.
        normalisation: The mean and std that the transform applies.
        n_channels: The number of channels of the model's input.
        mode: The Pillow mode of the images that the transform takes, "RGB" or "L".
        interpolation: The filter to use if the images are to be resized to another size.
        bgr: Whether the model takes its channels in the order blue, green, red.
        any_shape: Whether the model can take a whole image in its original proportions.
        is_linear: Whether the transform changes brightness only by the mean and std. If it does
            not, as with a gamma curve, `normalisation.undo` merely maps the model's usual inputs
            to [0, 1]. That is enough for drawing, and for pasting a part of one input into another.
        is_custom: Whether the transform is the user's own function.
        pixel_range: The values for black and white, if the user's transform takes images of more
            than 8 bits.
    """

    transform: Transform
    size: Size
    normalisation: Normalisation
    n_channels: int
    mode: str
    interpolation: Image.Resampling
    bgr: bool = False
    any_shape: bool = False
    is_linear: bool = True
    is_custom: bool = False
    pixel_range: PixelRange = None

    def __call__(self, image: Image.Image) -> Tensor:
        """Return the model's input for an image, (C, H, W)."""
        if max(image.size) > MOST_ASPECT_RATIO * min(image.size):
            raise ValueError(
                f"The image is over {MOST_ASPECT_RATIO} times as long as it is wide. Crop it first."
            )
        inputs = self.transform(self._prepare_for_transform(image))
        if inputs.shape[1:] != self.size:
            raise ValueError(
                "This model's preprocessing gives each image a size of its own. Choose one for "
                "all, with --size."
            )
        return inputs

    def pixels(self, image: Image.Image) -> Tensor:
        """Return the pixels that the model sees of an image."""
        return self.to_pixels(self(image))

    def to_pixels(self, inputs: Tensor) -> Tensor:
        """Undo the normalisation, and clamp the result to [0, 1]."""
        return self.to_unclamped_pixels(inputs).clamp(0, 1)

    def to_unclamped_pixels(self, inputs: Tensor) -> Tensor:
        """Undo the normalisation. This is the exact inverse of `from_pixels`."""
        pixels = self.normalisation.undo(inputs)
        return pixels.flip(-3) if self.bgr else pixels

    def from_pixels(self, pixels: Tensor) -> Tensor:
        """Turn pixels into the model's inputs, without resizing them."""
        return _normalise(pixels, self.normalisation, self.bgr)

    def check_linear(self, purpose: str) -> None:
        """Raise an error that names the purpose, unless the transform is linear."""
        if not self.is_linear:
            raise ValueError(
                f"{purpose} needs a transform that changes brightness only by a fixed mean and "
                "std. Move the step that does more, and every step after it, into the network."
            )

    def blank(self, device: torch.device) -> Tensor:
        """Return an input of zeros, (1, C, H, W), which is the mean colour, to try a model on."""
        return torch.zeros(1, self.n_channels, *self.size, device=device)

    def probe(self) -> Tensor:
        """Return a batch of one fixed noise image. An input of zeros may get no response."""
        height, width = self.size
        return self(noise_photo(width, height)).unsqueeze(0)

    def renormalised(self, normalisation: Normalisation) -> "Preprocessing":
        """Return a preprocessing with the same resize and crop, and another mean and std."""
        transform = partial(_apply_and_normalise, self.pixels, normalisation, self.bgr)
        return replace(self, transform=transform, normalisation=normalisation)

    def resized(self, size: Size, any_shape: bool = False) -> "Preprocessing":
        """Return a preprocessing that resizes the whole image to this size, without a crop."""
        uncropped = plain(
            size=size,
            resize=size,
            interpolation=self.interpolation,
            normalisation=self.normalisation,
            n_channels=self.n_channels,
            bgr=self.bgr,
        )
        return replace(uncropped, any_shape=any_shape)

    def fitted_to(self, image: Image.Image) -> "Preprocessing":
        """Return a preprocessing that resizes to this image's aspect ratio, if `any_shape` allows.

        The model's input keeps about the same number of pixels.
        """
        if not self.any_shape:
            return self
        height, width = self.size
        scale = (height * width / (image.width * image.height)) ** 0.5
        fitted_height = max(round(scale * image.height), 1)
        fitted_width = max(round(scale * image.width), 1)
        return self.resized((fitted_height, fitted_width))

    def _prepare_for_transform(self, image: Image.Image) -> Image.Image:
        """Return the image in the mode and the depth that the transform takes."""
        # A "deep" image has more than 8 bits a channel. Only a user's own transform takes one.
        deep_image = deep_original(image) if self.is_custom else None
        if deep_image is None:
            return to_eight_bits(image).convert(self.mode)
        # A user's transform scales a file of more than 8 bits itself, so it gets the raw values.
        if self.pixel_range is None:
            raise ValueError(
                "The image has more than 8 bits, and your transform will get its values as they "
                "are. Give load_model those for black and white, as in pixel_range=(0, 65535) "
                "(--pixel-range 0 65535)."
            )
        return deep_image


class Window(NamedTuple):
    """A window is the part of an image that the model's input covers, in the image's pixels."""

    left: float
    top: float
    right: float
    bottom: float


def plain(
    size: Size = (224, 224),
    resize: int | Size = 256,
    interpolation: Image.Resampling = Image.Resampling.BILINEAR,
    normalisation: Normalisation = IMAGENET,
    n_channels: int = 3,
    bgr: bool = False,
) -> Preprocessing:
    """Return a preprocessing that resizes an image, crops its centre to `size`, and normalises it.

    `resize` is the length of the shorter side before the crop, or else the height and the width.
    """
    # Unlike a closure, a partial can be pickled and sent to another process.
    to_pixels = partial(_resize_and_crop, size, resize, interpolation)
    transform = partial(_apply_and_normalise, to_pixels, normalisation, bgr)
    mode = image_mode(n_channels)
    return Preprocessing(transform, size, normalisation, n_channels, mode, interpolation, bgr)


def measure_transform(
    transform: Transform, interpolation: str | int, n_channels: int = 3
) -> Preprocessing:
    """Measure a transform's size, normalisation and channel order on three single-colour images.

    A transform maps the pixel p to (p - mean) / std. So black gives -mean / std, and white gives
    1 / std more than black does. Red raises the first channel in RGB, and the last one in BGR.

    Args:
        transform: The function from a PIL image to the model's input.
        interpolation: The name or number of the Pillow filter that the transform resizes with.
        n_channels: The number of channels of the images that the transform takes.
    """
    mode = image_mode(n_channels)
    colours = ("black", "white", "red")
    outputs = [transform(Image.new(mode, _SQUARE, colour)) for colour in colours]
    n_output_channels, height, width = outputs[0].shape
    # The centre is read because the edges may be padding.
    black, white, red = (output[:, height // 2, width // 2].double() for output in outputs)
    std = 1 / (white - black)
    mean = -black * std
    if isinstance(interpolation, str):
        interpolation = Image.Resampling[interpolation.upper()]
    return Preprocessing(
        transform=transform,
        size=(height, width),
        normalisation=Normalisation(_rounded(mean), _rounded(std)),
        n_channels=n_output_channels,
        mode=mode,
        interpolation=Image.Resampling(interpolation),
        bgr=bool((red - black).argmax() == 2),
    )


def gives_one_size(transform: Transform, mode: str = "RGB") -> bool:
    """Tell whether a transform gives the same size to a square image and to a wide one."""
    return transform(Image.new(mode, _SQUARE)).shape == transform(Image.new(mode, _WIDE)).shape


@lru_cache(maxsize=1024)
def window(preprocessing: Preprocessing, width: int, height: int) -> Window:
    """Return the part of an image of this size that the model's input covers.

    It reaches beyond the image if the transform pads. It is measured with ramps, which are images
    that run evenly from black to white. After the transform, the brightness of each pixel of a
    ramp tells where in the image that pixel came from.
    """
    preprocessing.check_linear("Placing boxes")

    def transformed(brightness: np.ndarray) -> np.ndarray:
        """Broadcast values in [0, 1] to a grey image, and return what the model sees, (H, W)."""
        levels = (255 * brightness).round().astype(np.uint8)
        image = Image.fromarray(np.broadcast_to(levels, (height, width)))
        return preprocessing.pixels(image).mean(0).numpy()

    white = transformed(np.ones(1))
    black = transformed(np.zeros(1))
    shows_image = white - black > _FULL_CONTRAST
    horizontal_ramp = transformed(_ramp(width))
    vertical_ramp = transformed(_ramp(height)[:, None])

    row = shows_image.shape[0] // 2
    column = shows_image.shape[1] // 2
    left, right = _ends_of_ramp(width * horizontal_ramp[row], shows_image[row])
    top, bottom = _ends_of_ramp(height * vertical_ramp[:, column], shows_image[:, column])
    return Window(left, top, right, bottom)


def noise_photo(width: int, height: int) -> Image.Image:
    """Return a fixed image of random colours, with both broad patches and fine grain."""
    # Results files store what a preprocessing makes of this image, so it must never change. NumPy
    # guarantees that RandomState gives the same numbers in every version.
    generator = np.random.RandomState(0)
    patches = Image.fromarray(generator.randint(0, 256, (5, 5, 3), dtype=np.uint8))
    grain = Image.fromarray(generator.randint(0, 256, (height, width, 3), dtype=np.uint8))
    return Image.blend(patches.resize(grain.size, Image.Resampling.NEAREST), grain, alpha=0.3)


def pixel_tensor(image: Image.Image) -> Tensor:
    """Return an 8-bit image as a tensor, (C, H, W) in [0, 1]."""
    channels_last = torch.from_numpy(np.atleast_3d(np.array(image)))
    return channels_last.permute(2, 0, 1).contiguous() / 255


def image_mode(n_channels: int) -> str:
    """Return Pillow's mode for an 8-bit image with this many channels."""
    return "L" if n_channels == 1 else "RGB"


def _rounded(values: Tensor) -> tuple[float, ...]:
    # Adding 0.0 turns -0.0 into 0.0, which looks better in messages.
    return tuple(round(value, _DECIMALS) + 0.0 for value in values.tolist())


def _ramp(length: int) -> np.ndarray:
    """Return the position of each pixel's centre, as a share of the length."""
    return (np.arange(length) + 0.5) / length


def _ends_of_ramp(origins: np.ndarray, shows_image: np.ndarray) -> tuple[float, float]:
    """Return where in the image a row or a column of the model's input starts and ends.

    Args:
        origins: For each pixel of that row or column, the position in the image that it came from.
        shows_image: For each of those pixels, whether it shows the image, and not padding.
    """
    indices = np.flatnonzero(shows_image)
    if len(indices) > 3:  # A resampling filter distorts the two outermost pixels.
        indices = indices[1:-1]
    # Fitting a line averages out the rounding to 8 bits, and extends the ramp over any padding.
    line = np.polyfit(indices + 0.5, origins[indices], deg=1)
    start, end = np.polyval(line, [0, len(origins)]).tolist()
    return start, end


def _normalise(pixels: Tensor, normalisation: Normalisation, bgr: bool) -> Tensor:
    return normalisation.apply(pixels.flip(-3) if bgr else pixels)


def _apply_and_normalise(
    to_pixels: Transform, normalisation: Normalisation, bgr: bool, image: Image.Image
) -> Tensor:
    return _normalise(to_pixels(image), normalisation, bgr)


def _resize_and_crop(
    size: Size, resize: int | Size, interpolation: Image.Resampling, image: Image.Image
) -> Tensor:
    """Return the pixels of the centre crop of a resized image.

    This uses Pillow alone, since importing torchvision costs each process 160 MB.
    """
    height, width = size
    if isinstance(resize, int):
        resized_height = resize * image.height // min(image.size)
        resized_width = resize * image.width // min(image.size)
    else:
        resized_height, resized_width = resize
    left, right = _centre_crop(image.width, resized_width, width)
    top, bottom = _centre_crop(image.height, resized_height, height)
    return pixel_tensor(image.resize((width, height), interpolation, (left, top, right, bottom)))


def _centre_crop(original_length: int, resized_length: int, crop: int) -> tuple[float, float]:
    """Return where the centre crop of a resized side starts and ends in the original image."""
    # If the side is shorter than the crop, the crop covers all of it.
    resized_length = max(resized_length, crop)
    start = round((resized_length - crop) / 2)
    end = start + crop
    return start * original_length / resized_length, end * original_length / resized_length
