"""A trial puts a cue into the images of other classes, and measures how far it sways the model.

Covering a part of an image hides some of its own class, which alone helps every other class a
little. So a cue that covers something is compared with a *control*: the same shape, cut from an
unrelated image. A trial is judged by the shift in the class's log-odds, since a real shortcut may
move every image and yet turn few of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.seeding import make_generator, seeded_globally

from .cues import Alteration, Cue, Draw
from .studio import Photo, Studio

# A cue is confirmed if it shifts the log-odds by this much, and by so many standard errors.
LEAST_SHIFT = 1.0
_STANDARD_ERRORS = 3.0
# A model that is sure of everything has log-odds on a larger scale. So the shift must also be this
# share of the way that the images have to go, unless it reaches the second number, or turns the
# third share of them. Among a thousand classes, the way is long for any cue.
_LEAST_SHARE_OF_THE_WAY = 0.25
_SUFFICIENT_SHIFT = 2.0
_LEAST_TURNED = 0.1
# A first look at so many images ends the trial of a cue that does nothing.
_N_FIRST = 24
_N_REMOVALS = 16


class Effect(NamedTuple):
    """An effect is what a cue did to the images of other classes.

    Attributes:
        shift: The mean rise of the class's log-odds, beyond the control's.
        shift_error: Its standard error.
        distance: How far the log-odds were below 0 without the cue, on average.
        without: The share of the images that were called the class without the cue.
        with_cue: The same share with the cue.
        with_control: The same share with the control.
        turned_error: The standard error of the difference between those two.
        n_images: The number of images.
        has_control: Whether there was a control. A change to the whole image has none.
    """

    shift: float
    shift_error: float
    distance: float
    without: float
    with_cue: float
    with_control: float
    turned_error: float
    n_images: int
    has_control: bool

    @property
    def turned(self) -> float:
        """Return how much larger the share that is called the class is with the cue."""
        return max(self.with_cue - self.without, 0.0)

    @property
    def is_confirmed(self) -> bool:
        return self.why_not_confirmed is None

    @property
    def why_not_confirmed(self) -> str | None:
        """Return the reason as a sentence, or None if the cue is confirmed."""
        if not self.shift > _STANDARD_ERRORS * self.shift_error:
            return "It does not clearly move the model towards the class."
        # A change that merely wipes out an image's own evidence lifts every other class too.
        if not self.has_control and self.turned <= 2 * self.turned_error:
            return "It moves the model towards the class, but turns hardly any image."
        needed = min(_LEAST_SHARE_OF_THE_WAY * self.distance, _SUFFICIENT_SHIFT)
        is_far = self.shift >= max(needed, LEAST_SHIFT)
        if is_far or self.with_cue - max(self.with_control, self.without) >= _LEAST_TURNED:
            return None
        return "It moves the model towards the class, but only a little."


class Answers(NamedTuple):
    """These are some images' log-odds, (n, classes): clean, with a cue and with its control."""

    clean: Tensor
    with_cue: Tensor
    with_control: Tensor

    def effect_on(self, class_index: int, rows: Tensor | slice = slice(None)) -> Effect:
        clean, with_cue, with_control = (log_odds[rows] for log_odds in self)
        shifts = (with_cue - with_control)[:, class_index]

        def is_called(log_odds: Tensor) -> Tensor:
            return (log_odds.argmax(1) == class_index).double()

        return Effect(
            shift=float(shifts.mean()),
            shift_error=standard_error(shifts),
            distance=float(-clean[:, class_index].mean()),
            without=float(is_called(clean).mean()),
            with_cue=float(is_called(with_cue).mean()),
            with_control=float(is_called(with_control).mean()),
            turned_error=standard_error(is_called(with_cue) - is_called(with_control)),
            n_images=len(shifts),
            has_control=not torch.equal(with_control, clean),
        )

    def most_favoured_class(self) -> int:
        """Return the class that the cue turns most images into. Its shift decides a near tie."""
        n_classes = self.clean.shape[1]
        n_with = self.with_cue.argmax(1).bincount(minlength=n_classes)
        n_without = self.clean.argmax(1).bincount(minlength=n_classes)
        return int((n_with - n_without + (self.with_cue - self.clean).mean(0)).argmax())


class Trial:
    """A trial has the images that receive a cue, and those of the class that it may speak for.

    Attributes:
        recipients: The images that receive a cue.
        numbers: The numbers of the recipients, from 0.
    """

    def __init__(
        self, studio: Studio, recipients: Sequence[Photo], members: Sequence[Photo]
    ) -> None:
        self._studio = studio
        self.recipients = recipients
        self._members = members or recipients
        self.numbers = range(len(recipients))

    def answers_for(self, cue: Cue, class_index: int) -> Answers:
        """Ask about every recipient, or only the first few if the cue plainly does nothing."""
        first = self.answers(cue, self.numbers[:_N_FIRST])
        effect = first.effect_on(class_index)
        might_count = effect.shift + 2 * effect.shift_error > LEAST_SHIFT / 2
        if len(self.recipients) <= _N_FIRST or not (might_count or effect.turned > 0):
            return first
        rest = self.answers(cue, self.numbers[_N_FIRST:])
        return Answers(*map(torch.cat, zip(first, rest, strict=True)))

    def answers(self, cue: Alteration, numbers: Sequence[int]) -> Answers:
        """Ask the model about the recipients with these numbers."""
        studio = self._studio
        photos = [self.recipients[number] for number in numbers]
        clean = studio.clean_log_odds(photos)
        with_cue = studio.log_odds(self.applied(cue, number) for number in numbers)
        if cue.control(photos[0], self.draw(0)) is None:
            return Answers(clean, with_cue, clean)
        controls = map(cue.control, photos, map(self.draw, numbers))
        return Answers(clean, with_cue, studio.log_odds(x for x in controls if x is not None))

    def applied(self, cue: Alteration, number: int) -> Tensor:
        """Return one recipient's pixels with the cue."""
        # A user's function may draw from the global generators.
        with seeded_globally(self._studio.setup.seed, stream=number):
            return cue.applied(self.recipients[number], self.draw(number))

    def removal(
        self, cue: Cue, holders: Sequence[Photo], class_index: int
    ) -> tuple[float, float] | None:
        """Return how far the log-odds fall without a cue, beyond the control's, and the error."""
        falls = []
        for number, holder in enumerate(holders[:_N_REMOVALS]):
            pair = cue.removed(holder, self.draw(number + 1))
            if pair is None:
                return None
            without, with_control = self._studio.log_odds(pair)[:, class_index]
            falls.append(with_control - without)
        if not falls:
            return None
        return float(torch.stack(falls).mean()), standard_error(torch.stack(falls))

    def draw(self, number: int) -> Draw:
        return Draw(
            make_generator(self._studio.setup.seed, stream=number),
            member=self._members[number % len(self._members)],
            stranger=self.recipients[(number + 1) % len(self.recipients)],
        )


def standard_error(values: Tensor) -> float:
    """Return the standard error of the values' mean. That of a single value is its own size."""
    if len(values) < 2:
        return float(values.abs().sum())
    return float(values.std()) / math.sqrt(len(values))
