"""Any PyTorch `Dataset` that has a length."""

import random
import zlib
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torch.utils.data import Dataset as TorchDataset

from .matching import are_unnamed
from .samples import Annotation, Dataset, DatasetClass, Sample

_MOST_LABELS_SEEN = 5000
_WRAPPER_DEPTH = 3


class Entry:
    """One item, read when it is needed. To another process it goes without its data set."""

    def __init__(self, items: Any, index: int, names: Sequence[str] = ()) -> None:
        self._items = items
        self._index = index
        self._names = names  # of the classes that its label counts

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, ([_image_and_label(self)], 0, self._names)

    def image(self) -> Image.Image | Tensor:
        return _image_and_label(self)[0]

    def checksum(self) -> int:
        image = self.image()
        return zlib.crc32(
            np.asarray(image.float() if isinstance(image, Tensor) else image).tobytes()
        )

    def annotation(self) -> Annotation:
        classes = _classes_in(_image_and_label(self)[1], self._names) if self._names else []
        return Annotation(tuple(map(str, classes)))


@lru_cache(maxsize=1)  # the image, its label and its checksum are asked for in a row
def _image_and_label(entry: Entry) -> tuple[Image.Image | Tensor, Any]:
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
    image = image.detach().to("cpu", copy=True) if isinstance(image, Tensor) else image
    return image, label.tolist() if isinstance(label, Tensor | np.ndarray) else label


def _classes_in(label: Any, names: Sequence[str]) -> list[int]:
    """Read a number, a name, or a vector of zeros and ones. Boxes and masks are no classes."""
    if isinstance(label, str):
        if label not in names:
            raise ValueError(f"The Dataset's label {label!r} is none of the class names.")
        return [names.index(label)]
    values = np.asarray(label).squeeze()
    if values.dtype.kind not in "biuf" or values.ndim > 1 or np.array_equal(values, -1):
        return []
    if values.shape == (len(names),) and np.isin(values, (0, 1)).all():
        return np.flatnonzero(values).tolist()
    if values.ndim == 0 and values.item() in range(len(names)):
        return [int(values)]
    raise ValueError(
        f"The Dataset has the label {np.array2string(values, threshold=8)}, and the classes are 0 "
        f"to {len(names) - 1}. Return a class's number, counted from 0, or a one-hot vector. If "
        "yours count from 1, subtract 1."
    )


def from_pytorch(items: Any, model_names: Sequence[str]) -> Dataset:
    """Its labels count its own classes if it names them, and otherwise the model's."""
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__") and len(items)):
        raise TypeError(
            "dataset must be a folder, or a PyTorch Dataset that has a length and is not empty. "
            "For a DataLoader, pass its .dataset."
        )
    if Entry(items, 0).checksum() != Entry(items, 0).checksum():
        raise ValueError("The Dataset gives another image each time. Turn its augmentation off.")
    names = list(model_names)
    if not are_unnamed(model_names):
        names = _own_classes(items, names) or names
    entries = [Entry(items, index, names) for index in range(len(items))]
    samples = [Sample(str(i), Path(), entry.annotation, entry) for i, entry in enumerate(entries)]
    if not _has_labels(entries):
        names = []
    classes = {str(index): DatasetClass(index, name) for index, name in enumerate(names)}
    return Dataset("pytorch", Path(type(items).__name__), samples, classes)


def _has_labels(entries: Sequence[Entry]) -> bool:
    """Read labels until a 0 shows that they do not count from 1, or one is out of range."""
    if not entries[0].annotation().labels and not entries[-1].annotation().labels:
        return False
    drawn = random.Random(0).sample(entries, min(len(entries), _MOST_LABELS_SEEN))
    for entry in (entries[-1], entries[0], *drawn):
        with suppress(OSError):  # a damaged file is reported in its turn
            if "0" in entry.annotation().labels:
                break
    return True


def _own_classes(items: Any, model_names: list[str], depth: int = _WRAPPER_DEPTH) -> list[str]:
    """Return the names that the labels count, or none if the Dataset does not say."""
    if isinstance(items, Subset) and not hasattr(items, "classes"):
        return _own_classes(items.dataset, model_names, depth)
    if isinstance(items, ConcatDataset):
        first, *others = (_own_classes(part, model_names, depth) for part in items.datasets)
        if any((other or model_names) != (first or model_names) for other in others):
            raise ValueError("The parts of the ConcatDataset have different classes. Pass one.")
        return first
    if names := _declared_classes(items):
        return names
    held = (value for value in getattr(items, "__dict__", {}).values() if _is_dataset(value))
    for inner in held if depth else ():
        if _own_classes(inner, model_names, depth - 1) not in ([], model_names):
            raise ValueError(
                f"{type(items).__name__} wraps a Dataset whose classes are not the model's, in "
                "its order. Say what its labels count: dataset.classes = [...]."
            )
    return []


def _declared_classes(items: Any) -> list[str]:
    """Return torchvision's `classes`, or the names of Hugging Face's label column."""
    features = getattr(items, "features", None)
    if isinstance(features, Mapping):
        return list(getattr(features.get("label", features.get("labels")), "names", ()))
    classes = getattr(items, "classes", ())
    if isinstance(classes, Mapping | Set | int):  # which give no order
        return []
    names = [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes]
    relabel = getattr(items, "target_transform", None)
    if relabel and any(_classes_in(relabel(i), names) != [i] for i in range(len(names))):
        raise ValueError(
            "The Dataset's target_transform renumbers its classes. Leave it out: they are matched "
            "to the model's by name."
        )
    return names


def _is_dataset(value: Any) -> bool:
    return isinstance(value, TorchDataset) or isinstance(getattr(value, "features", None), Mapping)
