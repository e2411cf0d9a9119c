"""This module decides which output of a model stands for each class of a data set.

Classes are matched by name if that is unambiguous. Otherwise they are matched by their order,
provided that the names do not contradict it. Throughout, `model_names` are the model's class names
in the order of its outputs, and `indices` map each label of the data set to one of those outputs.
"""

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

_N_CUB_CLASSES = 200

# A message spells out a list of class names only up to this length.
_MOST_NAMES_SHOWN = 12

# When classes are matched by order, this share of their names may differ from the model's, since
# libraries reword some of ImageNet's names.
_MOST_DIFFERING_SHARE = 0.2

# `load_model` and transformers give such names to the classes of a model that has none.
_PLACEHOLDER_NAME = re.compile(r"(class |LABEL_)\d+")


class Match(NamedTuple):
    """A match says how a data set's classes correspond to a model's outputs.

    Attributes:
        indices: The model's output for each label. It is empty if the classes are not the model's.
        note: A warning for the user, if there is one.
        refusal: An error message, which is set if the indices are only a guess. The caller must
            then raise that error, unless the model's predictions confirm the guess.
    """

    indices: Mapping[str, int]
    note: str | None = None
    refusal: str | None = None


def match_classes(dataset: Dataset, model_names: Sequence[str]) -> Match:
    """Return which of the model's outputs stands for each label of the data set."""
    if not dataset.classes:
        return Match({})
    if dataset.layout == "pytorch" and dataset.class_names == list(model_names):
        return Match({label: int(label) for label in dataset.classes})

    # A folder class_10 need not be the output with the placeholder name "class 10": ImageFolder
    # sorts class_0, class_1, class_10, and so gives it the output 2. Placeholders are therefore
    # compared by name only if the data set has exactly the same names.
    has_same_names = set(dataset.class_names) == set(model_names)
    can_use_names = has_same_names or not _are_placeholders(model_names)
    if can_use_names and (indices := _indices_by_name(dataset, model_names)):
        return Match(indices)

    match = _match_by_order(dataset, model_names)
    if match is not None:
        return match

    # The model may know only a part of ImageNet, such as the ten classes of Imagenette.
    if dataset.layout == "imagenet":
        subset = _without_absent_classes(dataset, most_classes=len(model_names))
        if subset is not None:
            return match_classes(subset, model_names)
    return Match({}, note=_mismatch_note(dataset, model_names))


def _indices_by_name(dataset: Dataset, model_names: Sequence[str]) -> dict[str, int]:
    """Return the indices if each class has exactly one output of its name, or else nothing.

    A name may list synonyms between commas, as in "tabby, tabby cat".
    """
    outputs_by_name = defaultdict(list)
    outputs_by_synonym = defaultdict(list)
    for index, name in enumerate(model_names):
        outputs_by_name[_simplify(name)].append(index)
        for synonym in set(_synonyms(name)):
            outputs_by_synonym[synonym].append(index)

    def outputs_for(label: str, name: str) -> list[int]:
        """Try ever looser comparisons, and return the outputs of the first one that finds any."""
        # ImageNet's labels are WordNet ids, which some models have as their class names.
        if dataset.layout.startswith("imagenet") and label in outputs_by_name:
            return outputs_by_name[label]
        if _simplify(name) in outputs_by_name:
            return outputs_by_name[_simplify(name)]
        if _simplify(name) in outputs_by_synonym:
            return outputs_by_synonym[_simplify(name)]
        first_synonym = _synonyms(name)[0]
        return outputs_by_synonym.get(first_synonym, [])

    indices = {}
    for label, dataset_class in dataset.classes.items():
        outputs = outputs_for(label, dataset_class.name)
        if len(outputs) != 1:
            return {}
        indices[label] = outputs[0]
    is_one_to_one = len(set(indices.values())) == len(indices)
    return indices if is_one_to_one else {}


def _match_by_order(dataset: Dataset, model_names: Sequence[str]) -> Match | None:
    """Return the match by the classes' numbers or positions, or None if it is not credible."""
    is_numbered = _has_numbers_for_names(dataset)
    if is_numbered:
        indices = _indices_by_number(dataset, model_names)
    else:
        indices = _indices_by_position(dataset, model_names)

    if _are_placeholders(model_names):
        # Only the published data sets have a standard order, in which every model is trained.
        has_standard_order = dataset.layout not in ("class-folders", "pytorch")
        if has_standard_order and indices:
            note = (
                f"The model has no class names. Its classes are read in {dataset.layout}'s order."
            )
            return Match(indices, note=note)
        is_settled_by_numbers = is_numbered and bool(indices)
        has_same_count = len(dataset.classes) == len(model_names)
        if not has_standard_order and has_same_count and not is_settled_by_numbers:
            hypothesis = _indices_by_position(dataset, model_names)
            return Match(hypothesis, refusal=_unknown_order_message(dataset))

    if indices and (is_numbered or _names_agree(dataset, indices, model_names)):
        return Match(indices)
    return None


def _indices_by_number(dataset: Dataset, model_names: Sequence[str]) -> dict[str, int]:
    """Map classes named 0, 1, 2... to the model's outputs, or return {} if that is doubtful."""
    indices = {label: int(label) for label in dataset.classes}
    numbers = list(indices.values())
    n_outputs = len(model_names)
    if not _are_placeholders(model_names):
        # The numbers must cover all outputs. ImageNetV2's folders 0 to 999 are the classes of an
        # ImageNet model, but MNIST's folders 0 to 9 are not that model's first ten classes.
        covers_all_outputs = sorted(numbers) == list(range(n_outputs))
        return indices if covers_all_outputs else {}
    if len(numbers) == n_outputs:
        # ImageFolder sorts "10" before "2", and the model may have been trained in either order.
        orders_agree = numbers == sorted(numbers)
        return _indices_by_position(dataset, model_names) if orders_agree else {}
    return indices if max(numbers) < n_outputs else {}


