"""This module finds marks that were laid over many images of a class. It never asks the model.

A mark's edges repeat exactly from image to image, and an object's never do (Dekel, Rubinstein, Liu
and Freeman, "On the Effectiveness of Visible Watermarks", CVPR 2017). So small patches of a few
images are sought in the others. Where one recurs, the images are aligned on it and averaged, which
cancels their backgrounds. What is left is the mark's *pattern*, a relief (see `relief.py`).

A pattern is built from half of the images, and must be found in the other half. The images that
show it are its *holders*. They give the mark's colour and opacity, so that it can be pasted alone.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .relief import (
    blurred,
    correlations,
    detail_of,
    matte_of,
    painted_over,
    relief_of,
    shifted_back,
    shrunk,
)

# Patterns are sought at this size, in pixels of the longer side.
_SEARCH_PIXELS = 128
# Patches are cut from so many images, and sought in so many more.
_N_SOURCES = 8
_N_SEARCHED = 16
_PATCH_SHARE = 0.2
_SMALLEST_PATCH = 10
_PATCHES_AT_ONCE = 2
_N_PATCHES_GROWN = 10
_N_GROWING_ROUNDS = 4
# A match's score is its peak, in standard deviations over all shifts. Chance gives about 4.5.
_HOLDING_SCORE = 6.5
# A piece of an outline scores a little above that in many photos. A mark's typical holder must
# reach the first of these, and an image holds the mark if it reaches this share of that score.
_LEAST_TYPICAL_SCORE = 9.5
_SHARE_OF_TYPICAL_SCORE = 0.4
# A mark must be in this share of the class, in so many images of each half, and in a larger share
# of the class than of the others by the last number.
_LEAST_SHARE = 0.2
_FEWEST_HOLDERS = 3
_LEAST_EXCESS = 0.15
# A pixel is part of a pattern if, round it, the square of the aligned reliefs' mean is this many
# times what chance gives.
_SIGNIFICANCE = 3.0
_FAINTEST_SHARE = 0.12
# What repeats over more of the image than this is a scene, and not a mark on one.
_LARGEST_AREA = 0.6
_MOST_MARKS = 3
_N_COMPARISONS = 32
# A thing is an object if its edges vary between images by more than this many times what its
# surroundings do, plus the second number times the edges' own strength.
_TIMES_THE_SURROUNDINGS = 1.4
_MOST_VARIATION = 0.2
# The surroundings are a band of this share of the image's shorter side.
_SURROUNDINGS_SHARE = 0.08
# No outline reaches this typical score. Such a mark may vary in parts, as a camera's date does.
_CERTAIN_SCORE = 14.5


class Matches(NamedTuple):
    """These are the best matches of a pattern: a score, and a shift in shares, for each image."""

    scores: Tensor
    shifts: Tensor

    @property
    def holds(self) -> Tensor:
        return self.scores >= self.threshold

    @property
    def threshold(self) -> float:
        """Return the score from which one of these images holds the pattern."""
        return max(_HOLDING_SCORE, _SHARE_OF_TYPICAL_SCORE * self.typical_score)

    @property
    def typical_score(self) -> float:
        above_chance = self.scores[self.scores >= _HOLDING_SCORE]
        return float(above_chance.median()) if len(above_chance) else 0.0


class Overlay(NamedTuple):
    """An overlay is a mark, drawn in the middle of an empty image.

    Attributes:
        pattern: Its relief, at the size of the search.
        threshold: The score from which an image holds it.
        colour: Its colour times its opacity, (C, H, W).
        opacity: Its opacity, (1, H, W).
        shifts: Where the holders have it, as (rows, columns) from the middle in shares of the size.
    """

    pattern: Tensor
    threshold: float
    colour: Tensor
    opacity: Tensor
    shifts: Tensor


def find_overlays(images: Tensor, others: Tensor) -> list[Overlay]:
    """Return the marks that recur in a class's images, and less often in the other classes'."""
    reliefs = search_reliefs(images)
    other_reliefs = search_reliefs(others)
    overlays: list[Overlay] = []
    tried: list[Tensor] = []
    for patch in _recurring_patches(reliefs[::2]):
        pattern = _grown(patch, reliefs[::2])
        if pattern is None or any(_are_alike(pattern, earlier) for earlier in tried):
            continue
        if not _is_typical(pattern, reliefs[1::2], other_reliefs):
            continue
        tried.append(pattern)
        pattern = _grown(pattern, reliefs, n_rounds=2)
        if pattern is None:
            continue
        overlay = _recovered(_centred(pattern), images, reliefs, others[:_N_COMPARISONS])
        if overlay is not None:
            overlays.append(overlay)
        if len(overlays) == _MOST_MARKS:
            break
    return overlays


def search_reliefs(images: Tensor) -> Tensor:
    return torch.cat([relief_of(shrunk(image, _SEARCH_PIXELS)) for image in images.split(1)])


def matches_of(pattern: Tensor, reliefs: Tensor) -> Matches:
    """Return the best match of a pattern in each of some `search_reliefs`."""
    size = reliefs.shape[-2:]
    products = correlations(_whitened(pattern[None]), torch.fft.rfft2(reliefs), size)[0]
    scores, places = _peaks(products)
    rows, columns = torch.unravel_index(places, size)
    numbers = torch.arange(len(products))

    def offset(step_down: int, step_right: int) -> Tensor:
        """Return the peak of a parabola through the best shift and its two neighbours."""
        before, peak, after = (
            products[
                numbers, (rows + k * step_down) % size[0], (columns + k * step_right) % size[1]
            ]
            for k in (-1, 0, 1)
        )
        return (after - before) / (2 * (2 * peak - before - after)).clamp(min=1e-12)

    shifts = torch.stack([rows + offset(1, 0), columns + offset(0, 1)], 1) / torch.tensor(size)
    return Matches(scores, (shifts + 0.5) % 1 - 0.5)


def _whitened(patterns: Tensor) -> Tensor:
    """Return the patterns' spectra, evened out, or a plain straight edge would match everywhere."""
    spectra = torch.fft.rfft2(patterns)
    magnitudes = spectra.abs().square().sum(1, keepdim=True).sqrt()
    return spectra / (magnitudes + 2 * magnitudes.mean((2, 3), keepdim=True)).clamp(min=1e-12)


