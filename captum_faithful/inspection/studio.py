"""A studio is where one worker reads images, alters them and shows them to the model.

It keeps a bounded number of images, so an inspection's memory does not grow with the data set.
"Pixels" are what the model gets, without its normalisation: (C, H, W) in [0, 1], on the CPU.
"""

import mmap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice

import torch
from PIL import Image
from torch import Tensor

from captum_common.arguments import Call
from captum_common.question import Question
from captum_common.runner import default_rows_per_pass

from ..datasets.samples import boxes_in_input
from ..evaluation.batches import Item
from ..evaluation.worker import Setup
from ..images import to_eight_bits
from ..models.preprocessing import Window, window
from .pixels import to_photo, to_pixels
from .properties import PROPERTIES
from .relief import shrunk

# A box is (x0, y0, x1, y1), in shares of an image's width and height.
Box = tuple[float, float, float, float]

# Marks and properties are sought in copies of at most this size, of which so many are kept.
DETAIL_PIXELS = 224
_MOST_PHOTOS_KEPT = 256
# Larger images are read again as they are needed, and only so many are kept.
_MOST_LARGE_IMAGES_KEPT = 4
# A property of a file is measured in this much of its top left corner, where JPEG's blocks begin.
_FILE_PIXELS = 256
# A Dataset's tensors may pass 0 and 1 by this much through rounding and resizing.
_RANGE_TOLERANCE = 0.1


class Studio:
    """A studio holds the model and the images that were used last.

    Attributes:
        setup: The model, and how images are read for it.
        size: The height and the width of the model's input.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.size = setup.model.size
        self._preprocessing = setup.model._preprocessing
        self._photos: dict[str, Photo] = {}
        blank = self._preprocessing.blank(torch.device("cpu"))
        self._rows_per_pass = default_rows_per_pass(blank.to(setup.model.device))
        is_large = max(self.size) > DETAIL_PIXELS
        n_kept = _MOST_LARGE_IMAGES_KEPT if is_large else _MOST_PHOTOS_KEPT
        self.full_pixels = lru_cache(n_kept)(self._read)

    def photo(self, item: Item) -> "Photo":
        """Return an item's photo, which is read only when something of it is needed."""
        photo = self._photos.pop(item.name, None) or Photo(self, item)
        self._photos[item.name] = photo
        if len(self._photos) > _MOST_PHOTOS_KEPT:
            del self._photos[next(iter(self._photos))]
        return photo

    def log_odds(self, images: Iterable[Tensor]) -> Tensor:
        """Return every class's log-odds, (n, classes), for pixels that are made as needed."""
        model = self.setup.model
        low, high = self._range
        remaining = iter(images)
        chunks = []
        while rows := list(islice(remaining, self._rows_per_pass)):
            pixels = low + (high - low) * torch.stack(rows).to(model.device)
            inputs = self._preprocessing.from_pixels(pixels)
            question = Question(model.module, Call(inputs), output=model._score, dtype=model.dtype)
            with self.setup.masking(), question:
                chunks.append(question.read_every_class().log_odds)
        return torch.cat(chunks)

    def clean_log_odds(self, photos: Sequence["Photo"]) -> Tensor:
        """Do as `log_odds` does, for unaltered photos, each of which is asked about only once."""
        if new_photos := [photo for photo in photos if photo.log_odds is None]:
            answers = self.log_odds(photo.pixels for photo in new_photos)
            for photo, answer in zip(new_photos, answers, strict=True):
                photo.log_odds = answer
        return torch.stack([photo.log_odds for photo in photos if photo.log_odds is not None])

    def pixels_of(self, image: Image.Image) -> Tensor:
        """Return what the model gets of an image."""
        return self._in_unit_range(self._preprocessing(image))

    def _read(self, photo: "Photo") -> Tensor:
        model_input, _ = self.setup.decoder.input_of(photo.item.sample)
        return self._in_unit_range(model_input)

    def _in_unit_range(self, model_input: Tensor) -> Tensor:
        low, high = self._range
        return (self._preprocessing.to_unclamped_pixels(model_input) - low) / (high - low)

    @cached_property
    def _range(self) -> tuple[float, float]:
        """Return the values of black and white, which a Dataset's own tensors may set otherwise."""
        low = 0.0
        high = 1.0
        for sample in self.setup.companions:
            with suppress(OSError, ValueError):  # The error is recorded with the prediction.
                model_input, _ = self.setup.decoder.input_of(sample)
                pixels = self._preprocessing.to_unclamped_pixels(model_input)
                low = min(low, float(pixels.min()))
                high = max(high, float(pixels.max()))
        is_usual = low > -_RANGE_TOLERANCE and high < 1 + _RANGE_TOLERANCE
        return (0.0, 1.0) if is_usual else (low, high)


