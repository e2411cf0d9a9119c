"""Which of the images in a results file are no longer what was evaluated."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from captum_common.warnings import RunWarning, warn

from ..datasets.boxes import boxes_as_seen
from ..images import stored_size
from .messages import ImageInfo, Item
from .store import Store
from .worker import Setup

_NAMED = 5
_SLACK = 1.0  # pixels


def changed_images(store: Store, setup: Setup, items: Sequence[Item]) -> dict[str, str]:
    """What has changed, by the image's name."""
    changed = {}
    for item in items:
        with suppress(OSError, ValueError):  # what cannot be read now keeps its results
            if (known := store.facts(item.name)) and (what := _change(known, item, setup)):
                changed[item.name] = what
    return changed


def forget(store: Store, changed: dict[str, str]) -> None:
    if changed:
        store.forget(changed)
        named = ", ".join(f"{name} (its {what})" for name, what in [*changed.items()][:_NAMED])
        images = f"{len(changed)} images, {named}"
        warn(RunWarning(f"Changed since they were evaluated, and done again: {images}."))


def _change(known: ImageInfo, item: Item, setup: Setup) -> str | None:
    """Labels and boxes that were added later change no result that there is."""
    if known.checksum != item.sample._checksum():
        return "file"
    annotation = item.sample.annotation()
    if known.label not in (None, *setup.classes_of(item, annotation)):
        return "label"
    if not known.boxes:
        return None
    own, size = setup.boxes_for(known.target, annotation), stored_size(item.sample.path)
    boxes = boxes_as_seen(own, size, setup.model._preprocessing)
    same = len(boxes) == len(known.boxes) and np.allclose(boxes, known.boxes, 0, _SLACK)
    return None if same else "boxes"
