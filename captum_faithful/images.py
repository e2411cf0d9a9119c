"""This module finds image files and decodes them to 8-bit RGB.

A "deep" image is a grey image with more than 8 bits a pixel, such as an X-ray or a depth map. Its
"pixel range" is the pair of values that stand for black and for white. A "level" is an 8-bit value,
from 0 to 255.
"""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from .limits import MOST_PIXELS

PixelRange = tuple[float, float] | None

# The command `explain` ends its figures' file names in this, so they are not mistaken for photos.
FIGURE_SUFFIX = ".figure.png"

# Pillow knows more formats, but it opens some of them, such as EPS, by running other programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")

_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jp2",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
    # These two cannot be read. They are listed so that phone photos are reported, and not skipped.
    ".heic",
    ".heif",
}

_SIXTEEN_BIT_RANGE = (0, 65535)
_FLOAT_RANGE = (0, 1)

# A value may lie outside the pixel range by this share of the range, since resampling overshoots.
_OVERSHOOT = 0.02

# An image is dark if it stays below this level. That is a sign of a wrong pixel range: 12-bit data
# in a 16-bit file reaches only level 16 when it is scaled as if it had 16 bits.
_DARK_LEVEL = 18

# This share of a dark image's pixels may still be bright, since sensors have faulty pixels.
_FAULTY_PIXEL_SHARE = 0.001

# A dark image is refused if it has over this many distinct values for each level that they map to.
_MOST_SHADES_PER_LEVEL = 4


class UnreadableImageError(ValueError):
    """This error names an image file that cannot be read, and the cause."""

    def __init__(self, path: object, cause: object) -> None:
        super().__init__(f"Cannot read {path}: {cause}")


def sample_photo(name: Literal["cat", "coffee"] = "cat") -> Path:
    """Return the path of a bundled CC0 photo: a cat's face, or a cup with a spoon."""
    if name not in ("cat", "coffee"):
        raise ValueError(f"The sample photos are 'cat' and 'coffee', not {name!r}.")
    return Path(__file__).with_name("data") / f"{name}.jpg"


def read_image(
    path: str | os.PathLike[str], *, upright: bool = True, pixel_range: PixelRange = None
) -> Image.Image:
    """Decode a file to 8-bit RGB. The format is recognised by the content, and not by the name.

    Transparent parts become white. A file of more than 120 megapixels is refused unread.

    Args:
        path: The image file.
        upright: Whether to apply the EXIF orientation. A data set's boxes refer to the pixels as
            they are stored, without it.
        pixel_range: The values that stand for black and white in a grey file of more than 8 bits.
            None means (0, 65535) for 16 bits, and (0, 1) for floats.

    Raises:
        ValueError: If the file cannot be read. The message names the file and the cause.
    """
    pixel_range = check_pixel_range(pixel_range)
    try:
        with warnings.catch_warnings():
            # Pillow warns at a lower size than our own limit.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as image:
                return _decode(image, upright, pixel_range)
    except Image.DecompressionBombError:
        cause = f"it is over the limit of {MOST_PIXELS // 10**6} megapixels. Scale it down first."
        raise UnreadableImageError(path, cause) from None
    except UnidentifiedImageError:
        cause = "it is not an image in a known format. Convert it to JPEG or PNG."
        raise UnreadableImageError(path, cause) from None
    except Exception as error:  # A damaged header or EXIF field can raise any kind of error.
        system_message = getattr(error, "strerror", None)
        raise UnreadableImageError(path, system_message or error) from error


def images_in(folder: Path) -> Iterator[Path]:
    """Yield the image files in a folder and below it, in a fixed order, without hidden ones."""
    visited_folders = set()
    for parent, subfolders, files in os.walk(folder, onerror=_raise_unlistable, followlinks=True):
        visited_folders.add(Path(parent).resolve())
        # os.walk enters only the folders that remain in this list. Visited ones are removed, since
        # a symbolic link could form a cycle.
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if Path(parent, name).resolve() not in visited_folders and not name.startswith(".")
        ]
        for name in sorted(files):
            if not name.startswith(".") and Path(name).suffix.lower() in _SUFFIXES:
                yield Path(parent, name)


def stored_size(path: Path) -> tuple[int, int]:
    """Return an image's width and height before any EXIF rotation, without decoding it."""
    with Image.open(path, formats=_FORMATS) as image:
        return image.size


def check_pixel_range(pixel_range: Any) -> PixelRange:
    """Return a user's pixel range as two floats, or raise an error if it is not a range."""
    if pixel_range is None:
        return None
    if np.shape(pixel_range) == (2,):
        low, high = pixel_range
        if -np.inf < low < high < np.inf:
            return float(low), float(high)
    raise ValueError(f"pixel_range must be (low, high), such as (0, 4095); not {pixel_range}.")


def is_deep(image: Image.Image) -> bool:
    """Tell whether an image is grey and has more than 8 bits a pixel."""
    # Pillow's modes for these are "I" and "I;16" for integers, and "F" for floats.
    return image.mode.startswith(("I", "F"))


