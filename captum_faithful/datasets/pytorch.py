"""This module turns any PyTorch `Dataset` that has a length into one of our data sets.

Such a Dataset does not have to name the classes that its labels stand for. If it names none, its
labels are assumed to be the model's classes. It is refused if anything contradicts that assumption,
such as a label that is out of range.
"""

import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torch.utils.data import Dataset as TorchDataset

from .samples import Annotation, Dataset, DatasetClass, Sample

# An item that is a dict has its image and its label under the first of these keys that it has.
_IMAGE_KEYS = ("pixel_values", "image", "img")
_LABEL_KEYS = ("label", "labels", "target", "y")

# By convention, an unlabelled image has this label.
_NO_LABEL = -1

# An image has at most this many channels, as RGBA does.
_MOST_CHANNELS = 4

# Reading a label means loading its image, so at most this many are checked before the evaluation.
_MOST_LABELS_CHECKED = 5000

# After this many items without a label, a Dataset is taken to have no labels at all.
_MOST_UNLABELLED_ITEMS = 64

# The search for a Dataset within a user's wrapper goes this many wrappers deep.
_MOST_WRAPPERS = 3

# That search reads only this many elements of a list, since a list may hold a million file names.
_MOST_ELEMENTS_SEARCHED = 100

_OMIT_LABEL_ADVICE = " If it is no class, return the image alone."


class _Item(NamedTuple):
    """An item holds an image, and its label in whichever form the Dataset gives it."""

    image: Image.Image | Tensor
    label: Any


class Entry:
    """An entry refers to one item of a PyTorch Dataset, and loads it when it is needed."""

    def __init__(self, torch_dataset: Any, index: int, class_names: Sequence[str] = ()) -> None:
        self.torch_dataset = torch_dataset
        self.index = index
        self.class_names = class_names

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only this item, so that the whole Dataset is not sent to another process."""
        dataset_of_one = [_load_item(self)]
        return Entry, (dataset_of_one, 0, self.class_names)

    def image(self) -> Image.Image | Tensor:
        return _load_item(self).image

    def checksum(self) -> int:
        image = self.image()
        if isinstance(image, Tensor):
            image = image.float()  # NumPy has no bfloat16.
        return zlib.crc32(np.asarray(image).tobytes())

    def annotation(self) -> Annotation:
        if not self.class_names:
            return Annotation()
        indices = _class_indices(_load_item(self).label, self.class_names)
        return Annotation(labels=tuple(str(index) for index in indices))


def from_pytorch(torch_dataset: Any, model_names: Sequence[str]) -> Dataset:
    """Return a PyTorch Dataset as one of our data sets.

    Args:
        torch_dataset: Anything that has a length and can be indexed.
        model_names: The model's class names. A regressor has none, and then no label is read.
    """
    is_sequence = hasattr(torch_dataset, "__len__") and hasattr(torch_dataset, "__getitem__")
    if not is_sequence or len(torch_dataset) == 0:
        raise TypeError(
            "dataset must be a folder, or a PyTorch Dataset that has a length and is not empty. "
            "For a DataLoader, pass its .dataset."
        )
    # Each entry loads the item anew, so random augmentation gives two different checksums.
    if Entry(torch_dataset, index=0).checksum() != Entry(torch_dataset, index=0).checksum():
        raise ValueError("The Dataset gives another image each time. Turn its augmentation off.")

    class_names = list(model_names)
    if class_names:
        class_names = _find_class_names(torch_dataset, list(model_names)) or class_names
    entries = [Entry(torch_dataset, index, class_names) for index in range(len(torch_dataset))]
    samples = [Sample(str(entry.index), Path(), entry.annotation, entry) for entry in entries]

    classes = {}
    if class_names and _has_labels(entries):
        classes = {str(index): DatasetClass(index, name) for index, name in enumerate(class_names)}
    return Dataset("pytorch", Path(type(torch_dataset).__name__), samples, classes)


# An entry's image, label and checksum are asked for in a row, so one cached item is enough.
@lru_cache(maxsize=1)
def _load_item(entry: Entry) -> _Item:
    image, label = _unpack(entry.torch_dataset[entry.index])
    if isinstance(image, Tensor) and image.is_floating_point():
        image = image.detach().to("cpu", copy=True)
    elif isinstance(image, Tensor):
        image = _integer_tensor_to_image(image)
    elif not isinstance(image, Image.Image):
        raise ValueError(
            "A Dataset's item must be a PIL image or a tensor, alone or before its label, or in a "
            f"dict under 'image' and 'label'; not {type(image).__name__}."
        )
    if isinstance(label, Tensor | np.ndarray):
        label = label.tolist()
    return _Item(image, label)


def _unpack(item: Any) -> tuple[Any, Any]:
    """Return the image and the label in a dict, a tuple or a bare image. Either may be None."""
    if isinstance(item, Mapping):
        return _first_value(item, _IMAGE_KEYS), _first_value(item, _LABEL_KEYS)
    if not isinstance(item, tuple | list):
        return item, None
    image, *rest = item
    label = rest[0] if rest else None
    return image, label


def _first_value(item: Mapping[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        if key in item:
            return item[key]
    return None


def _integer_tensor_to_image(pixels: Tensor) -> Image.Image:
    """Convert raw pixels, (C, H, W) or (H, W), which still need the model's preprocessing."""
    if pixels.ndim == 3 and len(pixels) > _MOST_CHANNELS:
        raise ValueError("A Dataset's image must be (C, H, W). Return image.permute(2, 0, 1).")
    height, width = pixels.shape[-2:]
    channels_last = pixels.cpu().reshape(-1, height, width).permute(1, 2, 0)
    return Image.fromarray(channels_last.squeeze(2).numpy())