class Photo:
    """A photo is one image of the data set, in the several forms that the tests need.

    Attributes:
        item: The image's entry in the data set.
        log_odds: The model's answer for it, once it has been asked.
    """

    def __init__(self, studio: Studio, item: Item) -> None:
        self.item = item
        self.log_odds: Tensor | None = None
        self._studio = studio

    @property
    def pixels(self) -> Tensor:
        return self._studio.full_pixels(self)

    @cached_property
    def detail(self) -> Tensor:
        """Return the pixels, scaled down to `DETAIL_PIXELS` if they are larger."""
        detail = shrunk(self.pixels[None], DETAIL_PIXELS)[0]
        if detail.shape == self.pixels.shape:
            return detail
        # In the heap, this copy would split the gap that a large image leaves, so that the next one
        # could not use it. That wasted about as much memory as keeping all the large images.
        buffer = torch.frombuffer(mmap.mmap(-1, detail.nbytes), dtype=detail.dtype)
        return buffer.view(detail.shape).copy_(detail)

    def original(self) -> Image.Image:
        """Return the image before its preprocessing. A Dataset's tensor has none, and stands in."""
        file_image = self._file_image()
        return to_photo(self.pixels) if file_image is None else to_eight_bits(file_image)

    def edited(self, edit: Callable[[Image.Image], Image.Image]) -> Tensor:
        """Return the pixels that the model gets if the original is edited first."""
        file_image = self._file_image()
        if file_image is not None:
            return self._studio.pixels_of(edit(to_eight_bits(file_image).convert("RGB")))
        height, width = self._studio.size
        pixels = to_pixels(edit(to_photo(self.pixels)).convert("RGB").resize((width, height)))
        return pixels if len(self.pixels) == 3 else pixels.mean(0).expand_as(self.pixels)

    def sample_for(self, of_file: bool) -> Tensor:
        """Return the pixels on which a property is measured, and its changes are tried out."""
        if of_file:
            return to_pixels(self.original().convert("RGB"))[:, :_FILE_PIXELS, :_FILE_PIXELS]
        return self.detail

    @cached_property
    def measures(self) -> dict[str, float]:
        """Return the value of each property that such an image has."""
        return {
            name: each.measure(self.sample_for(each.is_of_file).clamp(0, 1))
            for name, each in PROPERTIES.items()
            if len(self.detail) == 3 or not each.needs_colour
        }

    @cached_property
    def boxes(self) -> Sequence[tuple[float, float, float, float]]:
        """Return the objects' boxes, in the model's input. Those that cannot be placed are none."""
        annotation = self.item.sample.annotation()
        with suppress(ValueError):
            if annotation.boxes and self._file_size:
                preprocessing = self._studio.setup.model._preprocessing
                return boxes_in_input(annotation, self._file_size, preprocessing)
        return []

    def outside(self) -> Tensor:
        """Return the pixels that lie in no box, (1, H, W). Without boxes, there are none."""
        mask = torch.full((1, *self._studio.size), bool(self.boxes))
        for x0, y0, x1, y1 in self.boxes:
            mask[:, int(y0) : round(y1), int(x0) : round(x1)] = False
        return mask

    def window(self, size: tuple[int, int]) -> Window:
        """Return the part that the model sees of this photo's original, which has this size."""
        preprocessing = self._studio.setup.model._preprocessing
        if self._file_size is None or not preprocessing.is_linear:
            return Window(0, 0, *size)
        return window(preprocessing, *size)

    def in_the_file(self, box: Box) -> Box:
        """Move a box from the model's input, which may be a crop, to the whole image."""
        size = self._file_size or (1, 1)
        start, stop = torch.tensor(self.window(size)).double().view(2, 2)
        corners = torch.lerp(start, stop, torch.tensor(box).double().view(2, 2))
        shares = (corners / torch.tensor(size)).clamp(0, 1).flatten().tolist()
        x0, y0, x1, y1 = (round(share, 3) for share in shares)
        return x0, y0, x1, y1

    @cached_property
    def _file_size(self) -> tuple[int, int] | None:
        file_image = self._file_image()
        return None if file_image is None else file_image.size

    def _file_image(self) -> Image.Image | None:
        setup = self._studio.setup
        content = self.item.sample._image(setup.upright, setup.pixel_range)
        return None if isinstance(content, Tensor) else content
