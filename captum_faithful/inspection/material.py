"""Reading the few dozen images that one class's examination needs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice

import torch
from torch import Tensor

from captum_common.forward import Forward

from ..datasets.boxes import boxes_as_seen
from ..evaluation.results import Results
from ..evaluation.worker import Setup
from ..models.preprocessing import window
from ..reporting.gallery import heat_of
from .findings import FEWEST, Finding, Images, Material, examine
from .selection import MOST_IN_A_HALF, Seen, halves

FEWEST_OF_A_CLASS = 4 * FEWEST


class Examiner:
    def __init__(
        self, setup: Setup, results: Results, seen: Sequence[Seen], method: str, mapped: set[int]
    ) -> None:
        self._setup, self._results, self._seen = setup, results, seen
        self._method, self._mapped = method, mapped
        self._positions = {image.place: position for position, image in enumerate(seen)}
        # The other classes' images are nearly the same for every class.
        self._read = lru_cache(5 * MOST_IN_A_HALF)(self._read_anew)

    def __call__(self, index: int) -> tuple[list[Finding], int] | None:
        """None if there are too few images. A mistake in favour of the class counts as its own."""
        own = [image for image in self._seen if index in (image.label, image.predicted)]
        rest = (image for image in self._seen if index not in (image.label, image.predicted))
        others = [*islice(rest, 2 * MOST_IN_A_HALF)]
        raising, testing = halves(own, self._mapped)
        mapped = [i for i in raising if i.place in self._mapped and i.predicted == index]
        if min(len(own), len(others)) < FEWEST_OF_A_CLASS or not (mapped and testing):
            return None
        raising = [*mapped, *(image for image in raising if image not in mapped)]
        maps = [heat_of(self._results, self._method, image.item.name) for image in mapped]
        material = Material(
            self._setup.model.class_names[index],
            partial(self._ask, index),
            torch.stack([*map(torch.from_numpy, maps)])[:, None],
            *map(self._images, (raising, testing, others[::2], others[1::2])),
        )
        found, n_tested = examine(material, self._setup.seed)
        return [self._in_the_file(finding, testing[0]) for finding in found], n_tested

    def _ask(self, index: int, pixels: Tensor) -> tuple[Tensor, Tensor]:
        model = self._setup.model
        x = model._preprocessing.from_pixels(pixels.to(model.device))
        forward = Forward(model.module, x, output=model._score, dtype=model.dtype)
        with self._setup.masking(), forward:
            log_odds = forward.read_every_class().log_odds
        return log_odds[:, index], log_odds.argmax(1) == index

    def _images(self, images: Sequence[Seen]) -> Images:
        read = (self._read(self._positions[image.place]) for image in images)
        return Images(*map(torch.stack, zip(*read, strict=True)))

    def _read_anew(self, position: int) -> tuple[Tensor, Tensor]:
        sample, own = self._seen[position].item.sample, self._setup.model._preprocessing
        x, photo = self._setup.decoder.input_of(sample)
        boxes = []
        with suppress(ValueError):  # boxes that cannot be placed count as none
            boxes = boxes_as_seen(sample.annotation(), photo.size, own) if photo else []
        outside = torch.full((1, *own.size), bool(boxes))
        for x0, y0, x1, y1 in boxes:
            outside[:, int(y0) : round(y1), int(x0) : round(x1)] = False
        return own.to_unclamped_pixels(x), outside

    def _in_the_file(self, finding: Finding, example: Seen) -> Finding:
        """Its box, from the model's crop back to a typical image of the class."""
        if finding.box is None or not self._setup.model._preprocessing.is_linear:
            return finding
        if (photo := self._setup.decoder.input_of(example.item.sample)[1]) is None:
            return finding
        seen = torch.tensor(window(self._setup.model._preprocessing, *photo.size)).view(2, 2)
        corners = torch.lerp(seen[:1], seen[1:], torch.tensor(finding.box).view(2, 2))
        x0, y0, x1, y1 = (
            round(v, 3) for v in (corners / torch.tensor(photo.size)).clamp(0, 1).flatten().tolist()
        )
        return replace(finding, box=(x0, y0, x1, y1))
