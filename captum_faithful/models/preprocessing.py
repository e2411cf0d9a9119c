"""A model's preprocessing, and what we need to know of it, found by showing it images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captum_common.normalisation import IMAGENET, Normalisation

from ..images import PixelRange, deep_original, in_eight_bits
from ..limits import MOST_ASPECT_RATIO

Transform = Callable[[Image.Image], Tensor]
Size = tuple[int, int]  # (H, W)


@dataclass(frozen=True, eq=False)
class Preprocessing:
    transform: Transform
    size: Size  # of the model's input
    normalisation: Normalisation
    n_channels: int
    mode: str  # of the images that the transform is given: "RGB" or "L"
    interpolation: Image.Resampling  # for another size
    bgr: bool = False
    any_shape: bool = False  # the model takes an image whole, in its own proportions
    # If not, as with a gamma or a scale for each image, the normalisation only spans the model's
    # usual input. That serves for pictures, and for moving parts of one input into another.
    is_linear: bool = True
    is_users: bool = False
    pixel_range: PixelRange = None  # of the deep images that the user's transform takes

    def __call__(self, image: Image.Image) -> Tensor:
        if max(image.size) > MOST_ASPECT_RATIO * min(image.size):  # a resize would blow it up
            raise ValueError(
                f"The image is over {MOST_ASPECT_RATIO} times as long as it is wide. Crop it first."
            )
        x = self.transform(self._as_expected(image))
        if x.shape[1:] != self.size:
            raise ValueError(
                "This model's preprocessing gives each image a size of its own. Choose one for "
                "all, with --size."
            )
        return x

    def _as_expected(self, image: Image.Image) -> Image.Image:
        """A user's transform has its own scale for a deep file, so it gets the file's values."""
        if not self.is_users or (deep := deep_original(image)) is None:
            return in_eight_bits(image).convert(self.mode)
        if self.pixel_range is None:
            raise ValueError(
                "The image has more than 8 bits, and your transform will get its values as they "
                "are. Give load_model those for black and white, as in pixel_range=(0, 65535) "
                "(--pixel-range 0 65535)."
            )
        return deep

    def pixels(self, image: Image.Image) -> Tensor:
        """What the model sees of an image: (C, H, W) in [0, 1]."""
        return self.to_pixels(self(image))

    def to_pixels(self, x: Tensor) -> Tensor:
        return self.to_unclamped_pixels(x).clamp(0, 1)

    def to_unclamped_pixels(self, x: Tensor) -> Tensor:
        """Return what `from_pixels` turns into this very input again."""
        pixels = self.normalisation.undo(x)
        return pixels.flip(-3) if self.bgr else pixels

    def check_linear(self, purpose: str) -> None:
        if not self.is_linear:
            raise ValueError(
                f"{purpose} needs a transform that changes brightness only by a fixed mean and "
                "std. Move the step that does more, and every step after it, into the network."
            )

    def from_pixels(self, pixels: Tensor) -> Tensor:
        return _from_pixels(self.normalisation, self.bgr, pixels)

    def blank(self, device: torch.device) -> Tensor:
        """A batch of one image of the mean colour, to try a model on."""
        return torch.zeros(1, self.n_channels, *self.size, device=device)

    def probe(self) -> Tensor:
        """Return a batch of one fixed image. Unlike the blank one, it makes a model respond."""
        return self(noise_photo(*self.size[::-1]))[None]

    def renormalised(self, normalisation: Normalisation) -> "Preprocessing":
        transform = partial(_normalised, self.pixels, normalisation, self.bgr)
        return replace(self, transform=transform, normalisation=normalisation)

    def resized(self, size: Size, any_shape: bool = False) -> "Preprocessing":
        """To this size, without a crop."""
        whole = plain(size, size, self.interpolation, self.normalisation, self.n_channels, self.bgr)
        return replace(whole, any_shape=any_shape)

    def fitted_to(self, image: Image.Image) -> "Preprocessing":
        """With as many pixels, in the image's proportions if the model allows."""
        scale = (self.size[0] * self.size[1] / (image.width * image.height)) ** 0.5
        height, width = (max(round(scale * side), 1) for side in image.size[::-1])
        return self.resized((height, width)) if self.any_shape else self


