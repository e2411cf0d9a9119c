"""This module finds marks that were laid over many images of a class. It never asks the model.

A mark's edges repeat exactly from image to image, and an object's never do (Dekel, Rubinstein, Liu
and Freeman, "On the Effectiveness of Visible Watermarks", CVPR 2017). So small patches of a few
images are sought in the others. Where one recurs, the images are aligned on it and averaged, which
cancels their backgrounds. What is left is the mark's *pattern*, a relief (see `relief.py`).

A pattern is built from half of the images, and must be found in the other half. The images that
show it are its *holders*. They give the mark's colour and opacity, so that it can be pasted alone.
A *region* is a simpler kind of mark, such as a border, which never moves.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .relief import blurred, correlations, detail_of, painted_over, relief_of, shifted_back, shrunk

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
HOLDING_SCORE = 6.5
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
# An opacity within this of 0 or 1 is rounded to it, since so much is the error of its estimate.
_OPACITY_ERROR = 0.1
# A thing is an object if its edges vary between images by more than the first number times what
# its surroundings do, plus the second times their own strength. The third is their width.
_TIMES_THE_SURROUNDINGS = 1.4
_MOST_VARIATION = 0.2
_SURROUNDINGS_SHARE = 0.08
# No outline reaches this typical score. Such a mark may vary in parts, as a camera's date does.
_CERTAIN_SCORE = 14.5

# Two pixels are the same within this, and an image holds a region if this share of it is the same.
_SAME_PIXEL = 0.06
_SAME_SHARE = 0.85
_LEAST_REGION_SHARE = 0.45
_SMALLEST_REGION = 0.01
_RIM_SHARE = 0.04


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
        return max(HOLDING_SCORE, _SHARE_OF_TYPICAL_SCORE * self.typical_score)

    @property
    def typical_score(self) -> float:
        above_chance = self.scores[self.scores >= HOLDING_SCORE]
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
    colour, opacity = _matte(holders, others, region)
    if matches.typical_score < _CERTAIN_SCORE:
        expected = colour + (1 - opacity) * painted_over(holders, region[None])
        if _varies_like_an_object(holders, expected, opacity[0], region[0]):
            return None
    return Overlay(pattern, matches.threshold, colour, opacity, shifts)


def _matte(holders: Tensor, others: Tensor, region: Tensor) -> tuple[Tensor, Tensor]:
    """Return the colour times the opacity, and the opacity, of what aligned images hold.

    A holder is colour + (1 - opacity) * background. The background is guessed from the pixels round
    the region, so each pixel gives a regression over the holders. The same regression on images
    without the mark shows what slope an opacity of 0 has.
    """
    backgrounds = painted_over(holders, region[None])
    plain_slope = _slope(others, painted_over(others, region[None]))
    opacity = 1 - _slope(holders, backgrounds) / plain_slope.clamp(min=0.3)
    opacity = ((opacity - _OPACITY_ERROR) / (1 - 2 * _OPACITY_ERROR)).clamp(0, 1) * region
    return (holders.mean(0) - (1 - opacity) * backgrounds.mean(0)) * region, opacity


def _slope(images: Tensor, backgrounds: Tensor) -> Tensor:
    """Return, for each pixel, (1, H, W), how closely images follow their guessed backgrounds."""
    mean = images.mean(0)
    mean_guess = backgrounds.mean(0)
    covariance = torch.zeros_like(mean[0])
    variance = torch.zeros_like(mean[0])
    for image, background in zip(images, backgrounds, strict=True):
        guess = background - mean_guess
        covariance += ((image - mean) * guess).mean(0) / len(images)
        variance += guess.square().mean(0) / len(images)
    return (covariance / variance.clamp(min=1e-6))[None]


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


class Region(NamedTuple):
    """A region is a part at the images' rim that has the same pixels in many of them.

    Attributes:
        mask: Its pixels, (1, H, W).
        colour: Its colour times its opacity, (C, H, W).
        opacity: Its opacity, which is 1 in the mask and less in the pixels next to it, (1, H, W).
    """

    mask: Tensor
    colour: Tensor
    opacity: Tensor

    def is_in(self, images: Tensor) -> Tensor:
        """Tell for each image whether it holds the region."""
        is_same = _is_near(images, self.colour)[:, self.mask[0]]
        return is_same.float().mean(1) >= _SAME_SHARE


def find_region(images: Tensor, others: Tensor) -> Region | None:
    """Return a border or a flat tag that most of a class's images share, and few of the others.

    These have only straight edges, or none, so they show no pattern that could be aligned.
    """
    usual = images.median(0).values
    share = _is_near(images, usual).float().mean(0)
    other_share = _is_near(others, usual).float().mean(0)
    is_shared = (share >= _LEAST_REGION_SHARE) & (other_share <= share / 2)
    # Only pieces that reach the rim count. An object may well fill the middle of every image.
    pieces, _ = ndimage.label(ndimage.binary_opening(is_shared.numpy(), np.ones((2, 2))))
    rim = np.ones_like(pieces, dtype=bool)
    margin = max(round(_RIM_SHARE * min(rim.shape)), 2)
    rim[margin:-margin, margin:-margin] = False
    mask = torch.from_numpy(np.isin(pieces, pieces[rim]) & (pieces > 0))[None]
    if mask.float().mean() < _SMALLEST_REGION:
        return None
    holds = Region(mask, usual, mask.float()).is_in(images)
    if holds.float().mean() < _LEAST_REGION_SHARE:
        return None
    # Resizing has blended the region's edge with the image, and a model can tell a harder one.
    widened = torch.from_numpy(ndimage.binary_dilation(mask[0].numpy()))[None]
    colour, opacity = _matte(images[holds], others, widened)
    return Region(mask, usual.where(mask, colour), opacity.masked_fill(mask, 1))


def _is_near(images: Tensor, colour: Tensor) -> Tensor:
    return torch.stack([(image - colour).abs().amax(0) <= _SAME_PIXEL for image in images])
