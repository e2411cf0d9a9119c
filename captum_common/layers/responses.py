"""This module measures where in the image each token looks, and arranges the tokens in a grid.

**Measuring.** A probe image is changed in three ways: by adding a faint noise n, by adding n * y,
and by adding n * x, where y and x run from -1 to 1 across the image. A token that reads one place
responds to the second and the third change as it does to the first, multiplied by that place's y
and x. So a clean pass and three more locate every token of every layer.

**Arranging.** Most models keep their tokens row by row. Others keep them in windows, or in another
order that `view` and `permute` produce. Any other fixed order is found by sorting, if the places
are exact enough.

Unless the tokens plainly lie row by row, one measurement proposes the orders and a second one
judges them. So an order that changes from call to call is rejected.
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
from .hooks import on_outputs
from .tracing import RunModel

# This is the number of rows and of columns.
GridSize = tuple[int, int]

# The noise is faint enough for a linear response, and strong enough to survive bfloat16.
_NOISE_STRENGTH = 0.05
# A response below this share of the strongest does not count towards the median response.
_NEGLIGIBLE_ENERGY = 1e-8
# A token whose response is at most this share of the median counts as silent.
_SILENT_WEIGHT = 1e-6
# Attention is computed by one of these functions, either whole or as matrix products.
_ATTENTION_FUNCTIONS = (
    functional.scaled_dot_product_attention,
    functional.multi_head_attention_forward,
    Tensor.matmul,
    Tensor.__matmul__,
    torch.matmul,
    Tensor.bmm,
    torch.bmm,
    torch.einsum,
)

# In a grid that fits, the measured places correlate with the cells by more than this.
_LEAST_CORRELATION = 0.6
# They also follow the cells with at least this slope. It is low, because a token that mixes in the
# whole image seems to lie nearer to the centre than it does.
_LEAST_SLOPE = 0.03
# Coordinates whose variance is below this are all the same, up to rounding.
_LEAST_VARIANCE = 1e-9
# Another order must fit better by this margin to be preferred to row by row.
_MARGIN = 0.02
# Another order could hardly beat a fit of this value by that margin, so none is tried.
_CONCLUSIVE_FIT = 0.97
# One side of a cell is less than this many times as long as the other.
_MOST_STRETCH = 2.5


class Response(NamedTuple):
    """A response tells where in the image each of a layer's tokens looks.

    Attributes:
        places: Each token's y and x in [-1, 1], (tokens, 2).
        weights: How strongly each token responded, (tokens,). This is 1 from the median strength
            upwards, and 0 for a silent token.
    """

    places: Tensor
    weights: Tensor


class Arrangement(NamedTuple):
    """An arrangement puts a token into each cell of a grid.

    Attributes:
        fit: How well the cells agree with the measured places. It is at most 1.
        patches: The index of each cell's token, (rows, columns).
    """

    fit: float
    patches: Tensor

    @property
    def is_conclusive(self) -> bool:
        """Tell whether it fits so well that no other order need be tried."""
        return self.fit >= _CONCLUSIVE_FIT


def measure_responses(
    run: RunModel, modules: Sequence[nn.Module], shape: Sequence[int], seed: int
) -> list[dict[int, Response]]:
    """Return the responses of each module's tokens, from four forward passes.

    It is not known yet which axis holds a module's channels, so each module gets a dict with a
    response for the axis 1 and another for the axis -1. The dict is empty if the shape of the
    module's output changed between the passes.
    """
    image, noise = torch.randn(2, 1, *shape, generator=make_generator(seed))
    faint_noise = _NOISE_STRENGTH * noise
    size = tuple(shape[1:])
    # These are the coordinates of every pixel, each of the shape (H, W).
    y, x = cell_centres(size).T.unflatten(1, size)

    frozen_attention = _FrozenKeysAndValues()
    passes = []
    for factor in (0.0, 1.0, y, x):
        with frozen_attention:
            passes.append(outputs_of(run, modules, image + faint_noise * factor, seed))

    responses = []
    for clean_output, *noisy_outputs in zip(*passes, strict=True):
        if all(output.shape == clean_output.shape for output in noisy_outputs):
            changes = torch.stack(noisy_outputs) - clean_output
            responses.append({axis: _response_from(changes, axis) for axis in (1, -1)})
        else:
            responses.append({})
    return responses


def outputs_of(
    run: Callable[[Tensor], object], modules: Sequence[nn.Module], images: Tensor, seed: int
) -> list[Tensor]:
    """Run the model once, and return the modules' outputs on the CPU, in float32.

    A model that draws random numbers draws the same ones for the same seed. A module that does not
    run gets a single zero.
    """
    outputs = dict.fromkeys(modules, torch.zeros(()))

    def keep(module: nn.Module, output: Tensor) -> None:
        outputs[module] = output.to("cpu", torch.float32, copy=True)

    actions = {module: partial(keep, module) for module in modules}
    with seeded_globally(seed), on_outputs(actions):
        run(images)
    return [outputs[module] for module in modules]


def arrange(
    responses: Sequence[Response], aspect: float, grid_size: GridSize | None, n_prefix: int | None
) -> Arrangement | None:
    """Return the arrangement of the tokens that fits best, or None if none fits.

    Args:
        responses: Two independent measurements of the same tokens. With only one, no order is
            tried but row by row.
        aspect: The image's height divided by its width.
        grid_size: The size of the grid, if it is known.
        n_prefix: The number of tokens before the patches, such as a class token, if it is known.
    """
    proposer = responses[0]
    judge = responses[-1]
    responds = (proposer.weights > 0) | (judge.weights > 0)
    if n_prefix is not None:
        responds[:n_prefix] = False
    if not responds.any():
        return None

    plain_grids = _row_by_row_grids(responds, aspect, grid_size, n_prefix)
    candidates = [Arrangement(_fit(patches, judge), patches) for patches in plain_grids]
    if len(responses) > 1 and not any(candidate.is_conclusive for candidate in candidates):
        reshaped_grids = _reshaped_grids(responds, proposer, aspect)
        sorted_grids = _sorted_grids(responds, responses, aspect)
        for patches in [*reshaped_grids, *sorted_grids]:
            candidates.append(Arrangement(_fit(patches, judge) - _MARGIN, patches))

    fitting = [candidate for candidate in candidates if candidate.fit > 0]
    return max(fitting, key=lambda candidate: candidate.fit, default=None)


def cell_centres(grid_size: Sequence[int]) -> Tensor:
    """Return the y and x in [-1, 1] of a grid's cells, in reading order, (cells, 2)."""
    along_each_axis = [(2 * torch.arange(length) + 1) / length - 1 for length in grid_size]
    return torch.cartesian_prod(*along_each_axis)


