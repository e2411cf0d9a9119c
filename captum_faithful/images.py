"""Finding and decoding photos as people have them."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .limits import MOST_PIXELS

PixelRange = tuple[float, float] | None  # the values that stand for black and for white
FIGURE_SUFFIX = ".figure.png"  # of the figures that `explain` draws
# Not every format that Pillow knows: some, such as EPS, are opened by running other programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
# HEIC is listed so that a folder of phone photos is reported, and not passed over in silence.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".jp2", ".avif", ".heic", ".heif"),
}
_SIXTEEN_BITS = (0, 65535)
_NEAR_RANGE = 0.02  # resampling overshoots a little
_HOT_SHARE = 0.001  # of the pixels, which may be faulty
_FEWEST_SHADES = 18  # twelve bits in a file of sixteen leave 17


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


def read_image(
    path: str | os.PathLike[str], *, upright: bool = True, pixel_range: PixelRange = None
) -> Image.Image:
    """Decode a file to 8-bit RGB, by its content and not by its name.

    Transparency is laid over white. A file of more than 120 megapixels is refused unread.

    Args:
        path: The file.
        upright: Apply the EXIF orientation. A data set's boxes refer to the pixels as stored.
        pixel_range: The values that stand for black and white in a grey file of more than 8 bits.
            None is (0, 65535) for 16 bits, and (0, 1) for floats.

    Raises:
        ValueError: With the file's name and the cause, if it cannot be read.
    """
    pixel_range = check_pixel_range(pixel_range)
    too_large = f"it is over the limit of {MOST_PIXELS // 10**6} megapixels. Scale it down first."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                _check_one_picture(image)
                if not is_deep(image) and ";16" in str(image.tile):
                    _check_deep_colour(image, pixel_range)
                if image.mode == "I" and image.format in ("PNG", "PPM"):  # they hold 16 bits
                    pixel_range = pixel_range or _SIXTEEN_BITS
                turned = ImageOps.exif_transpose(image) if upright else image
                photo: Any = _to_rgb(in_eight_bits(turned, pixel_range))
                if is_deep(turned):  # an attribute, which no cropped or resized copy inherits
                    photo._deep_original = turned.copy()
                return photo
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, too_large) from None
    except UnidentifiedImageError:
        cause = "it is not an image in a known format. Convert it to JPEG or PNG."
        raise UnreadableImageError(path, cause) from None
    except Exception as error:  # a damaged header or EXIF field raises all kinds
        raise UnreadableImageError(path, getattr(error, "strerror", None) or error) from error


def check_pixel_range(pixel_range: Any) -> PixelRange:
    if pixel_range is None:
        return None
    if np.shape(pixel_range) != (2,) or not -np.inf < pixel_range[0] < pixel_range[1] < np.inf:
        raise ValueError(f"pixel_range must be (low, high), such as (0, 4095); not {pixel_range}.")
    return float(pixel_range[0]), float(pixel_range[1])


def is_deep(image: Image.Image) -> bool:
    """Tell whether it is a grey image of more than 8 bits."""
    return image.mode[0] in "IF"


def deep_original(image: Image.Image) -> Image.Image | None:
    """Return the image if it is deep, or else the deep one that `read_image` made it of."""
    return image if is_deep(image) else getattr(image, "_deep_original", None)


def in_range(image: Image.Image, pixel_range: tuple[float, float]) -> Image.Image:
    """Return an 8-bit image as a file of this range would hold it."""
    low, high = pixel_range
    values = low + (high - low) * np.asarray(image.convert("L"), np.float32) / 255
    fits_sixteen_bits = low >= 0 and 1 < high <= _SIXTEEN_BITS[1]
    return Image.fromarray(values.round().astype(np.uint16) if fits_sixteen_bits else values)


def in_eight_bits(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    """Scale a deeper image, which Pillow would clip at 255. Its content never sets the scale."""
    if not is_deep(image):
        return image
    values = np.asarray(image, dtype=np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are NaN or infinite. Fill them as in training.")
    low, high = pixel_range or (_SIXTEEN_BITS if image.mode.startswith("I;16") else (0, 1))
    shares = (values - low) / (high - low)
    levels = (255 * shares.clip(0, 1)).round().astype(np.uint8)
    if pixel_range is None and (image.mode == "I" or not _fits(shares, levels)):
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and nothing says which "
            "scale makes 8 bits of them. Give the values for black and white, as in "
            "--pixel-range 0 4095, or pixel_range=(0, 4095) to read_dataset or read_image."
        )
    return Image.fromarray(levels)


def _fits(shares: np.ndarray, levels: np.ndarray) -> bool:
    """Tell whether the range of the file's type holds the picture, and keeps its shades."""
    if shares.min() < -_NEAR_RANGE or shares.max() > 1 + _NEAR_RANGE:
        return False
    return not (_is_dark(levels) and len(np.unique(shares)) > 4 * len(np.unique(levels)))


def _is_dark(levels: np.ndarray) -> bool:
    return bool((levels >= _FEWEST_SHADES).mean() <= _HOT_SHARE)


def _check_deep_colour(image: Image.Image, pixel_range: PixelRange) -> None:
    """Pillow keeps only the high byte of each colour, which is right for the whole range alone."""
    if pixel_range not in (None, _SIXTEEN_BITS) or _is_dark(np.asarray(image.convert("RGB"))):
        raise ValueError("it has 16-bit colours of a smaller range. Convert it to 8 bits.")


def _check_one_picture(image: Any) -> None:
    """A camera's MPO adds previews to its photo, and a TIFF may add smaller overviews."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    size = image.size
    for page in range(1, image.n_frames):
        image.seek(page)
        if image.width >= size[0] or image.height >= size[1]:
            raise ValueError(
                f"it has {image.n_frames} pages or frames. Save the one that you mean as a file."
            )
    image.seek(0)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
