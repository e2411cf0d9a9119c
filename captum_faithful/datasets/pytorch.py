"""Any PyTorch `Dataset` that has a length."""

import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from .samples import Annotation, Dataset, DatasetClass, Sample


class Entry:
    """One item, read when it is needed. To another process it goes without its data set."""

    def __init__(self, items: Any, index: int) -> None:
        self._items, self._index = items, index

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, ([_image_and_label(self)], 0)

    def image(self) -> Image.Image | Tensor:
        return _image_and_label(self)[0]

    def checksum(self) -> int:
        image = self.image()
        return zlib.crc32(
            np.asarray(image.float() if isinstance(image, Tensor) else image).tobytes()
        )

    def annotation(self) -> Annotation:
        label = _image_and_label(self)[1]
        return Annotation(() if label is None else (str(label),))


@lru_cache(maxsize=1)  # the image, its label and its checksum are asked for in a row
def _image_and_label(entry: Entry) -> tuple[Image.Image | Tensor, int | None]:
    item = entry._items[entry._index]
    if isinstance(item, Mapping):
        item = item.get("pixel_values", item.get("image")), item.get("label", item.get("labels"))
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    if isinstance(image, Tensor) and not image.is_floating_point():
        image = Image.fromarray(
            image.cpu().reshape(-1, *image.shape[-2:]).permute(1, 2, 0).squeeze(2).numpy()
        )
    if not isinstance(image, Tensor | Image.Image):
        raise ValueError(
            "A Dataset's item must be a PIL image or a tensor, alone or before its label, or in a "
            f"dict under 'image' and 'label'; not {type(image).__name__}."
        )
    index = np.asarray(label).item() if np.asarray(label).size == 1 else None
    image = image.detach().to("cpu", copy=True) if isinstance(image, Tensor) else image
    return image, index if isinstance(index, int) else None


def from_pytorch(items: Any, model_names: Sequence[str]) -> Dataset:
    """Its labels count its own `classes` if it has them, and otherwise the model's."""
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__") and len(items)):
        raise TypeError(
            "dataset must be a folder, or a PyTorch Dataset that has a length and is not empty. "
            "For a DataLoader, pass its .dataset."
        )
    if Entry(items, 0).checksum() != Entry(items, 0).checksum():
        raise ValueError("The Dataset gives another image each time. Turn its augmentation off.")
    entries = [Entry(items, index) for index in range(len(items))]
    samples = [Sample(str(i), Path(), entry.annotation, entry) for i, entry in enumerate(entries)]
    names = getattr(items, "classes", model_names) if entries[0].annotation().labels else ()
    classes = {str(index): DatasetClass(index, str(name)) for index, name in enumerate(names)}
    return Dataset("pytorch", Path(type(items).__name__), samples, classes)
