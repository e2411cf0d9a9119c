"""Any PyTorch `Dataset` that has a length."""

import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torch.utils.data import Dataset as TorchDataset

from .samples import Annotation, Dataset, DatasetClass, Sample

_MOST_LABELS_SEEN = 5000
_MOST_UNLABELLED = 64  # items, after which a Dataset is taken to have no labels
_WRAPPER_DEPTH = 3
_MOST_PARTS = 100  # of a wrapper's list, which may as well hold its million files
_NO_LABEL = -1
_KEYS = (("pixel_values", "image", "img"), ("label", "labels", "target", "y"))
_OR_ALONE = " If it is no class, return the image alone."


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
        item = [next((item[key] for key in keys if key in item), None) for keys in _KEYS]
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    if isinstance(image, Tensor) and not image.is_floating_point():
        if image.ndim == 3 and len(image) > 4:
            raise ValueError("A Dataset's image must be (C, H, W). Return image.permute(2, 0, 1).")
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
    """Read a number, a name, or a vector of zeros and ones. A mask or a dict is no label."""
    if isinstance(label, str):
        if label not in names:
            raise ValueError(
                f"The Dataset's label {label!r} is none of the class_names.{_OR_ALONE}"
            )
        return [names.index(label)]
    values = np.asarray(label).squeeze()
    if values.dtype.kind not in "biuf" or values.ndim > 1 or np.array_equal(values, _NO_LABEL):
        return []
    if values.shape == (len(names),) and np.isin(values, (0, 1)).all():
        return np.flatnonzero(values).tolist()
    if values.ndim == 0 and values.item() in range(len(names)):
        return [int(values)]
    raise ValueError(
        f"The Dataset has the label {np.array2string(values, threshold=8)}, and the classes are 0 "
        f"to {len(names) - 1}. Return a class's number, counted from 0, or a one-hot vector. If "
        f"yours count from 1, subtract 1.{_OR_ALONE}"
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
    if names:  # a regressor has no classes, and its labels are not read
        names = _own_classes(items, names) or names
    entries = [Entry(items, index, names) for index in range(len(items))]
    samples = [Sample(str(i), Path(), entry.annotation, entry) for i, entry in enumerate(entries)]
    if names and not _has_labels(entries):
        names = []
    classes = {str(index): DatasetClass(index, name) for index, name in enumerate(names)}
    return Dataset("pytorch", Path(type(items).__name__), samples, classes)


def _has_labels(entries: Sequence[Entry]) -> bool:
    """Read labels until a 0 shows that they do not count from 1, or one is out of range."""
    drawn = random.Random(0).sample(entries, min(len(entries), _MOST_LABELS_SEEN))
    has_labels = has_minus_one = False
    for count, entry in enumerate((entries[-1], entries[0], *drawn)):
        with suppress(OSError):  # a damaged file is reported in its turn
            labels = entry.annotation().labels
            has_labels |= bool(labels)
            has_minus_one |= np.array_equal(np.squeeze(_image_and_label(entry)[1]), _NO_LABEL)
            if "0" in labels or (count > _MOST_UNLABELLED and not has_labels):
                return has_labels
    if has_labels and has_minus_one:
        raise ValueError("The Dataset has the label -1, and no 0. Count the classes from 0.")
    return has_labels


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
    for inner in _datasets_in(getattr(items, "__dict__", {})) if depth else ():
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
    classes = getattr(items, "classes", None)
    if isinstance(indices := getattr(items, "class_to_idx", None), Mapping):
        by_index = {index: name for name, index in indices.items()}
        if len(by_index) == len(indices):  # ImageNet's maps several synonyms to each index
            classes = [by_index.get(index, index) for index in range(max(by_index, default=-1) + 1)]
    if not isinstance(classes, Sequence | np.ndarray):  # a set or a dict gives no order
        return []
    names = [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes]
    relabel = getattr(items, "target_transform", None)
    if relabel and any(_classes_in(relabel(i), names) != [i] for i in range(len(names))):
        raise ValueError(
            "The Dataset's target_transform renumbers its classes. Leave it out: they are matched "
            "to the model's by name."
        )
    return names


def _datasets_in(attributes: Mapping[str, Any]) -> Iterator[Any]:
    for value in attributes.values():
        for one in value[:_MOST_PARTS] if isinstance(value, list | tuple) else [value]:
            if isinstance(one, TorchDataset) or isinstance(getattr(one, "features", None), Mapping):
                yield one
