"""This module raises the suspects of one class. It looks at the images, and never asks the model.

Each suspect is certainly not the class's object: a mark that repeats exactly, a property of the
whole image, or what lies outside the boxes. Whether the model relies on it is tested afterwards.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_common.maps import resize
from captum_common.seeding import make_generator

from .cues import Border, Change, Cue, Mark, Surroundings, box_round
from .overlays import find_overlays
from .properties import PROPERTIES, Property, separation
from .regions import find_region
from .studio import Box, Photo

# A class differs in a property if this share of its images measure more than an image of another
# class, or less. Birds and vehicles differ by up to about 0.75 with no help from a shortcut.
_LEAST_SEPARATION = 0.8
# The amount of a change is sought on so many images.
_N_TRIED = 12
# The surroundings are suspect if this share of the maps lie mostly outside the boxes.
_SHARE_OF_MAPS_OUTSIDE = 1 / 3
# A region is a border if it spans this share of the image's width or height.
_BORDER_SPAN = 0.9


class Suspect(NamedTuple):
    """A suspect is a cue that is still to be tested.

    Attributes:
        cue: What is put into other images.
        kind: The kind of finding that it would give.
        box: Its place in the model's input, if it has a fixed one.
    """

    cue: Cue
    kind: str
    box: Box | None = None


def marks(members: Sequence[Photo], others: Sequence[Photo]) -> Iterator[Suspect]:
    """Yield the marks that recur in a class. Neither list may hold near-duplicates."""
    images = torch.stack([photo.detail for photo in members])
    other_images = torch.stack([photo.detail for photo in others])
    found = [Mark(overlay) for overlay in find_overlays(images, other_images)]
    region = find_region(images, other_images)
    if region is not None:
        # An opaque mark at a fixed place is a region too, which gives it more exactly.
        found = [mark for mark in found if not _lies_in(mark, region.mask)]
        box = box_round(region.mask[0])
        assert box is not None, "a region is never empty"
        if max(box[2] - box[0], box[3] - box[1]) >= _BORDER_SPAN:
            yield Suspect(Border(region), "border")
        else:
            yield Suspect(Border(region), "fixed place", box)
    for mark in found:
        yield Suspect(mark, "fixed place" if mark.box else "recurring pattern", mark.box)


def _lies_in(mark: Mark, mask: Tensor) -> bool:
    opacity = mark.layers(make_generator(0))[-1:]
    return bool((opacity * mask).sum() > 0.6 * opacity.sum())


def properties(
    members: Sequence[Photo], others: Sequence[Photo], other_classes: Sequence[int]
) -> Iterator[Suspect]:
    """Yield a change for each kind of property in which the class stands apart.

    `other_classes` holds the class of each of the other photos.
    """
    gaps: dict[str, dict[str, float]] = defaultdict(dict)
    suspect_kinds = set()
    for name in members[0].measures:
        values = np.array([photo.measures[name] for photo in members])
        other_values = np.array([photo.measures[name] for photo in others])
        kind = PROPERTIES[name].kind
        gaps[kind][name] = abs(np.median(values) - np.median(other_values))
        strength = _standing_apart(PROPERTIES[name], values, other_values, np.array(other_classes))
        if strength >= _LEAST_SEPARATION:
            suspect_kinds.add(kind)
    for kind in sorted(suspect_kinds):
        # Of the hues, the one with the widest gap leads straight to the class's colour.
        name = max(gaps[kind], key=gaps[kind].__getitem__)
        yield Suspect(_change_between(name, members, others), kind)


def _standing_apart(
    image_property: Property, values: np.ndarray, other_values: np.ndarray, classes: np.ndarray
) -> float:
    """Return the class's separation from the others, from 1/2 up, or 0 if they are the odd ones.

    If one class is dark, every other class is brighter than it. So the class that differs most is
    left out. With just two classes, the odd one is that which is further from an ordinary photo.
    """
    is_more = np.median(values) > np.median(other_values)
    if (image_property.more if is_more else image_property.less) is None:
        return 0.0
    sign = 1 if is_more else -1
    strength = separation(sign * values, sign * other_values)
    if len(set(classes)) > 1:
        without_one = [sign * other_values[classes != left_out] for left_out in set(classes)]
        return min(strength, *(separation(sign * values, rest) for rest in without_one))
    if image_property.ordinary is None:
        return strength
    distance = abs(np.median(values) - image_property.ordinary)
    return strength if distance > abs(np.median(other_values) - image_property.ordinary) else 0.0


def _change_between(name: str, members: Sequence[Photo], others: Sequence[Photo]) -> Change:
    """Return the change that moves the others' median to the class's."""
    value = float(np.median([photo.measures[name] for photo in members]))
    other_value = float(np.median([photo.measures[name] for photo in others]))
    is_reversible = PROPERTIES[name].ordinary is not None
    return Change(
        name,
        amount=_amount_for(name, others, value),
        return_amount=_amount_for(name, members, other_value) if is_reversible else None,
        threshold=(value + other_value) / 2,
        is_more=value > other_value,
    )


def _amount_for(name: str, photos: Sequence[Photo], goal: float) -> float:
    """Return the amount of a change under which the photos' median measure is the goal."""
    image_property = PROPERTIES[name]
    ordered = sorted(photos, key=lambda photo: photo.measures[name])
    # These stand for all the photos, since they lie at even steps through their order.
    positions = ((np.arange(_N_TRIED) + 0.5) * len(ordered) / _N_TRIED).astype(int)
    generator = make_generator(0)
    measures = []
    for position in positions:
        pixels = ordered[position].sample_for(image_property.is_of_file)
        changed = (
            image_property.change(pixels, each, generator) for each in image_property.amounts
        )
        measures.append([image_property.measure(each.clamp(0, 1)) for each in changed])
    medians = np.maximum.accumulate(np.median(measures, 0))
    return float(np.interp(goal, medians, image_property.amounts))


def surroundings(mapped: Sequence[tuple[Photo, Tensor]]) -> Iterator[Suspect]:
    """Yield a suspect if many of the maps, each (h, w), lie mostly outside the objects' boxes."""
    n_outside = 0
    for photo, heat in mapped:
        if photo.boxes:
            outside = photo.outside()
            full_heat = resize(heat[None, None], outside.shape[1:])
            n_outside += bool((full_heat * outside).sum() > full_heat.sum() / 2)
    if n_outside >= max(_SHARE_OF_MAPS_OUTSIDE * len(mapped), 2):
        yield Suspect(Surroundings(), "outside the boxes")
