"""From where a layer's tokens answered to each token's cell. It knows nothing of models.

The tokens may lie row by row, or in any fixed order, which sorting one measurement recovers. A
second measurement judges them all, so an order that changes from call to call fails.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .responses import Answer, centres

Shape = tuple[int, int]
_LEAST_CORRELATION = 0.6
_LEAST_SLOPE = 0.03  # a token that mixes in the whole image answers from nearer the centre
_MARGIN = 0.02  # by which another order must beat row by row
_MOST_STRETCH = 2.5  # of a cell's sides against each other


class Arrangement(NamedTuple):
    fit: float
    patches: Tensor  # (rows, columns): each cell's token


def arrange(
    answers: Sequence[Answer], aspect: float, shape: Shape | None, n_prefix: int | None
) -> Arrangement | None:
    """The best arrangement, if any fits. `shape` and `n_prefix` are what is known already."""
    first, second = answers
    answering = (first.weights + second.weights > 0) & (
        torch.arange(len(first.weights)) >= (n_prefix or 0)
    )
    if not answering.any():
        return None
    plain = _row_by_row(answering, aspect, shape, n_prefix)
    tokens = answering.nonzero()[:, 0]
    by_height = tokens[first.places[tokens, 0].argsort(stable=True)]
    rows = [by_height.view(grid) for grid in _grids(len(tokens), aspect)]
    others = [r.gather(1, first.places[r, 1].argsort(dim=1, stable=True)) for r in rows]
    found = [Arrangement(_fit(patches, second), patches) for patches in plain]
    found += [Arrangement(_fit(patches, second) - _MARGIN, patches) for patches in others]
    return max((one for one in found if one.fit > 0), key=lambda one: one.fit, default=None)


def _row_by_row(
    answering: Tensor, aspect: float, shape: Shape | None, n_prefix: int | None
) -> Iterator[Tensor]:
    """Extra tokens may come before and after. Rows and columns that never answer may be padding,
    or parts of the image that the model blanks: the fit tells which."""
    n_tokens, (first, last) = len(answering), answering.nonzero()[[0, -1], 0].tolist()
    for start in sorted({0, 1, first, first + 1, first + 2} if n_prefix is None else {n_prefix}):
        counts = sorted({n_tokens - start, last + 1 - start})
        for grid in [shape] if shape else [g for n in counts for g in _grids(n, aspect)]:
            if start + math.prod(grid) <= n_tokens:
                patches = start + torch.arange(math.prod(grid)).view(grid)
                yield patches
                if (inside := answering[patches]).any() and not inside.all():
                    yield patches[inside.any(1)][:, inside.any(0)]


def _grids(n_cells: int, aspect: float) -> list[Shape]:
    """A model may well resize any image to a square."""
    grids = [(h, n_cells // h) for h in range(1, n_cells + 1) if n_cells % h == 0]
    return [
        (h, w) for h, w in grids if h == w or 1 / _MOST_STRETCH < h / w / aspect < _MOST_STRETCH
    ]


def _fit(patches: Tensor, answer: Answer) -> float:
    """The lower of the correlations in y and in x, less a little for the distance; 0 if poor."""
    weights = answer.weights[patches.flatten(), None]
    expected, measured = centres(patches.shape), answer.places[patches.flatten()]

    def mean(values: Tensor) -> Tensor:
        return (weights * values).sum(0) / weights.sum()

    # Along an axis on which all the answering cells lie alike, there is nothing to correlate.
    one, other = expected - mean(expected), measured - mean(measured)
    spread = mean(one.square())
    shared, extended = mean(one * other), spread > 1e-9
    correlations = (shared / (spread * mean(other.square())).sqrt())[extended]
    if not extended.any() or not ((shared / spread)[extended] >= _LEAST_SLOPE).all():
        return 0.0
    distance = mean((expected - measured).square()).sum().sqrt()
    return float(correlations.min() - distance / 10) * bool(correlations.min() > _LEAST_CORRELATION)