def _class_indices(label: Any, class_names: Sequence[str]) -> list[int]:
    """Return the classes in a label, which is a name, a number, or a vector of zeros and ones.

    Anything else, such as a segmentation mask or a dict, holds no class.
    """
    if isinstance(label, str):
        if label not in class_names:
            raise ValueError(
                f"The Dataset's label {label!r} is none of the class_names.{_OMIT_LABEL_ADVICE}"
            )
        return [class_names.index(label)]

    values = np.asarray(label).squeeze()
    is_numeric = values.dtype.kind in "biuf"  # These are booleans, integers and floats.
    if not is_numeric or values.ndim > 1 or _marks_unlabelled(values):
        return []
    n_classes = len(class_names)
    if values.shape == (n_classes,) and np.isin(values, (0, 1)).all():
        return np.flatnonzero(values).tolist()
    if values.ndim == 0 and values.item() in range(n_classes):
        return [int(values)]
    raise ValueError(
        f"The Dataset has the label {np.array2string(values, threshold=8)}, and the classes are 0 "
        f"to {n_classes - 1}. Return a class's number, counted from 0, or a one-hot vector. If "
        f"yours count from 1, subtract 1.{_OMIT_LABEL_ADVICE}"
    )


def _marks_unlabelled(label: Any) -> bool:
    return np.array_equal(np.squeeze(label), _NO_LABEL)


def _has_labels(entries: Sequence[Entry]) -> bool:
    """Tell whether the items have labels, and refuse labels that are not counted from 0.

    Labels are read until a 0 turns up. If they are counted from 1, the highest label is out of
    range, and reading it raises an error. A sorted Dataset has its highest label at the end, so the
    last item is read first.
    """
    random_entries = random.Random(0).sample(entries, min(len(entries), _MOST_LABELS_CHECKED))
    has_labels = False
    has_minus_one = False
    for count, entry in enumerate([entries[-1], entries[0], *random_entries]):
        with suppress(OSError):  # A damaged file is reported when it is evaluated.
            labels = entry.annotation().labels
            if labels:
                has_labels = True
            if _marks_unlabelled(_load_item(entry).label):
                has_minus_one = True
            if "0" in labels:
                return True
            if count > _MOST_UNLABELLED_ITEMS and not has_labels:
                return False
    if has_labels and has_minus_one:  # The two classes may be labelled -1 and +1.
        raise ValueError("The Dataset has the label -1, and no 0. Count the classes from 0.")
    return has_labels


