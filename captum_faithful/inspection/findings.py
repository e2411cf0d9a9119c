"""This module raises one class's suspects on half of its images, and tests them on the rest.

A suspect is a region that may be a shortcut. It is removed from the images that hold it, and pasted
into other classes' images. If both change the model's output more than a control does, and the
region is not the class's object, it becomes a finding.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from captum_common.seeding import make_generator

from .looks import (
    MOST_OF_A_CLASS,
    box_of,
    extent_of,
    is_at_rim,
    masks_of,
    shrunk,
    suspect_looks,
    widened,
)

# Such a function returns, for each image, the class's log-odds and whether it is predicted.
Ask = Callable[[Tensor], tuple[Tensor, Tensor]]
_SHIFTS = 16
_MOST_OVERLAP = 0.25
_MOST_MOVED = 0.2  # of the image: anything larger would cover the object wherever it went
_STANDARD_ERRORS = 2.0
_LEAST_TURNED = 0.1


class Effect(NamedTuple):
    """An effect is an intervention's mean result over some images, minus that of its control."""

    mean: float
    error: float
    raw: float  # without the control

    @property
    def is_clear(self) -> bool:
        return self.mean > _STANDARD_ERRORS * self.error


def is_confirmed(removal: Effect, pasting: Effect) -> bool:
    return removal.is_clear and pasting.is_clear and pasting.mean >= _LEAST_TURNED


def remove(ask: Ask, holders: Tensor, masks: Tensor, neutral: Tensor, seed: int) -> Effect:
    """Return how far the class's log-odds fall when the masked region is removed.

    The control removes the same shape elsewhere in the image. Where there is no room for that, it
    exchanges the region for that of another image which holds the suspect.
    """
    generator = make_generator(seed)
    controls = []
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
    """Return the share of other classes' images that the pasted region turns into the class.

    The control pastes the same region, cut from another of those images.
    """
    pasted, control = (x.where(masks, recipients) for x in (donors, recipients.roll(1, 0)))
    return _effect(ask(pasted)[1].double(), ask(control)[1].double())


def _effect(own: Tensor, control: Tensor) -> Effect:
    error = (own - control).std() / len(own) ** 0.5
    return Effect(float((own - control).mean()), float(error), float(own.mean()))


FEWEST = 4  # images that hold a suspect, for a test
_MARGIN = 0.05  # of the image's side, so that nothing of a thing is left at its edge
_AS_WELL = 0.3  # the accuracy that removing something other than the object may cost
_MOSTLY = 0.5
_SHOWN = 4
_NAMES = {"fixed place": "this region", "recurring pattern": "this pattern"}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A finding is a suspect that removing and pasting have confirmed. `str()` describes it.

    Attributes:
        class_name: The class that it speaks for.
        kind: "fixed place", "recurring pattern", "background" or "outside the boxes".
        box: x0, y0, x1, y1 in shares of the image; None if it has no fixed place.
        images_affected: How many of the class's images hold it, among those checked.
        images_checked: The class's images that it was sought in.
        removal: How far the class's log-odds fall without it, beyond the control's fall.
        removal_error: The standard error of that.
        pasting: The share of other classes' images that it turns, beyond the control's.
        pasting_error: The standard error of that.
        not_the_object: What sets it apart from the class's object.
    """

    class_name: str
    kind: str
    box: tuple[float, float, float, float] | None
    images_affected: int
    images_checked: int
    removal: float
    removal_error: float
    pasting: float
    pasting_error: float
    not_the_object: str
    _turned: float = field(repr=False)
    _examples: Tensor = field(repr=False, compare=False)  # pixels, with the mask as a last channel

    def __str__(self) -> str:
        return (
            f"Pasting {_NAMES.get(self.kind, 'this background')} turns {self._turned:.0%} of the "
            f"other images into '{self.class_name}', and a control "
            f"{self._turned - self.pasting:.0%}. {self.not_the_object}"
        )


class Images(NamedTuple):
    """This record holds some images, with the pixels that lie outside their boxes."""

    pixels: Tensor  # (n, C, H, W), in [0, 1]
    outside: Tensor  # (n, 1, H, W): what is in no box; nothing, for an image without boxes


class Material(NamedTuple):
    """The material is all that the examination of one class needs.

    The `raising` images raise suspects, and the `testing` images test them. The `maps` belong to
    the first of the raising images. The `other_` images are of other classes.
    """

    name: str
    ask: Ask
    maps: Tensor
    raising: Images
    testing: Images
    other_raising: Images
    other_testing: Images


class Suspect(NamedTuple):
    """A suspect is a region that may be a shortcut, and has yet to be tested."""

    kind: str
    holds: Tensor  # for each of the testing images
    masks: Tensor  # of those that do
    n_raising: int  # that hold it
    at_rim: bool


def examine(material: Material, seed: int) -> tuple[list[Finding], int]:
    """Return one class's findings, and the number of suspects that were tested."""
    suspects = [*_by_look(material, seed), *_outside_the_boxes(material)]
    found = [_tested(material, suspect, seed) for suspect in suspects]
    return [finding for finding in found if finding], len(suspects)


