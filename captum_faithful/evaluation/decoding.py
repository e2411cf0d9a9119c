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
from torch.nn.functional import avg_pool2d
from torch.utils.data import DataLoader, Dataset

from captum_common.identity import checksum_of

from ..datasets import Annotation
from ..datasets.boxes import warn_of_rotation
from ..images import read_image
from ..models.preprocessing import Preprocessing
from .messages import ImageResult, Item
from .problems import attempt

_THUMBNAIL_PIXELS = 128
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

    def __call__(self, items: Iterable[Item]) -> list[Decoded]:
        return [self._decoded(item) for item in items]

    def _decoded(self, item: Item) -> Decoded:
        done = ImageResult(item.name)
        (photo,) = attempt([done], None, None, lambda _: [self._photo(item)])
        return Decoded(done, photo)

    def _photo(self, item: Item) -> Photo:
        sample = item.sample
        whole = read_image(sample.path, upright=self.upright)
        x, annotation = self.preprocessing(whole), sample.annotation()
        warn_of_rotation(annotation, whole)
        return Photo(
            x.numpy(), whole.size, annotation, checksum_of(sample.path), self._thumbnail(x)
        )

    def _thumbnail(self, x: Tensor) -> bytes:
        step = math.ceil(max(x.shape) / _THUMBNAIL_PIXELS)
        pixels = 255 * self.preprocessing.to_pixels(avg_pool2d(x, step, ceil_mode=True))
        small = Image.fromarray(pixels.round().byte().permute(1, 2, 0).squeeze(2).numpy())
        small.save(buffer := io.BytesIO(), "JPEG", quality=70)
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