def _find_class_names(
    torch_dataset: Any, model_names: list[str], depth_left: int = _MOST_WRAPPERS
) -> list[str]:
    """Return the names of the classes that the labels stand for, or none if they are not stated."""
    if isinstance(torch_dataset, Subset) and not hasattr(torch_dataset, "classes"):
        return _find_class_names(torch_dataset.dataset, model_names, depth_left)
    if isinstance(torch_dataset, ConcatDataset):
        names_of_parts = [
            _find_class_names(part, model_names, depth_left) for part in torch_dataset.datasets
        ]
        distinct_lists = {tuple(names or model_names) for names in names_of_parts}
        if len(distinct_lists) > 1:
            raise ValueError("The parts of the ConcatDataset have different classes. Pass one.")
        return names_of_parts[0]
    if names := _declared_class_names(torch_dataset):
        return names
    if depth_left > 0:
        _check_wrapped_datasets(torch_dataset, model_names, depth_left - 1)
    return []


def _check_wrapped_datasets(wrapper: Any, model_names: list[str], depth_left: int) -> None:
    """Refuse a wrapper if a Dataset inside it has classes that differ from the model's.

    We cannot tell whether the wrapper passes that Dataset's labels on, or renumbers them.
    """
    for wrapped in _wrapped_datasets(wrapper):
        names = _find_class_names(wrapped, model_names, depth_left)
        if names and names != model_names:
            raise ValueError(
                f"{type(wrapper).__name__} wraps a Dataset whose classes are not the model's, in "
                "its order. Say what its labels count: dataset.classes = [...]."
            )


def _wrapped_datasets(wrapper: Any) -> Iterator[Any]:
    """Yield the Datasets among an object's attributes, also those that are held in a list."""
    for attribute in getattr(wrapper, "__dict__", {}).values():
        if isinstance(attribute, list | tuple):
            candidates = attribute[:_MOST_ELEMENTS_SEARCHED]
        else:
            candidates = [attribute]
        for candidate in candidates:
            if isinstance(candidate, TorchDataset) or _is_hugging_face_dataset(candidate):
                yield candidate


def _is_hugging_face_dataset(candidate: Any) -> bool:
    return isinstance(getattr(candidate, "features", None), Mapping)


def _declared_class_names(torch_dataset: Any) -> list[str]:
    """Return the names of Hugging Face's label column, or torchvision's `classes`, or none."""
    if _is_hugging_face_dataset(torch_dataset):
        features = torch_dataset.features
        label_column = features.get("label", features.get("labels"))
        return list(getattr(label_column, "names", ()))

    names = _torchvision_class_names(torch_dataset)
    target_transform = getattr(torch_dataset, "target_transform", None)
    if target_transform:
        for index in range(len(names)):
            if _class_indices(target_transform(index), names) != [index]:
                raise ValueError(
                    "The Dataset's target_transform renumbers its classes. Leave it out: they are "
                    "matched to the model's by name."
                )
    return names


def _torchvision_class_names(torch_dataset: Any) -> list[str]:
    """Return the names in the attribute `class_to_idx`, or else those in `classes`."""
    classes = getattr(torch_dataset, "classes", None)
    index_by_name = getattr(torch_dataset, "class_to_idx", None)
    if isinstance(index_by_name, Mapping):
        name_by_index = {index: name for name, index in index_by_name.items()}
        # torchvision's ImageNet maps several synonyms to each index, so its `classes` are better.
        has_one_name_per_index = len(name_by_index) == len(index_by_name)
        if has_one_name_per_index:
            n_classes = max(name_by_index, default=-1) + 1
            classes = [name_by_index.get(index, index) for index in range(n_classes)]
    if not isinstance(classes, Sequence | np.ndarray):  # A set or a dict gives no order.
        return []
    # A tuple holds the synonyms of one class.
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes]
