"""Measuring which part of the image each of a layer's tokens answers to.

A faint noise n is added to a probe image, and then n * y and n * x, where y and x run from -1 to 1
across the image. A token that reads one place answers the second and the third as it does the
first, times that place's y and x. So four passes locate every token of every layer.

From where a layer's tokens answered to each token's cell. It knows nothing of models.

The tokens may lie row by row; or in windows, or as other reshaping leaves them; or in any fixed
order, if the answers are sharp enough to be sorted. One measurement proposes orders and a
second judges them, so an order that changes from call to call fails.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..seeding import make_generator, seeded_globally
from .tracing import on_outputs

Run = Callable[[Tensor], Any]
_STRENGTH = 0.05  # small enough for a linear answer, and large enough for bfloat16
_PRODUCTS = (Tensor.matmul, Tensor.__matmul__, torch.matmul, Tensor.bmm, torch.bmm, torch.einsum)
_ATTENTIONS = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)


class Answer(NamedTuple):
    """For each token."""

    places: Tensor  # (tokens, 2): y and x in [-1, 1]
    weights: Tensor  # 1 for an answer of the usual strength, and 0 for none


class _KeysAndValuesHeld(TorchFunctionMode):
    """Every later pass gets the first one's keys and values, so that a token's answer comes from
    its own place alone. A class token or a detector's query then gives no answer at all."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[Tensor] = []

    def __enter__(self) -> Any:
        self._count = 0
        return super().__enter__()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func in _PRODUCTS or func in _ATTENTIONS:
            varying = [i for i, arg in enumerate(args) if _is_activation(arg)]
            for index in varying[1:3]:
                args[index] = self._hold(args[index])
            kwargs |= {
                name: self._hold(kwargs[name]) for name in ("key", "value") if name in kwargs
            }
        return func(*args, **kwargs)

    def _hold(self, tensor: Tensor) -> Tensor:
        if self._count == len(self._held):
            self._held.append(tensor.clone())
        held, self._count = self._held[self._count], self._count + 1
        return held if held.shape == tensor.shape else tensor


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and not any(
        isinstance(tensor, nn.Parameter) for tensor in (value, value._base)
    )


def outputs_of(run: Run, modules: Sequence[nn.Module], images: Tensor, seed: int) -> list[Tensor]:
    """On the host. A model that draws random numbers draws the same for the same seed."""
    seen = dict.fromkeys(modules, torch.zeros(()))

    def keep(module: nn.Module, output: Tensor) -> None:
        seen[module] = output.to("cpu", torch.float32, copy=True)

    with seeded_globally(seed), on_outputs({module: partial(keep, module) for module in modules}):
        run(images)
    return [seen[module] for module in modules]


def measure_answers(
    run: Run, modules: Sequence[nn.Module], shape: Sequence[int], seed: int
) -> list[dict[int, Answer]]:
    """For each module, by the axis that may hold its channels: 1, or the last, -1."""
    image, noise = torch.randn(2, 1, *shape, generator=make_generator(seed))
    mode = _KeysAndValuesHeld()

    def outputs(change: Tensor | float) -> list[Tensor]:
        with mode:
            return outputs_of(run, modules, image + _STRENGTH * noise * change, seed)

    ramps = centres(shape[1:]).T.unflatten(1, tuple(shape[1:]))
    passes = [outputs(change) for change in (0.0, 1.0, *ramps)]
    return [
        {axis: _answer(torch.stack(rest) - clean, axis) for axis in (1, -1)}
        if all(other.shape == clean.shape for other in rest)
        else {}
        for clean, *rest in zip(*passes, strict=True)
    ]


def _answer(changes: Tensor, channel_axis: int) -> Answer:
    products = torch.stack([(changes[0].double() * one).sum(channel_axis) for one in changes])
    energy, along = products.nan_to_num(0.0, 0.0, 0.0).flatten(1).split((1, 2))
    usual = energy[energy > 1e-8 * energy.max()].median()
    weights = (energy[0] / usual).nan_to_num(0.0).clamp(max=1)
    return Answer((along / energy).nan_to_num(0.0).clamp(-1, 1).T, weights * (weights > 1e-6))


def centres(shape: Sequence[int]) -> Tensor:
    """(cells, 2): the y and x of a grid's cells, in reading order."""
    return torch.cartesian_prod(*((2 * torch.arange(n) + 1) / n - 1 for n in shape))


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
