"""This module finds evidence that recurs in a class's images, and works out its outline.

A look is a small patch from where a map is bright, which is then sought in other images. It is
suspect if some of a class's images hold it far more exactly than other classes' do, and the rest
not at all. A class's object, in contrast, is in all of its images, more or less. A suspect look is
then grown into a mask of the whole thing that it is a part of.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d, normalize, pad, unfold

from captum_common.seeding import make_generator

_SIDE = 64
_PATCHES_ACROSS = 11
_N_PATCHES = 384
_CLOSE = 0.1  # the quantile of other classes' distances that chance still reaches
_HOLDS = 0.5  # of that distance
_FLAT = 1e-4  # squared, on a scale of 0 to 1: differences that mean nothing
_FEWEST_HOLDERS = 4
_LEAST_SCORE = 0.2
MOST_OF_A_CLASS = 0.85
_MOST_LOOKS = 3
_SAME = 0.7
_RIM = 0.2  # of the image's side


class Look(NamedTuple):
    """A look is a small patch, with the rule that decides whether an image holds it."""

    patch: Tensor  # (C, side, side)
    place: tuple[int, int]  # of its corner, in the image that it came from
    fixed: bool  # it is sought there only
    pattern: bool  # its colours may differ, as those of a translucent mark do
    threshold: float

    def distances(self, images: Tensor) -> Tensor:
        """Return the patch's distance from each place in each of the images, (n, h, w)."""
        return torch.cat([_distances(x, self.patch[None], self.pattern) for x in images])

    def find(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return which of the images hold the look, (n,), and where it fits best, (n, 2)."""
        found = self.distances(images)
        best = torch.stack(torch.unravel_index(found.flatten(1).argmin(1), found.shape[1:]), 1)
        places = torch.tensor(self.place).expand_as(best) if self.fixed else best
        return found[(torch.arange(len(found)), *places.T)] < self.threshold, places


def shrunk(pixels: Tensor) -> Tensor:
    """Return the images at the small size at which looks are sought."""
    scale = min(_SIDE / max(pixels.shape[2:]), 1)
    size = [max(round(n * scale), 3) for n in pixels.shape[2:]]
    return interpolate(pixels, size, mode="bilinear", antialias=True)


def suspect_looks(own: Tensor, maps: Tensor, others: Tensor, seed: int) -> list[Look]:
    """Return the looks that set some of a class's images, `own`, apart from other classes'.

    The `maps`, (n, 1, h, w), belong to the first n of `own`. All three tensors have been shrunk.
    """
    side = max(min(own.shape[2:]) // _PATCHES_ACROSS + 1, 3)
    weights = avg_pool2d(maps, side, stride=1)[:, 0].square()
    weights = normalize(weights.flatten(1), p=1).view_as(weights)
    if not weights.any():
        return []
    n_patches = min(_N_PATCHES, int(weights.count_nonzero()))
    drawn = torch.multinomial(weights.flatten(), n_patches, generator=make_generator(seed))
    sources, rows, columns = torch.unravel_index(drawn, weights.shape)
    patches = own.unfold(2, side, 1).unfold(3, side, 1)[sources, :, rows, columns]
    at_rim = is_at_rim(torch.stack([rows, columns], 1) + side / 2, own.shape[2:])

    def nearest(images: Tensor, pattern: bool) -> Tensor:
        """Return each patch's distance from each image, (2, images, patches).

        The first row is for the best place anywhere, and the second for the patch's own place.
        """
        each = (_distances(image, patches, pattern) for image in images)
        pairs = ((d.flatten(1).amin(1), d[torch.arange(len(d)), rows, columns]) for d in each)
        return torch.stack([torch.stack(pair) for pair in pairs], 1)

    found = {
        pattern: (nearest(own, pattern), nearest(others, pattern)) for pattern in (False, True)
    }
    candidates = []
    for pattern, fixed in product((False, True), repeat=2):
        scores, holders, thresholds = _judge(*found[pattern], fixed, at_rim & fixed)
        for k in (scores >= _LEAST_SCORE).nonzero()[:, 0].tolist():
            place = int(rows[k]), int(columns[k])
            look = Look(patches[k], place, fixed, pattern, float(thresholds[k]))
            candidates.append((float(scores[k]) + 0.1 * fixed, holders[:, k], look))
    return _distinct([c for c in candidates if not _is_an_absence(c[2], own[c[1]], others)])


def is_at_rim(places: Tensor, size: torch.Size) -> Tensor:
    return ((places / torch.tensor(size) - 0.5).abs() > 0.5 - _RIM).any(-1)


def _judge(
    own_both: Tensor, others_both: Tensor, fixed: bool, may_be_in_all: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each patch's score, its holders and its threshold, given the `nearest` distances."""
    own = own_both[int(fixed)]
    others = others_both[int(fixed)]
    chance = others.quantile(_CLOSE, 0)
    threshold = _HOLDS * chance
    holds = own < threshold
    share = holds.float().mean(0)
    unclear = (~holds & (own < chance)).float().mean(0)
    exactness = 1 - (own.masked_fill(~holds, torch.nan).nanmedian(0).values / threshold)
    # Those that lack it must be as far from it as other classes' images are, also at other places.
    rest = own_both.masked_fill(holds, torch.nan).nanmedian(1).values
    lacking = (rest >= others_both.quantile(0.25, 1))[: 1 + fixed].all(0)
    in_a_part = (share <= MOST_OF_A_CLASS) & lacking
    allowed = (in_a_part | may_be_in_all) & (holds.sum(0) >= _FEWEST_HOLDERS)
    scores = share * (1 + exactness) / 2 - unclear - (others < threshold).float().mean(0)
    return scores.masked_fill(~allowed, 0), holds, threshold


def _is_an_absence(look: Look, holders: Tensor, others: Tensor) -> bool:
    """Tell whether the look is merely the lack of another class's mark.

    A plain corner tells a class from another that always has a mark there. The mark is in the
    images that vary less.
    """
    top, left = look.place
    side = look.patch.shape[-1]
    own, theirs = (
        images[..., top : top + side, left : left + side].var(0).quantile(0.25)
        for images in (holders, others)
    )
    return look.fixed and bool(own > 1.5 * theirs + 10 * _FLAT)


def _distinct(candidates: list[tuple[float, Tensor, Look]]) -> list[Look]:
    """Return the best looks. Two that the same images hold count as one."""
    kept: list[tuple[Tensor, Look]] = []
    for _, holds, look in sorted(candidates, key=lambda candidate: -candidate[0]):
        if all((holds & other).sum() < _SAME * holds.sum() for other, _ in kept):
            kept.append((holds, look))
        if len(kept) == _MOST_LOOKS:
            break
    return [look for _, look in kept]


def _distances(image: Tensor, patches: Tensor, pattern: bool) -> Tensor:
    """Return each patch's distance from each place in the image, (patches, h, w).

    It is the mean squared difference or, for a `pattern`, one minus the correlation.
    """
    n_channels, side, _ = patches.shape[1:]
    everywhere = unfold(image, side).T.reshape(-1, n_channels, side**2)
    if pattern:
        pair = patches.flatten(2), everywhere
        floor = (_FLAT * n_channels) ** 0.5 * side * 3
        one, other = (normalize((p - p.mean(2, True)).flatten(1), eps=floor) for p in pair)
        found = 1 - one @ other.T
    else:
        found = torch.cdist(patches.flatten(1), everywhere.flatten(1)).square() / patches[0].numel()
    return _FLAT + found.view(len(patches), image.shape[1] - side + 1, -1)


_FILLS = 0.6  # a region over this share of the image, or of the window, is a background
_NOISE = 1e-3  # squared, on a scale of 0 to 1
_FEWEST_LACKING = 4
_REACH = 3  # patches to each side, for a thing that moves


def extent_of(look: Look, own: Tensor, others: Tensor) -> Tensor | None:
    """Return a mask of where the look's holders all differ in the same way from other images.

    The mask covers the image if the look is fixed, and otherwise a window round the look. It is
    None if they differ nearly everywhere.
    """
    holds, places = look.find(own)
    side = look.patch.shape[-1]
    usual = own[~holds] if (~holds).sum() >= _FEWEST_LACKING else others
    holders = own[holds]
    top, left = look.place
    if not look.fixed:
        top = left = reach = _REACH * side
        padded = pad(holders, [reach] * 4, "replicate")
        width = 2 * reach + side
        pairs = zip(padded, places[holds].tolist(), strict=True)
        holders = torch.stack([image[:, y : y + width, x : x + width] for image, (y, x) in pairs])
    over = (0,) if look.fixed else (0, 2, 3)
    shift = (holders.mean(0) - usual.mean(over, keepdim=True)[0]).square().mean(0)
    spread = (holders.var(0) + usual.var(over, keepdim=True)[0] / 4).mean(0)
    marked = (shift > spread + _NOISE).numpy()
    if marked.mean() > _FILLS:
        return None
    seed = np.zeros_like(marked)
    seed[top : top + side, left : left + side] = True
    # Widened for this, so that the letters of a word stay together.
    parts, _ = ndimage.label(ndimage.binary_dilation(marked, iterations=2))
    joined = marked & np.isin(parts, parts[seed])
    return torch.from_numpy(
        ndimage.binary_dilation(joined if joined.any() else seed, np.ones((3, 3)))
    )


def masks_of(look: Look, extent: Tensor | None, holders: Tensor) -> Tensor:
    """Return a boolean mask, (n, 1, h, w), of the whole thing in each image that holds it."""
    side = look.patch.shape[-1]
    height, width = holders.shape[2:]
    if extent is None:
        matches = (look.distances(holders) < look.threshold).float()[:, None]
        return max_pool2d(pad(matches, [side - 1] * 4), side, stride=1).bool()
    if look.fixed:
        return extent.expand(len(holders), 1, -1, -1)
    reach = _REACH * side
    canvas = torch.zeros(len(holders), 1, height + len(extent), width + len(extent))
    for plane, (y, x) in zip(canvas, look.find(holders)[1].tolist(), strict=True):
        plane[:, y : y + len(extent), x : x + len(extent)] = extent
    return canvas[..., reach : reach + height, reach : reach + width].bool()


def box_of(masks: Tensor) -> tuple[float, float, float, float] | None:
    """Return the box that most of the masks cover, as x0, y0, x1, y1 in shares of the image.

    It is None if the masks have too little in common.
    """
    common = masks[:, 0].float().mean(0) > 0.5
    if common.sum() < masks.sum() / len(masks) / 2:
        return None
    top, left = common.nonzero().amin(0).tolist()
    bottom, right = (common.nonzero().amax(0) + 1).tolist()
    height, width = common.shape
    return left / width, top / height, right / width, bottom / height


def widened(masks: Tensor, share: float) -> Tensor:
    """Return the masks, grown on every side by a share of the image's longer side."""
    reach = max(round(share * max(masks.shape[2:])), 1)
    return max_pool2d(masks.float(), 2 * reach + 1, stride=1, padding=reach).bool()
