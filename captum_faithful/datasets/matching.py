"""Whether a data set's classes are a model's, and which is which."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from .imagenet import MASKED_LAYOUTS, imagenet_classes
from .samples import Dataset, DatasetClass

_CUB_CLASSES = 200
_NAMES_SHOWN = 12


class Match(NamedTuple):
    indices: Mapping[str, int]  # the model's class for each label; empty if they are not its own
    note: str | None = None  # what the user should know about it
    refusal: str | None = None  # which stands, unless the model's predictions confirm the indices


def match_classes(dataset: Dataset, names: Sequence[str]) -> Match:
    """By name if that is unambiguous, and else by position if the names do not speak against it."""
    if not dataset.classes:
        return Match({})
    if dataset.layout == "pytorch" and dataset.class_names == list(names):
        return Match({label: int(label) for label in dataset.classes})
    # A folder class_10 is not the placeholder "class 10", since ImageFolder puts it third.
    has_names = not _are_unnamed(names) or {*dataset.class_names} == {*names}
    if has_names and (indices := _by_name(dataset, names)):
        return Match(indices)
    by_order = _by_number if _is_numbered(dataset) else _by_position
    indices = by_order(dataset, names)
    if _are_unnamed(names) and dataset.layout in ("class-folders", "pytorch"):
        if len(dataset.classes) == len(names) and not (indices and _is_numbered(dataset)):
            return Match(_by_position(dataset, names), refusal=_order_unknown(dataset))
    elif indices and _are_unnamed(names):
        order = f"The model has no class names. Its classes are read in {dataset.layout}'s order."
        return Match(indices, order)
    if indices and (_is_numbered(dataset) or _resembles(dataset, indices, names)):
        return Match(indices)
    if dataset.layout == "imagenet" and (part := _present_only(dataset, len(names))):
        return match_classes(part, names)
    own = [entry.name for entry in dataset.classes.values()]
    against = ", and localised against all of an image's boxes" if dataset.has_boxes else ""
    return Match(
        {},
        "The data set's classes are not the model's, so the predicted class is explained"
        f"{against}. Its first are {own[:3]}, and the model's {list(names[:3])}. If they are the "
        "same classes, make the names agree, with --class-names.",
    )


def _order_unknown(dataset: Dataset) -> str:
    is_short = len(dataset.classes) <= _NAMES_SHOWN
    if dataset.layout == "pytorch":
        return (
            "The model has no class names, and its predictions do not show which output is which "
            "of the Dataset's classes. If it was trained in their order, pass class_names="
            f"{dataset.class_names if is_short else 'dataset.classes'} to load_model."
        )
    names = dataset.class_names if is_short else f"read_dataset({str(dataset.root)!r}).class_names"
    return (
        "The model has no class names, and its predictions do not show which output is which "
        f"folder. If it was trained with ImageFolder, which sorts them, pass class_names={names} "
        f"to load_model (--class-names {shlex.quote(str(dataset.root))}). Otherwise give your own "
        "order, as a list or as a file with one name a line."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", re.sub(r"^\d+\.(?=\D)", "", name).casefold())


def _by_name(dataset: Dataset, names: Sequence[str]) -> dict[str, int]:
    whole, synonyms = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        whole[_plain(name)].append(index)
        for synonym in {_plain(part) for part in name.split(",")}:
            synonyms[synonym].append(index)
    indices = {}
    for label, entry in dataset.classes.items():
        by_wnid = whole[label] if dataset.layout.startswith("imagenet") else None
        found = by_wnid or whole[_plain(entry.name)] or synonyms[_plain(entry.name)]
        found = found or synonyms[_plain(entry.name.partition(",")[0])]
        if len(found) != 1:
            return {}
        indices[label] = found[0]
    return indices if len(set(indices.values())) == len(indices) else {}


def _is_numbered(dataset: Dataset) -> bool:
    if dataset.layout == "pytorch":
        return all(label == entry.name for label, entry in dataset.classes.items())
    return dataset.layout == "class-folders" and all(map(str.isdecimal, dataset.classes))


def _are_unnamed(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(class |LABEL_)\d+", name) for name in names)


def _by_number(dataset: Dataset, names: Sequence[str]) -> dict[str, int]:
    """Folders named 0, 1, 2..., as in ImageNetV2. MNIST's are not an ImageNet model's first ten."""
    indices = {label: int(label) for label in dataset.classes}
    numbers = list(indices.values())
    if not _are_unnamed(names):
        return indices if sorted(numbers) == list(range(len(names))) else {}
    if len(numbers) == len(names):  # ImageFolder puts 10 before 2, and so may the model
        return _by_position(dataset, names) if numbers == sorted(numbers) else {}
    return indices if max(numbers) < len(names) else {}


def _present_only(dataset: Dataset, n_classes: int) -> Dataset | None:
    """For a model of a part of ImageNet, such as Imagenette: the classes that have images."""
    present: set[str] = set()
    for sample in dataset.samples:
        with suppress(OSError, ValueError):
            present.update(sample.annotation().labels)
        if len(present) > n_classes:
            return None
    if not 0 < len(present) < len(dataset.classes):
        return None
    classes = {w: DatasetClass(i, dataset.classes[w].name) for i, w in enumerate(sorted(present))}
    return replace(dataset, classes=classes)


def _by_position(dataset: Dataset, names: Sequence[str]) -> dict[str, int]:
    background = int(_plain(names[0]) == "background")
    n_classes, classes = len(names) - background, dataset.classes
    if dataset.layout in MASKED_LAYOUTS and n_classes == len(imagenet_classes()):
        classes = imagenet_classes()
    positions = {label: c.position for label, c in classes.items() if c.position is not None}
    whole_cub = dataset.layout == "cub" and n_classes == _CUB_CLASSES
    if not positions or (max(positions.values()) + 1 != n_classes and not whole_cub):
        return {}
    indices = {label: positions[label] + background for label in dataset.classes}
    return indices if max(indices.values()) < len(names) else {}


def _resembles(dataset: Dataset, indices: Mapping[str, int], names: Sequence[str]) -> bool:
    """Libraries shorten ImageNet's names, and prompts wrap them, so most need only be contained."""

    def is_alike(label: str, index: int) -> bool:
        synonyms = dataset.classes[label].name.split(",")
        return any(_plain(synonym) in _plain(names[index]) for synonym in synonyms)

    unlike = {label: index for label, index in indices.items() if not is_alike(label, index)}
    if len(unlike) > 0.2 * len(indices):
        return False
    # Two that fit each other's places show that the order is another.
    pairs = combinations(unlike, 2)
    return not any(is_alike(a, unlike[b]) and is_alike(b, unlike[a]) for a, b in pairs)