def _indices_by_position(dataset: Dataset, model_names: Sequence[str]) -> dict[str, int]:
    """Return the indices if the model has as many classes as the data set, or else nothing."""
    # Some models have an extra first output for "background".
    offset = 1 if _simplify(model_names[0]) == "background" else 0
    n_model_classes = len(model_names) - offset

    classes = dataset.classes
    if dataset.layout in MASKED_LAYOUTS and n_model_classes == len(imagenet_classes()):
        classes = imagenet_classes()
    positions = {
        label: dataset_class.position
        for label, dataset_class in classes.items()
        if dataset_class.position is not None
    }
    if not positions:
        return {}

    has_same_count = max(positions.values()) + 1 == n_model_classes
    # A partial copy of CUB may list fewer classes, but they keep their numbers.
    knows_all_of_cub = dataset.layout == "cub" and n_model_classes == _N_CUB_CLASSES
    if not (has_same_count or knows_all_of_cub):
        return {}
    indices = {label: positions[label] + offset for label in dataset.classes}
    return indices if max(indices.values()) < len(model_names) else {}


def _names_agree(dataset: Dataset, indices: Mapping[str, int], model_names: Sequence[str]) -> bool:
    """Tell whether the names support a match that was made by order.

    Libraries shorten ImageNet's names, and prompts wrap them in a sentence. So it is enough if the
    model's name contains one of the class's synonyms.
    """

    def fits(label: str, index: int) -> bool:
        model_name = _simplify(model_names[index])
        return any(synonym in model_name for synonym in _synonyms(dataset.classes[label].name))

    misfits = [label for label, index in indices.items() if not fits(label, index)]
    if len(misfits) > _MOST_DIFFERING_SHARE * len(indices):
        return False
    # If two classes each have the name of the other's output, the model has another order.
    has_swapped_pair = any(
        fits(first, indices[second]) and fits(second, indices[first])
        for first, second in combinations(misfits, 2)
    )
    return not has_swapped_pair


def _without_absent_classes(dataset: Dataset, most_classes: int) -> Dataset | None:
    """Return the data set with only the classes that have images, numbered anew.

    Return None if that would change nothing, or would leave no class or more than `most_classes`.
    """
    present_labels: set[str] = set()
    for sample in dataset.samples:
        with suppress(OSError, ValueError):  # A damaged file is reported when it is evaluated.
            present_labels.update(sample.annotation().labels)
        if len(present_labels) > most_classes:
            return None
    if not 0 < len(present_labels) < len(dataset.classes):
        return None
    classes = {
        label: DatasetClass(position, dataset.classes[label].name)
        for position, label in enumerate(sorted(present_labels))
    }
    return replace(dataset, classes=classes)


def _has_numbers_for_names(dataset: Dataset) -> bool:
    if dataset.layout == "pytorch":  # Its labels are always numbers, so the names must equal them.
        return all(label == entry.name for label, entry in dataset.classes.items())
    return dataset.layout == "class-folders" and all(label.isdecimal() for label in dataset.classes)


def _are_placeholders(names: Sequence[str]) -> bool:
    return all(_PLACEHOLDER_NAME.fullmatch(name) for name in names)


def _simplify(name: str) -> str:
    """Return a name in a form for comparing: "003.Sooty_Albatross" becomes "sootyalbatross"."""
    without_number = re.sub(r"^\d+\.(?=\D)", "", name)
    return re.sub(r"[\s_-]", "", without_number.casefold())


def _synonyms(name: str) -> list[str]:
    return [_simplify(synonym) for synonym in name.split(",")]


def _mismatch_note(dataset: Dataset, model_names: Sequence[str]) -> str:
    dataset_names = [dataset_class.name for dataset_class in dataset.classes.values()]
    about_boxes = ", and localised against all of an image's boxes" if dataset.has_boxes else ""
    return (
        "The data set's classes are not the model's, so the predicted class is explained"
        f"{about_boxes}. Its first are {dataset_names[:3]}, and the model's "
        f"{list(model_names[:3])}. If they are the same classes, make the names agree, with "
        "--class-names."
    )


def _unknown_order_message(dataset: Dataset) -> str:
    """Return the message that asks for `class_names`, with a value that the user can paste."""
    if len(dataset.classes) <= _MOST_NAMES_SHOWN:
        argument = str(dataset.class_names)
    elif dataset.layout == "pytorch":
        argument = "dataset.classes"
    else:
        argument = f"read_dataset({str(dataset.root)!r}).class_names"

    if dataset.layout == "pytorch":
        return (
            "The model has no class names, and its predictions do not show which output is which "
            "of the Dataset's classes. If it was trained in their order, pass "
            f"class_names={argument} to load_model."
        )
    return (
        "The model has no class names, and its predictions do not show which output is which "
        f"folder. If it was trained with ImageFolder, which sorts them, pass class_names={argument}"
        f" to load_model (--class-names {shlex.quote(str(dataset.root))}). Otherwise give your own "
        "order, as a list or as a file with one name a line."
    )