class _FrozenKeysAndValues(TorchFunctionMode):
    """This mode gives the attentions of every later pass the keys and values of the first pass.

    Attention then carries no change from one token to another, so each token responds to its own
    place alone. A class token or a detector's query does not respond at all. Enter the mode anew
    for each pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self._first_pass: list[Tensor] = []
        self._position = 0

    def __enter__(self) -> Any:
        self._position = 0
        return super().__enter__()

    def __torch_function__(
        self, func: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        args = list(args)
        kwargs = dict(kwargs or {})
        if func in _ATTENTION_FUNCTIONS:
            # The first activation is the queries, or the attention weights. The next two are the
            # keys and the values, or just one of them in a matrix product.
            activation_indices = [index for index, arg in enumerate(args) if _is_activation(arg)]
            for index in activation_indices[1:3]:
                args[index] = self._from_first_pass(args[index])
            for name in ("key", "value"):
                if name in kwargs:
                    kwargs[name] = self._from_first_pass(kwargs[name])
        return func(*args, **kwargs)

    def _from_first_pass(self, tensor: Tensor) -> Tensor:
        """Return the tensor that the first pass had at this point, if it has the same shape."""
        if self._position == len(self._first_pass):
            self._first_pass.append(tensor.clone())
        frozen = self._first_pass[self._position]
        self._position += 1
        return frozen if frozen.shape == tensor.shape else tensor


def _is_activation(value: object) -> bool:
    """Tell whether the value is a tensor, but neither a weight nor a view of a weight."""
    if not isinstance(value, Tensor):
        return False
    return not isinstance(value, nn.Parameter) and not isinstance(value._base, nn.Parameter)


def _response_from(changes: Tensor, channel_axis: int) -> Response:
    """Locate the tokens from the changes that n, n * y and n * x made to a layer's output.

    With d, d_y and d_x for one token's three changes, its y is <d, d_y> / <d, d>, and its x is
    <d, d_x> / <d, d>. These are the least-squares solutions of d_y = y * d and d_x = x * d.
    """
    plain_change = changes[0].double()
    products = torch.stack([(plain_change * change).sum(channel_axis) for change in changes])
    products = products.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0).flatten(1)
    energies = products[0]
    places = (products[1:] / energies).nan_to_num(nan=0.0).clamp(-1, 1).T

    median_energy = energies[energies > _NEGLIGIBLE_ENERGY * energies.max()].median()
    weights = (energies / median_energy).nan_to_num(nan=0.0).clamp(max=1)
    return Response(places, weights.masked_fill(weights <= _SILENT_WEIGHT, 0))


def _row_by_row_grids(
    responds: Tensor, aspect: float, grid_size: GridSize | None, n_prefix: int | None
) -> Iterator[Tensor]:
    """Yield grids of consecutive tokens. Extra tokens may come before and after the grid."""
    n_tokens = len(responds)
    responding_tokens = responds.nonzero().flatten().tolist()
    first = responding_tokens[0]
    last = responding_tokens[-1]
    # The grid need not start at the first token that responds. If the first patches are silent, it
    # starts at 0, or at 1 after a class token. If one or two extra tokens pool the image, they
    # respond as patches do, and the grid starts after them.
    likely_starts = sorted({0, 1, first, first + 1, first + 2})
    starts = likely_starts if n_prefix is None else [n_prefix]

    for start in starts:
        sizes = []
        if grid_size:
            sizes.append(grid_size)
        else:
            # The grid ends with the last token that responds, or with the last of all.
            for stop in sorted({last + 1, n_tokens}):
                sizes += _plausible_sizes(stop - start, aspect)
        for size in sizes:
            stop = start + math.prod(size)
            if stop <= n_tokens:
                patches = torch.arange(start, stop).view(size)
                yield from _with_and_without_silent_edges(patches, responds)


def _reshaped_grids(responds: Tensor, response: Response, aspect: float) -> Iterator[Tensor]:
    """Yield the grids that `view` and `permute` can make of the tokens, as windows need.

    The tokens are viewed as a tensor with many short axes, each of which runs down or across the
    image. An axis's direction is judged from all the tokens at once, so this tolerates far more
    noise than sorting does.
    """
    start = int(responds.nonzero()[0])
    tokens = torch.arange(start, len(responds))
    if len(tokens) < 2:
        return
    patch_response = Response(response.places[start:], response.weights[start:])

    for axis_lengths in _prime_factorisations(len(tokens)):
        # An axis runs in the direction of its longest step: 0 for down, or 1 for across.
        step_lengths, directions = _steps_along_axes(axis_lengths, patch_response).max(dim=1)
        # The axes that run down come first, and within a direction the longer steps do.
        longest_first = step_lengths.argsort(descending=True, stable=True)
        axis_order = longest_first[directions[longest_first].argsort(stable=True)].tolist()
        n_rows = int(torch.tensor(axis_lengths)[directions == 0].prod())
        patches = tokens.view(axis_lengths).permute(axis_order).reshape(n_rows, -1)
        if patches.shape in _plausible_sizes(len(tokens), aspect):
            yield from _with_and_without_silent_edges(patches, responds)


def _steps_along_axes(axis_lengths: tuple[int, ...], response: Response) -> Tensor:
    """Return how far in y and in x a step along each axis moves a token's place, (axes, 2).

    The tokens are viewed with these axes. A step is the slope of a weighted regression of the
    places on the tokens' indices along that axis.
    """
    weights = response.weights[:, None]
    flat_indices = torch.arange(len(weights))
    indices = torch.stack(torch.unravel_index(flat_indices, axis_lengths), dim=1).double()
    centred = indices - _weighted_mean(indices, weights)
    covariances = (weights * centred).T @ response.places
    variances = (weights * centred.square()).sum(0)
    return covariances / variances[:, None]


def _prime_factorisations(number: int) -> Iterator[tuple[int, ...]]:
    """Yield the number's prime factors in every order: 12 gives (2, 2, 3), (2, 3, 2), (3, 2, 2)."""
    if number == 1:
        yield ()
        return
    for factor in _distinct_prime_factors(number):
        for later_factors in _prime_factorisations(number // factor):
            yield (factor, *later_factors)


def _distinct_prime_factors(number: int) -> Iterator[int]:
    for candidate in range(2, number + 1):
        if number % candidate == 0:
            yield candidate
            # With this prime divided out, none of its multiples can pass for a prime later.
            while number % candidate == 0:
                number //= candidate


def _sorted_grids(
    responds: Tensor, responses: Sequence[Response], aspect: float
) -> Iterator[Tensor]:
    """Yield the grids that come from sorting the tokens by their places.

    Noise would swap neighbours, so a grid counts only if both measurements give exactly the same.
    """
    tokens = responds.nonzero().flatten()
    for size in _plausible_sizes(len(tokens), aspect):
        first, second = (_sort_into_grid(tokens, response.places, size) for response in responses)
        if torch.equal(first, second):
            yield first


def _sort_into_grid(tokens: Tensor, places: Tensor, size: GridSize) -> Tensor:
    """Deal the tokens into rows by their y, and then sort each row by x."""
    y, x = places.T
    rows = tokens[y[tokens].argsort(stable=True)].view(size)
    return rows.gather(1, x[rows].argsort(dim=1, stable=True))


def _with_and_without_silent_edges(patches: Tensor, responds: Tensor) -> Iterator[Tensor]:
    """Yield the grid, and then the grid without the rows and columns that never respond.

    Those may be padding, or they may be parts of the image that the model blanks. The fit decides.
    """
    yield patches
    cell_responds = responds[patches]
    if cell_responds.any() and not cell_responds.all():
        row_responds = cell_responds.any(dim=1)
        column_responds = cell_responds.any(dim=0)
        yield patches[row_responds][:, column_responds]


def _plausible_sizes(n_cells: int, aspect: float) -> list[GridSize]:
    """Return the grids of this many cells whose cells are not too far from square.

    A square grid always counts, because a model may resize any image to a square.
    """
    sizes = []
    for n_rows in range(1, n_cells + 1):
        if n_cells % n_rows != 0:
            continue
        n_columns = n_cells // n_rows
        stretch = n_rows / n_columns / aspect
        if n_rows == n_columns or 1 / _MOST_STRETCH < stretch < _MOST_STRETCH:
            sizes.append((n_rows, n_columns))
    return sizes


def _fit(patches: Tensor, response: Response) -> float:
    """Return how well a grid's cells agree with their tokens' measured places, or 0 if poorly.

    The fit is the lower of the correlations in y and in x, minus a tenth of the root-mean-square
    distance between cell and place. The distance decides between grids that correlate equally.
    """
    tokens = patches.flatten()
    weights = response.weights[tokens, None]
    expected = cell_centres(patches.shape)
    measured = response.places[tokens]

    # Each of these statistics has two entries, one for y and one for x.
    expected_offsets = expected - _weighted_mean(expected, weights)
    measured_offsets = measured - _weighted_mean(measured, weights)
    expected_variances = _weighted_mean(expected_offsets.square(), weights)
    measured_variances = _weighted_mean(measured_offsets.square(), weights)
    covariances = _weighted_mean(expected_offsets * measured_offsets, weights)
    slopes = covariances / expected_variances
    correlations = covariances / (expected_variances * measured_variances).sqrt()

    # If all the responding cells lie in one row, for example, there is nothing to correlate in y.
    is_testable = expected_variances > _LEAST_VARIANCE
    if not is_testable.any():
        return 0.0
    slope = slopes[is_testable].min()
    correlation = correlations[is_testable].min()
    if slope >= _LEAST_SLOPE and correlation > _LEAST_CORRELATION:
        distance = _weighted_mean((expected - measured).square(), weights).sum().sqrt()
        return float(correlation - distance / 10)
    return 0.0


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean over the tokens of values (tokens, n), with weights (tokens, 1)."""
    return (weights * values).sum(0) / weights.sum()