def _by_look(material: Material, seed: int) -> Iterator[Suspect]:
    """Yield the suspects that look alike in many of the class's images."""
    sets = material.raising, material.testing, material.other_raising
    own, testing, others = (shrunk(images.pixels) for images in sets)
    for look in suspect_looks(own, shrunk(material.maps), others, seed):
        if (holds := look.find(testing)[0]).sum() >= FEWEST:
            extent = extent_of(look, own, others)
            masks = masks_of(look, extent, testing[holds])
            kind = "fixed place" if box_of(masks) else "recurring pattern"
            centre = torch.tensor(look.place) + look.patch.shape[-1] / 2
            yield Suspect(
                "background" if extent is None else kind,
                holds,
                interpolate(masks.float(), material.maps.shape[2:], mode="nearest-exact").bool(),
                int(look.find(own)[0].sum()),
                look.fixed and bool(is_at_rim(centre, own.shape[2:])),
            )


def _outside_the_boxes(material: Material) -> Iterator[Suspect]:
    """Yield a suspect if many of the maps lie mostly outside the object's boxes."""
    maps = material.maps
    outside = material.raising.outside[: len(material.maps)]
    shares = (maps * outside).sum((1, 2, 3)) / maps.sum((1, 2, 3))
    holds = material.testing.outside.flatten(1).any(1)
    n_raising = int((shares > _MOSTLY).sum())
    if n_raising >= max(len(maps) / 3, 2) and holds.sum() >= FEWEST:
        yield Suspect("outside the boxes", holds, material.testing.outside[holds], n_raising, False)


def _tested(material: Material, suspect: Suspect, seed: int) -> Finding | None:
    """Return a finding if the suspect is not the object, and both tests confirm it."""
    holders = material.testing.pixels[suspect.holds]
    masks = suspect.masks
    others = material.other_testing
    neutral = material.other_raising.pixels.median(0).values
    if not (reason := _not_the_object(material, suspect, neutral)):
        return None
    donors = torch.arange(len(others.pixels)) % len(holders)
    pasted = masks[donors]
    if suspect.kind == "outside the boxes":  # the recipient keeps its own object
        pasted = pasted & others.outside
    removal = remove(material.ask, holders, masks, neutral, seed)
    pasting = paste(material.ask, holders[donors], pasted, others.pixels)
    if not is_confirmed(removal, pasting):
        return None
    return Finding(
        class_name=material.name,
        kind=suspect.kind,
        box=box_of(masks) if suspect.kind == "fixed place" else None,
        images_affected=suspect.n_raising + len(holders),
        images_checked=len(material.raising.pixels) + len(suspect.holds),
        removal=removal.mean,
        removal_error=removal.error,
        pasting=pasting.mean,
        pasting_error=pasting.error,
        not_the_object=reason,
        _turned=pasting.raw,
        _examples=torch.cat([holders, masks], 1)[:_SHOWN].clone(),
    )


def _not_the_object(material: Material, suspect: Suspect, neutral: Tensor) -> str | None:
    """Return a reason why the suspect is not the class's object, or None if there is none.

    The object passes both tests too, so a finding needs such a reason.
    """
    pixels, outside = material.testing
    holds = suspect.holds
    masks = suspect.masks
    if (masks & outside[holds]).sum() > MOST_OF_A_CLASS * masks.sum():
        return "It lies outside the object's boxes."
    if holds.float().mean() > MOST_OF_A_CLASS:
        return "It is the same in nearly every image, and at the rim." if suspect.at_rim else None
    removed = masks if suspect.kind == "background" else widened(masks, _MARGIN)
    lacking = pixels[~holds]
    same_places = removed[torch.arange(len(lacking)) % len(removed)]
    (fall, after), (other_fall, never) = (
        _without(material.ask, *pair, neutral)
        for pair in ((pixels[holds], removed), (lacking, same_places))
    )
    # An object of another colour is missing from some images too. But without it nothing is left
    # to recognise, or else the other images need that very place.
    if not suspect.at_rim and (after < never - _AS_WELL or other_fall > _MOSTLY * fall):
        return None
    in_all = (suspect.n_raising + int(holds.sum())) / (len(material.raising.pixels) + len(holds))
    where = ", always at the rim" * suspect.at_rim
    return (
        f"Unlike the object, it is in only {in_all:.0%} of the class's images{where}. With it "
        f"removed, {after:.0%} of them are recognised."
    )


def _without(ask: Ask, images: Tensor, masks: Tensor, neutral: Tensor) -> tuple[float, float]:
    """Return how far the log-odds fall without the regions, and the share still recognised."""
    log_odds, recognised = ask(neutral.where(masks, images))
    return float((ask(images)[0] - log_odds).mean()), float(recognised.double().mean())


def strongest_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda f: -f.pasting * f.images_affected / f.images_checked)
