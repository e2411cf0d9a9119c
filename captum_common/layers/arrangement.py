"""From where a layer's tokens answered to each token's cell. It knows nothing of models.

The tokens may lie row by row; or in windows, or as other reshaping leaves them; or in any fixed
order, if the answers are sharp enough to be sorted. One measurement proposes orders and a
second judges them, so an order that changes from call to call fails.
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
_BEYOND_DOUBT = 0.97  # a fit that no other order could beat by that margin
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
    found = [Arrangement(_fit(patches, second), patches) for patches in plain]
    if all(one.fit < _BEYOND_DOUBT for one in found):
        others = [*_reshaped(answering, first, aspect), *_sorted(answering, answers, aspect)]
        found += [Arrangement(_fit(patches, second) - _MARGIN, patches) for patches in others]
    return max((one for one in found if one.fit > 0), key=lambda one: one.fit, default=None)


def _reshaped(answering: Tensor, answer: Answer, aspect: float) -> Iterator[Tensor]:
    """Each digit of a token's index, in some mixed radix, is a step in y or in x. All the tokens
    tell which, and how long a step, so this stands far more noise than sorting does."""
    start = int(answering.nonzero()[0])
    tokens, weights = torch.arange(start, len(answering)), answer.weights[start:, None]
    for radices in _factorings(len(tokens)) if len(tokens) > 1 else ():
        digits = torch.stack(torch.unravel_index(tokens - start, radices), 1).double()
        digits -= (weights * digits).sum(0) / weights.sum()
        steps = (weights * digits).T @ answer.places[start:]
        lengths, axes = (steps / (weights * digits.square()).sum(0)[:, None]).max(1)
        order = (lengths - 10 * axes).argsort(descending=True).tolist()  # y first, long steps first
        height = math.prod(radix for radix, axis in zip(radices, axes, strict=True) if axis == 0)
        patches = tokens.view(radices).permute(order).reshape(height, -1)
        if patches.shape in _grids(len(tokens), aspect):
            yield from _with_and_without_silent_edges(patches, answering)


def _factorings(number: int) -> Iterator[tuple[int, ...]]:
    """Its prime factors, in every order."""
    rest = number
    for prime in range(2, number + 1):
        if rest % prime == 0:
            yield from ((prime, *others) for others in _factorings(number // prime))
            while rest % prime == 0:
                rest //= prime
    if number == 1:
        yield ()


def _sorted(answering: Tensor, answers: Sequence[Answer], aspect: float) -> Iterator[Tensor]:
    """Only if both measurements agree on every token: noise would swap neighbours."""
    tokens = answering.nonzero()[:, 0]

    def by_place(places: Tensor, grid: Shape) -> Tensor:
        rows = tokens[places[tokens, 0].argsort(stable=True)].view(grid)
        return rows.gather(1, places[rows, 1].argsort(dim=1, stable=True))

    for grid in _grids(len(tokens), aspect):
        one, other = (by_place(answer.places, grid) for answer in answers)
        if torch.equal(one, other):
            yield one


def _with_and_without_silent_edges(patches: Tensor, answering: Tensor) -> Iterator[Tensor]:
    """Rows and columns that never answer may be padding, or parts of the image that the model
    blanks: the fit tells which."""
    yield patches
    if (inside := answering[patches]).any() and not inside.all():
        yield patches[inside.any(1)][:, inside.any(0)]


def _row_by_row(
    answering: Tensor, aspect: float, shape: Shape | None, n_prefix: int | None
) -> Iterator[Tensor]:
    """Extra tokens may come before and after."""
    n_tokens, (first, last) = len(answering), answering.nonzero()[[0, -1], 0].tolist()
    for start in sorted({0, 1, first, first + 1, first + 2} if n_prefix is None else {n_prefix}):
        counts = sorted({n_tokens - start, last + 1 - start})
        for grid in [shape] if shape else [g for n in counts for g in _grids(n, aspect)]:
            if start + math.prod(grid) <= n_tokens:
                patches = start + torch.arange(math.prod(grid)).view(grid)
                yield from _with_and_without_silent_edges(patches, answering)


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
