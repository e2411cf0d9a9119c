"""Whether a data set's classes are a model's, and which is which."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .imagenet_classes import SUBSETS, imagenet_classes
from .samples import Dataset

_CUB_CLASSES = 200


class Match(NamedTuple):
    indices: Mapping[str, int]  # the model's class for each label; empty if they are not its own
    note: str | None = None  # what the user should know about it


def match_classes(dataset: Dataset, names: Sequence[str]) -> Match:
    """By name if that is unambiguous, and else by position if the names do not speak against it."""
    if not dataset.classes:
        return Match({})
    numbered = all(re.fullmatch(r"(class |LABEL_)\d+", name) for name in names)
    if indices := _by_name(dataset, names):
        return Match(indices)
    indices = _by_number(dataset, len(names), numbered) or _by_position(dataset, names)
    if indices and numbered:
        return Match(
            indices,
            f"The model has no class names, so its {len(names)} classes are taken to be the data "
            "set's, in the usual order. If they are not, pass its class names.",
        )
    if indices and (_is_numbered(dataset) or _resembles(dataset, indices, names)):
        return Match(indices)
    return Match(
        {},
        "The data set's classes are not the model's, so the predicted class is explained, and "
        "localisation is against all of an image's boxes. If they are its classes, pass its class "
        "names, spelt as in the data set.",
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
        if len(found) != 1:
            return {}
        indices[label] = found[0]
    return indices if len(set(indices.values())) == len(indices) else {}


def _is_numbered(dataset: Dataset) -> bool:
    return dataset.layout == "class-folders" and all(map(str.isdecimal, dataset.classes))


def _by_number(dataset: Dataset, n_classes: int, numbered: bool) -> dict[str, int]:
    """Folders named 0, 1, 2..., as in ImageNetV2."""
    if not _is_numbered(dataset) or not _order_is_clear(dataset, n_classes, numbered):
        return {}
    indices = {label: int(label) for label in dataset.classes}
    return indices if max(indices.values()) < n_classes else {}


def _order_is_clear(dataset: Dataset, n_classes: int, numbered: bool) -> bool:
    """ImageFolder puts 10 before 2, and a model without names may have learnt either order."""
    labels = list(dataset.classes)
    return not numbered or len(labels) != n_classes or labels == sorted(labels, key=int)


def _by_position(dataset: Dataset, names: Sequence[str]) -> dict[str, int]:
    if _is_numbered(dataset) and list(dataset.classes) != sorted(dataset.classes, key=int):
        return {}
    background = int(_plain(names[0]) == "background")
    n_classes, classes = len(names) - background, dataset.classes
    if dataset.layout in SUBSETS and n_classes == len(imagenet_classes()):
        classes = imagenet_classes()
    positions = {label: c.position for label, c in classes.items() if c.position is not None}
    whole_cub = dataset.layout == "cub" and n_classes == _CUB_CLASSES
    if not positions or (max(positions.values()) + 1 != n_classes and not whole_cub):
        return {}
    indices = {label: positions[label] + background for label in dataset.classes}
    return indices if max(indices.values()) < len(names) else {}


def _resembles(dataset: Dataset, indices: Mapping[str, int], names: Sequence[str]) -> bool:
    """Libraries shorten ImageNet's names, and prompts wrap them, so most need only be contained."""
    pairs = ((dataset.classes[label].name, names[index]) for label, index in indices.items())
    alike = sum(any(_plain(s) in _plain(name) for s in own.split(",")) for own, name in pairs)
    return alike >= 0.8 * len(indices)