def deep_original(image: Image.Image) -> Image.Image | None:
    """Return the image if it is deep, or else the deep image that `read_image` made it from."""
    if is_deep(image):
        return image
    return getattr(image, "_deep_original", None)


def to_deep(image: Image.Image, pixel_range: tuple[float, float]) -> Image.Image:
    """Convert an 8-bit image to a deep one, mapping 0 and 255 to the ends of the pixel range."""
    low, high = pixel_range
    levels = np.asarray(image.convert("L"), np.float32)
    values = low + (high - low) * levels / 255
    fits_sixteen_bits = low >= 0 and 1 < high <= _SIXTEEN_BIT_RANGE[1]
    if fits_sixteen_bits:
        return Image.fromarray(values.round().astype(np.uint16))
    return Image.fromarray(values)


def to_eight_bits(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    """Scale a deep image to 8 bits, where Pillow would clip it at 255. Return others unchanged.

    The scale comes from `pixel_range` or from the type of the pixels. It never comes from the
    content, since then the same value would have another brightness in each image.
    """
    if not is_deep(image):
        return image
    values = np.asarray(image, dtype=np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are NaN or infinite. Fill them as in training.")

    default_range = _SIXTEEN_BIT_RANGE if image.mode.startswith("I;16") else _FLOAT_RANGE
    low, high = pixel_range or default_range
    brightness = (values - low) / (high - low)
    levels = (255 * brightness.clip(0, 1)).round().astype(np.uint8)

    has_default_range = image.mode != "I"  # Integers of 32 bits have no customary range.
    if pixel_range is not None or (has_default_range and _survives_scaling(brightness, levels)):
        return Image.fromarray(levels)
    raise ValueError(
        f"its values run from {values.min():g} to {values.max():g}, and nothing says which "
        "scale makes 8 bits of them. Give the values for black and white, as in "
        "--pixel-range 0 4095, or pixel_range=(0, 4095) to read_dataset or read_image."
    )


def _decode(image: ImageFile.ImageFile, upright: bool, pixel_range: PixelRange) -> Image.Image:
    """Check a file that has just been opened, and return its pixels as 8-bit RGB."""
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    _check_single_picture(image)

    # Only the decoder's raw mode, such as "RGB;16B", shows that a colour file has 16 bits.
    has_sixteen_bit_colours = not is_deep(image) and ";16" in str(image.tile)
    if has_sixteen_bit_colours:
        _check_sixteen_bit_colours(image, pixel_range)

    # Pillow may open these formats as 32-bit integers, although they hold at most 16 bits.
    if pixel_range is None and image.mode == "I" and image.format in ("PNG", "PPM"):
        pixel_range = _SIXTEEN_BIT_RANGE

    oriented = ImageOps.exif_transpose(image) if upright else image
    photo: Any = _to_rgb(to_eight_bits(oriented, pixel_range))
    if is_deep(oriented):
        # `deep_original` reads this attribute. An entry in `photo.info` would be passed on to a
        # cropped copy of the photo, which the uncropped original would no longer match.
        photo._deep_original = oriented.copy()
    return photo


def _check_single_picture(image: Any) -> None:
    """Refuse an animation or a file of several pages.

    Smaller pages do not count: a camera's MPO file adds previews, and a TIFF may add overviews.
    """
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    first_width, first_height = image.size
    for page in range(1, image.n_frames):
        image.seek(page)
        if image.width >= first_width or image.height >= first_height:
            raise ValueError(
                f"it has {image.n_frames} pages or frames. Save the one that you mean as a file."
            )
    image.seek(0)


def _check_sixteen_bit_colours(image: Image.Image, pixel_range: PixelRange) -> None:
    """Refuse 16-bit colours that do not use their whole range: Pillow keeps only the high byte."""
    has_other_range = pixel_range not in (None, _SIXTEEN_BIT_RANGE)
    if has_other_range or _is_dark(np.asarray(image.convert("RGB"))):
        raise ValueError("it has 16-bit colours of a smaller range. Convert it to 8 bits.")


def _survives_scaling(brightness: np.ndarray, levels: np.ndarray) -> bool:
    """Tell whether scaling to 8 bits neither clips an image nor reduces it to a few dark levels.

    Args:
        brightness: The pixels, scaled so that black is 0 and white is 1.
        levels: The same pixels, rounded to 8 bits.
    """
    is_clipped = brightness.min() < -_OVERSHOOT or brightness.max() > 1 + _OVERSHOOT
    if is_clipped:
        return False
    if not _is_dark(levels):
        return True
    return len(np.unique(brightness)) <= _MOST_SHADES_PER_LEVEL * len(np.unique(levels))


def _is_dark(levels: np.ndarray) -> bool:
    bright_share = (levels >= _DARK_LEVEL).mean()
    return bool(bright_share <= _FAULTY_PIXEL_SHARE)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _raise_unlistable(error: OSError) -> None:
    raise OSError(f"Cannot list {error.filename} ({error.strerror}). Mend it, or move it away.")
