"""The two interventions that test a suspect, each against a control."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.seeding import make_generator

# For some images: the class's log-odds, and whether it is predicted.
Ask = Callable[[Tensor], tuple[Tensor, Tensor]]
_SHIFTS, _MOST_OVERLAP = 16, 0.25
_MOST_MOVED = 0.2  # of the image: anything larger would cover the object wherever it went
_STANDARD_ERRORS, _LEAST_TURNED = 2.0, 0.1


class Effect(NamedTuple):
    """A mean over images, less its control's."""

    mean: float
    error: float
    raw: float  # without the control

    @property
    def is_clear(self) -> bool:
        return self.mean > _STANDARD_ERRORS * self.error


def is_confirmed(removal: Effect, pasting: Effect) -> bool:
    return removal.is_clear and pasting.is_clear and pasting.mean >= _LEAST_TURNED


def remove(ask: Ask, holders: Tensor, masks: Tensor, neutral: Tensor, seed: int) -> Effect:
    """The fall of the log-odds. The control is the same shape, moved elsewhere in the image. Where
    it has no room for that, the region is exchanged for that of another image which holds it."""
    generator, controls = make_generator(seed), []
    for image, mask, other in zip(holders, masks, holders.roll(1, 0), strict=True):
        shifts = (torch.rand(_SHIFTS, 2, generator=generator) * torch.tensor(mask.shape[1:])).long()
        moved = (mask.roll(shift, (1, 2)) for shift in shifts.tolist())
        free = next((m for m in moved if (m & mask).sum() <= _MOST_OVERLAP * mask.sum()), None)
        free = free if mask.float().mean() < _MOST_MOVED else None
        controls.append(
            other.where(mask, image) if free is None else neutral.where(free & ~mask, image)
        )
    whole, without, control = (
        ask(x)[0] for x in (holders, neutral.where(masks, holders), torch.stack(controls))
    )
    return _effect(whole - without, whole - control)


def paste(ask: Ask, donors: Tensor, masks: Tensor, recipients: Tensor) -> Effect:
    """The share of other classes' images that turn into the class. The control is the same region,
    cut from another of those images."""
    pasted, control = (x.where(masks, recipients) for x in (donors, recipients.roll(1, 0)))
    return _effect(ask(pasted)[1].double(), ask(control)[1].double())


def _effect(own: Tensor, control: Tensor) -> Effect:
    error = (own - control).std() / len(own) ** 0.5
    return Effect(float((own - control).mean()), float(error), float(own.mean()))
