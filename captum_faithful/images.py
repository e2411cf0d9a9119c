"""Finding and decoding photos as people have them."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .limits import MOST_PIXELS

FIGURE_SUFFIX = ".figure.png"  # of the figures that `explain` draws
# Not every format that Pillow knows: some, such as EPS, are opened by running other programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
# HEIC is listed so that a folder of phone photos is reported, and not passed over in silence.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".jp2", ".avif", ".heic", ".heif"),
}


class UnreadableImageError(ValueError):
    def __init__(self, path: object, cause: object) -> None:
        super().__init__(f"Cannot read {path}: {cause}")


def sample_photo(name: Literal["cat", "coffee"] = "cat") -> Path:
    """The path of a bundled CC0 photo: a cat's face, or a cup with a spoon."""
    if name not in ("cat", "coffee"):
        raise ValueError(f"The sample photos are 'cat' and 'coffee', not {name!r}.")
    return Path(__file__).with_name("data") / f"{name}.jpg"


def images_in(folder: Path) -> Iterator[Path]:
    """The image files in a folder and below it, in a fixed order. Hidden ones are left out."""
    visited = set()
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        visited.add(Path(parent).resolve())
        unseen = (name for name in folders if Path(parent, name).resolve() not in visited)
        folders[:] = sorted(name for name in unseen if not name.startswith("."))
        for name in sorted(files):
            if not name.startswith(".") and Path(name).suffix.lower() in _SUFFIXES:
                yield Path(parent, name)


def _refuse(error: OSError) -> None:
    raise OSError(f"Cannot list {error.filename} ({error.strerror}). Mend it, or move it away.")


def stored_size(path: Path) -> tuple[int, int]:
    with Image.open(path, formats=_FORMATS) as image:
        return image.size


def read_image(path: str | os.PathLike[str], *, upright: bool = True) -> Image.Image:
    """Decode a file to 8-bit RGB, by its content and not by its name.

    Transparency is laid over white. A file of more than 120 megapixels is refused unread.

    Args:
        path: The file.
        upright: Apply the EXIF orientation. A data set's boxes refer to the pixels as stored.

    Raises:
        ValueError: With the file's name and the cause, if it cannot be read.
    """
    too_large = f"it is over the limit of {MOST_PIXELS // 10**6} megapixels. Scale it down first."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                return _to_rgb(ImageOps.exif_transpose(image) if upright else image)
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, too_large) from None
    except UnidentifiedImageError:
        cause = "it is not an image in a known format. Convert it to JPEG or PNG."
        raise UnreadableImageError(path, cause) from None
    except Exception as error:  # a damaged header or EXIF field raises all kinds
        raise UnreadableImageError(path, getattr(error, "strerror", None) or error) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        image = Image.fromarray(_to_bytes(np.nan_to_num(np.asarray(image, dtype=np.float32))))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Cameras and scanners keep 12 bits, or 8, in 16-bit files. Other values fill the range."""
    low, peak = min(float(values.min()), 0), float(values.max())
    high = next((top for top in (1, 255, 4095, 65535) if top / 17 < peak <= top), peak)
    levels = ((values - np.float64(low)) * (255 / (high - low or 1))).round().astype(np.uint8)
    step = max(values.size // 100_000, 1)
    before, after = (len(np.unique(array.flat[::step])) for array in (values, levels))
    if after <= 8 < before // 4:
        raise ValueError(
            f"a few of its values, which run from {low:g} to {peak:g}, would leave the rest one "
            "shade. Replace those that stand for missing data, or convert it to 8 bits."
        )
    return levels
