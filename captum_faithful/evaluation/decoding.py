"""From an image's file to all that is known of it without the model."""

import io
import math
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..datasets import Annotation, Sample
from ..datasets.boxes import may_be_turned
from ..images import PixelRange
from ..models.preprocessing import Preprocessing
from .messages import ImageResult, Item
from .problems import attempt

_THUMBNAIL_PIXELS, _SHARP_PIXELS = 128, 512
_MOST_DECODERS = 8


class Photo(NamedTuple):
    x: np.ndarray  # the model's input
    size: tuple[int, int]  # of the file's pixels
    annotation: Annotation
    checksum: int
    thumbnail: bytes


class Decoded(NamedTuple):
    done: ImageResult  # with any problem so far
    photo: Photo | None


@dataclass(frozen=True)
class Decoder:
    preprocessing: Preprocessing
    upright: bool
    pixel_range: PixelRange

    def __call__(self, items: Iterable[Item]) -> list[Decoded]:
        return [self._decoded(item) for item in items]

    def _decoded(self, item: Item) -> Decoded:
        done = ImageResult(item.name)
        (photo,) = attempt([done], None, None, lambda _: [self._photo(item)])
        return Decoded(done, photo)

    def input_of(self, sample: Sample) -> tuple[Tensor, Image.Image | None]:
        """With the photo that it was made of, if there is one."""
        own = self.preprocessing
        whole = sample._image(self.upright, self.pixel_range)
        if not isinstance(whole, Tensor):
            return own(whole), whole
        if whole.shape != (own.n_channels, *own.size):
            raise ValueError(
                f"A Dataset's tensor is the model's input, but has shape {tuple(whole.shape)} and "
                f"not {(own.n_channels, *own.size)}. Pass its size to load_model."
            )
        return whole.float(), None

    def _photo(self, item: Item) -> Photo:
        (x, whole), annotation = self.input_of(item.sample), item.sample.annotation()
        if whole is not None:
            annotation = annotation._replace(may_be_turned=may_be_turned(annotation, whole))
        size = self.preprocessing.size[::-1] if whole is None else whole.size
        return Photo(x.numpy(), size, annotation, item.sample._checksum(), self._thumbnail(x, item))

    def _thumbnail(self, x: Tensor, item: Item) -> bytes:
        step = math.ceil(max(x.shape) / (_SHARP_PIXELS if item.sharp else _THUMBNAIL_PIXELS))
        pixels = 255 * self.preprocessing.to_pixels(x[:, ::step, ::step])
        small = Image.fromarray(pixels.round().byte().permute(1, 2, 0).squeeze(2).numpy())
        small.save(buffer := io.BytesIO(), "JPEG", quality=92 if item.sharp else 70)
        return buffer.getvalue()


class _Batches(Dataset[list[Decoded]]):
    def __init__(self, batches: Sequence[Sequence[Item]], decoder: Decoder) -> None:
        self._batches, self._decoder = batches, decoder

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> list[Decoded]:
        return self._decoder(self._batches[index])


def decoded_ahead(
    batches: Sequence[Sequence[Item]], decoder: Decoder, n_processes: int
) -> Iterable[Any]:
    """Each batch's `Decoded`, in order. With its own generator, the loader leaves torch's alone."""
    options: dict[str, Any] = {"num_workers": n_processes, "generator": torch.Generator()}
    return DataLoader(_Batches(batches, decoder), batch_size=None, collate_fn=list, **options)


def default_decoders(device: torch.device) -> int:
    """On a CPU they would only take cores from the model. Off Linux, each would run the user's
    script again, unless that has a main guard."""
    busy = device.type != "cpu" and sys.platform == "linux" and sys.version_info < (3, 14)
    return min((os.cpu_count() or 1) // 2, _MOST_DECODERS) if busy else 0