def plain(
    size: Size = (224, 224),
    resize: int | Size = 256,
    interpolation: Image.Resampling = Image.Resampling.BILINEAR,
    normalisation: Normalisation = IMAGENET,
    n_channels: int = 3,
    bgr: bool = False,
) -> Preprocessing:
    """For a model that brings none. `resize` is the shorter side, or both, before the crop."""
    pixels = partial(_cropped, size, resize, interpolation)
    transform = partial(_normalised, pixels, normalisation, bgr)
    mode = "L" if n_channels == 1 else "RGB"
    return Preprocessing(transform, size, normalisation, n_channels, mode, interpolation, bgr)


def measured(transform: Transform, interpolation: str | int, n_channels: int = 3) -> Preprocessing:
    """Black, white and red tell the normalisation and the order of the channels."""
    mode = "L" if n_channels == 1 else "RGB"
    seen = [transform(Image.new(mode, (64, 64), colour)) for colour in ("black", "white", "red")]
    _, height, width = seen[0].shape
    black, white, red = (x[:, height // 2, width // 2].double() for x in seen)
    std = 1 / (white - black)
    rounded = (tuple(round(v, 6) + 0.0 for v in row.tolist()) for row in (-black * std, std))
    if isinstance(interpolation, str):
        interpolation = Image.Resampling[interpolation.upper()]
    bgr = bool((red - black).argmax() == 2)
    known = Normalisation(*rounded), len(black), mode, Image.Resampling(interpolation), bgr
    return Preprocessing(transform, (height, width), *known)


def noise_photo(width: int, height: int) -> Image.Image:
    """Return a fixed image of random colours, with both broad patches and fine grain."""
    generator = np.random.RandomState(0)  # whose stream numpy never changes
    patches = Image.fromarray(generator.randint(0, 256, (5, 5, 3), dtype=np.uint8))
    grain = Image.fromarray(generator.randint(0, 256, (height, width, 3), dtype=np.uint8))
    return Image.blend(patches.resize(grain.size, Image.Resampling.NEAREST), grain, 0.3)


def gives_one_size(transform: Transform, mode: str = "RGB") -> bool:
    """Tell whether a square image and a wide one come out alike."""
    square, wide = (transform(Image.new(mode, size)) for size in ((64, 64), (96, 48)))
    return square.shape == wide.shape


@lru_cache(maxsize=1024)
def window(own: Preprocessing, width: int, height: int) -> tuple[float, float, float, float]:
    """The part of an image that the model's input covers, as x0, y0, x1, y1. It may reach beyond
    an image that is padded. In a ramp, each pixel's brightness tells where it came from."""
    own.check_linear("Placing boxes")

    def seen(brightness: np.ndarray) -> np.ndarray:
        levels = np.broadcast_to((255 * brightness).round().astype(np.uint8), (height, width))
        return own.pixels(Image.fromarray(levels)).mean(0).numpy()

    def span(ramp: np.ndarray, inside: np.ndarray, length: int) -> np.ndarray:
        places = np.flatnonzero(inside[len(inside) // 2])
        places = places[1:-1] if len(places) > 3 else places  # a filter is lopsided at the edges
        line = np.polyfit(places + 0.5, length * ramp[len(ramp) // 2, places], 1)
        return np.polyval(line, [0, ramp.shape[1]])

    inside = seen(np.ones(1)) - seen(np.zeros(1)) > 0.99
    across, down = ((np.arange(n) + 0.5) / n for n in (width, height))
    x0, x1 = span(seen(across), inside, width).tolist()
    y0, y1 = span(seen(down[:, None]).T, inside.T, height).tolist()
    return x0, y0, x1, y1


def _from_pixels(normalisation: Normalisation, bgr: bool, pixels: Tensor) -> Tensor:
    return normalisation.apply(pixels.flip(-3) if bgr else pixels)


def _normalised(
    pixels: Transform, normalisation: Normalisation, bgr: bool, image: Image.Image
) -> Tensor:
    return _from_pixels(normalisation, bgr, pixels(image))


def _cropped(size: Size, resize: int | Size, how: Image.Resampling, image: Image.Image) -> Tensor:
    """With Pillow alone, since importing torchvision costs a process 160 MB."""
    own, wanted = np.array(image.size), np.array(size[::-1])
    whole = resize * own // own.min() if isinstance(resize, int) else np.array(resize[::-1])
    whole = np.maximum(whole, wanted)
    corner = ((whole - wanted) / 2).round()
    x0, y0, x1, y1 = (np.stack([corner, corner + wanted]) * own / whole).flatten().tolist()
    return pixel_tensor(image.resize(size[::-1], how, (x0, y0, x1, y1)))


def pixel_tensor(image: Image.Image) -> Tensor:
    """(C, H, W) in [0, 1]."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous() / 255