def _peaks(products: Tensor) -> tuple[Tensor, Tensor]:
    """Return the score of the best shift, and its flat index."""
    products = products.flatten(-2)
    peaks, places = products.max(-1)
    spread = products.norm(dim=-1) / products.shape[-1] ** 0.5
    return peaks / spread.clamp(min=1e-12), places


def _recurring_patches(reliefs: Tensor) -> list[Tensor]:
    """Return the patches that match best in other images, each in an otherwise empty relief."""
    size = reliefs.shape[-2:]
    side = max(round(_PATCH_SHARE * min(size)), _SMALLEST_PATCH)
    tops, lefts = (
        np.linspace(0, max(length - side, 0), max(round(1.5 * length / side), 1)).astype(int)
        for length in size
    )
    places = [
        (source, top, left)
        for source in range(min(_N_SOURCES, len(reliefs)))
        for top in tops
        for left in lefts
    ]

    def patch_at(place: tuple[int, int, int]) -> Tensor:
        source, top, left = place
        window = (slice(None), slice(top, top + side), slice(left, left + side))
        patch = torch.zeros_like(reliefs[0])
        patch[window] = reliefs[source][window]
        return patch

    # A flat patch cannot be a mark's, so the half with the least relief is not sought.
    places.sort(key=lambda place: float(patch_at(place).norm()), reverse=True)
    places = places[: (len(places) + 1) // 2]
    spectra = torch.fft.rfft2(reliefs[-_N_SEARCHED:])
    qualities = []
    for start in range(0, len(places), _PATCHES_AT_ONCE):
        patches = torch.stack(list(map(patch_at, places[start : start + _PATCHES_AT_ONCE])))
        scores, _ = _peaks(correlations(_whitened(patches), spectra, size))
        # The best score is left out, since it may be that of the patch's own image.
        qualities.append(scores.topk(_FEWEST_HOLDERS + 1).values[:, 1:].mean(1))
    best = torch.cat(qualities).argsort(descending=True)[:_N_PATCHES_GROWN]
    # A mark that never moves shows in the plain mean, however faint or small it is.
    return [_shared_part(reliefs), *(patch_at(places[number]) for number in best)]


def _grown(pattern: Tensor, reliefs: Tensor, n_rounds: int = _N_GROWING_ROUNDS) -> Tensor | None:
    """Grow a pattern to all that its holders have in common, or return None if it has too few."""
    size = torch.tensor(reliefs.shape[-2:])
    for round_number in range(n_rounds):
        matches = matches_of(pattern, reliefs)
        n_holders = int(matches.holds.sum())
        if round_number == 0:
            # A patch holds some of its own background, and so scores less than the mark will.
            n_holders = max(n_holders, _FEWEST_HOLDERS + 1)
        if n_holders < _FEWEST_HOLDERS or not pattern.any():
            return None
        best = matches.scores.topk(n_holders).indices
        pattern = _shared_part(shifted_back(reliefs[best], matches.shifts[best] * size))
    return pattern if pattern.any() else None


def _shared_part(aligned: Tensor) -> Tensor:
    """Return the mean of aligned reliefs where it is more than chance, and zero elsewhere."""
    mean = aligned.mean(0)
    chance = aligned.var(0).sum(0) / len(aligned)
    strength, chance = blurred(torch.stack([mean.square().sum(0), chance])[None], 1.5)[0]
    is_shared = strength > _SIGNIFICANCE * chance
    return mean * (is_shared & (strength > _FAINTEST_SHARE * strength.max()))


def _is_typical(pattern: Tensor, reliefs: Tensor, other_reliefs: Tensor) -> bool:
    """Tell whether a pattern is in enough of a class's images, and in fewer of the others."""
    matches = matches_of(pattern, reliefs)
    share = matches.holds.float().mean()
    is_common = matches.holds.sum() >= _FEWEST_HOLDERS and share >= _LEAST_SHARE
    if not is_common or matches.typical_score < _LEAST_TYPICAL_SCORE:
        return False
    other_share = (matches_of(pattern, other_reliefs).scores >= matches.threshold).float().mean()
    return bool(share >= other_share + _LEAST_EXCESS)


def _are_alike(pattern: Tensor, other: Tensor) -> bool:
    """Tell whether one pattern is for the most part contained in the other."""
    spectra = torch.fft.rfft2(torch.stack([pattern, other]))
    overlap = correlations(spectra[:1], spectra[1:], pattern.shape[-2:]).max()
    return bool(overlap > 0.4 * min(pattern.square().sum(), other.square().sum()))


def _centred(pattern: Tensor) -> Tensor:
    """Move a pattern to the middle, by putting the widest empty band of each axis at the edges."""
    for axis, other_axis in ((1, 2), (2, 1)):
        used = pattern.abs().sum((0, other_axis)).nonzero().flatten()
        length = pattern.shape[axis]
        gaps = (used.roll(-1) - used - 1) % length
        widest = gaps.argmax()
        pattern = pattern.roll(-int(used[widest] + 1 + gaps[widest] // 2), axis)
    return pattern


def _recovered(pattern: Tensor, images: Tensor, reliefs: Tensor, others: Tensor) -> Overlay | None:
    """Return the mark behind a pattern, or None if its holders do not look like a mark's."""
    matches = matches_of(pattern, reliefs)
    size = images.shape[-2:]
    region = _region_of(pattern, size)
    if matches.holds.sum() < 2 * _FEWEST_HOLDERS or region.float().mean() > _LARGEST_AREA:
        return None
    shifts = matches.shifts[matches.holds]
    holders = shifted_back(images[matches.holds], shifts * torch.tensor(size))
    colour, opacity = matte_of(holders, others, region)
    if matches.typical_score < _CERTAIN_SCORE:
        expected = colour + (1 - opacity) * painted_over(holders, region[None])
        if _varies_like_an_object(holders, expected, opacity[0], region[0]):
            return None
    return Overlay(pattern, matches.threshold, colour, opacity, shifts)


def _varies_like_an_object(
    holders: Tensor, expected: Tensor, opacity: Tensor, region: Tensor
) -> bool:
    """Tell whether the holders have edges in the region, (H, W), that one mark cannot explain.

    A red ball recurs in every image of its class, but its outline is never quite the same.
    """
    width = max(round(_SURROUNDINGS_SHARE * min(region.shape)), 2)
    widened = torch.from_numpy(ndimage.binary_dilation(region.numpy(), iterations=width))
    details = detail_of(holders)
    strength = details[..., region].mean(0).square().mean()

    def typical_power(values: Tensor) -> Tensor:
        return values.square().mean((1, 2)).median()

    unexplained = typical_power((details - detail_of(expected))[..., region])
    # A mark lets only a part of its background's own detail through.
    usual = typical_power(details[..., widened & ~region]) * (1 - opacity[region]).square().mean()
    return bool(unexplained > _TIMES_THE_SURROUNDINGS * usual + _MOST_VARIATION * strength)


def _region_of(pattern: Tensor, size: torch.Size) -> Tensor:
    """Return the pixels that a pattern covers or encloses, (1, H, W), in an image of this size."""
    covered = ndimage.binary_dilation(pattern.any(0).numpy(), iterations=2)
    enclosed = ndimage.binary_erosion(ndimage.binary_fill_holes(covered), border_value=1)
    region = torch.from_numpy(enclosed).float()[None, None]
    return torch.nn.functional.interpolate(region, size, mode="nearest-exact")[0].bool()
