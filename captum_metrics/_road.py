"""ROAD (Rong et al., ICML 2022) removes pixels without leaving holes that the model could see.

A hole with a constant fill shows its outline, from which a model may recognise the object. ROAD
imputes the removed pixels instead: each becomes the weighted mean of its neighbours, plus a little
noise. The neighbours may have been removed too, so the means form a sparse system of equations.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import cg, splu
from torch import Tensor

from captum_common.arguments import Baselines, Call, DType, Target
from captum_common.axes import Axes
from captum_common.checks import check_choice, check_integer
from captum_common.maps import min_max
from captum_common.normalisation import (
    Normalisation,
    PerChannel,
    configured_normalisation,
    make_normalisation,
)
from captum_common.runner import ModelFunction
from captum_common.score.classes import Output
from captum_common.seeding import make_generator
from captum_common.warnings import IgnoredArgumentWarning, warn

from ._inputs import Attributions, Images, Judge, Setup, metric_inputs, nan_where_constant, ranks

# Noise of this standard deviation is added to a map in [0, 1], so that ties fall at random.
_TIE_BREAKING_STD = 1e-4
# This bounds the memory of the sparse solver.
_MOST_PIXELS = 2048 * 2048
# This keeps a whole number of pixels from being rounded down: in floats, 0.7 * 90 is 62.999...
_ROUNDING_MARGIN = 1e-9
_IGNORED_BASELINES = IgnoredArgumentWarning(
    "road ignores baselines: removed pixels are imputed from their neighbours."
)


def road(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    order: Literal["morf", "lerf"] = "morf",
    levels: Sequence[float] = (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9),
    score: Literal["accuracy", "confidence"] = "accuracy",
    noise: float = 0.01,
    std: PerChannel | None = None,
    seed: int = 0,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """Tell whether the target survives when pixels are removed and imputed from their neighbours.

    Lower is better for "morf", and higher is better for "lerf". The arguments that are not listed
    are those of `dis`.

    Args:
        baselines: They are not used, since imputation takes their place.
        target: The class. The published protocol passes the data set's labels.
        order: "morf" (most relevant first) removes the top-ranked fraction of the pixels. "lerf"
            (least relevant first) *keeps* that fraction, and removes the rest.
        levels: The fractions of the pixels to try, each from 0 to 1.
        score: "accuracy" is 1 where the target is still the prediction, and "confidence" is the
            confidence in the target. For a model that returns a real number, "accuracy" is 1 while
            the number has moved (or, for a similarity, fallen) by less than half of its span. The
            span is the range that the number covers over the clean input and a few fixed masks.
        noise: The standard deviation of the noise on imputed pixels, on a scale of 0 to 1.
        std: The standard deviation with which the inputs were normalised. The noise is divided by
            it too. By default, it comes from the model's configuration, or else is ImageNet's.
        seed: The seed of the noise, and of the order of tied pixels. All examples share it.

    Returns:
        One column per level, (B, levels). The mean over images is the published curve.
    """
    check_choice("order", order, ("morf", "lerf"))
    check_choice("score", score, ("accuracy", "confidence"))
    check_integer("seed", seed, minimum=0)
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise is a standard deviation, and cannot be {noise}.")
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions, needs_images=True) as setup:
        _check_images(setup)
        top_counts = _top_counts(levels, order, setup.features.count)
        pixel_ranks = _ranks_with_random_ties(setup.relevance, seed).view(-1, *setup.batch.size)
        model_normalisation = configured_normalisation(setup.question.runner.models)
        # No mean is passed, since the noise is only rescaled and not shifted.
        normalisation = make_normalisation(None, std, model_normalisation)
        images = setup.batch.inputs.cpu()  # The sparse solver runs on the CPU.

        def imputed_image(example: int, top_count: int) -> Tensor:
            image = images[example]
            is_top = pixel_ranks[example] < top_count
            is_removed = is_top if order == "morf" else ~is_top
            # Each level's noise has its own random stream. The 1 avoids stream 0, which orders the
            # tied pixels.
            generator = make_generator(seed, stream=top_count + 1)
            pixel_noise = _draw_noise(image.shape, noise, normalisation, generator)
            return (impute(image, is_removed) + pixel_noise * is_removed).to(image)

        def make_inputs(examples: Tensor, variants: Tensor) -> Tensor:
            rows = [
                imputed_image(example, top_counts[level])
                for example, level in zip(examples.tolist(), variants.tolist(), strict=True)
            ]
            return torch.stack(rows).to(setup.batch.device)

        reading = setup.read_altered(len(top_counts), make_inputs)
    scores = reading.value if score == "confidence" else reading.predicted
    return nan_where_constant(scores, setup.relevance)


def impute(image: Tensor, is_removed: Tensor) -> Tensor:
    """Return the image with each removed pixel set to the weighted mean of its neighbours.

    The image has the shape (C, *size), and the boolean mask has the shape `size`. The result is in
    float64, on the CPU.
    """
    pixels = image.flatten(1).T.cpu().double().numpy().copy()
    is_unknown = is_removed.flatten().cpu().numpy()
    if is_unknown.any():
        # Each removed pixel has one equation. The terms of its kept neighbours are known, and go to
        # the right-hand side, which has a column for each channel.
        equations = _laplacian(tuple(is_removed.shape))[is_unknown]
        matrix = equations[:, is_unknown].tocsc()
        right_sides = -(equations[:, ~is_unknown] @ pixels[~is_unknown])
        if is_removed.ndim == 2:
            pixels[is_unknown] = _solve_by_factorising(matrix, right_sides)
        else:
            # For a volume, the matrix's LU factors would not fit in memory.
            pixels[is_unknown] = _solve_by_conjugate_gradients(matrix, right_sides)
    return torch.from_numpy(pixels).T.reshape(image.shape)


def _check_images(setup: Setup) -> None:
    """Refuse images that are too large to impute, and warn of baselines, which have no effect."""
    if setup.features.count > _MOST_PIXELS:
        raise ValueError(
            f"road takes up to {_MOST_PIXELS} pixels (2048x2048), since it solves for all that "
            "are removed at once. Scale the images down, or use deletion."
        )
    if setup.batch.baselines.any():
        warn(_IGNORED_BASELINES)


def _top_counts(levels: Sequence[float], order: str, n_pixels: int) -> list[int]:
    """Return how many pixels count as top-ranked at each level, or refuse the levels."""
    if len(levels) == 0 or not all(0 <= level <= 1 for level in levels):
        raise ValueError(f"levels must be fractions between 0 and 1, not {levels!r}.")
    counts = [math.floor(level * n_pixels + _ROUNDING_MARGIN) for level in levels]
    count_that_removes_all = n_pixels if order == "morf" else 0
    if count_that_removes_all in counts:
        raise ValueError(
            f"With order={order!r}, one of the levels {levels} removes all {n_pixels} pixels, "
            "which leaves nothing to impute from. Leave it out."
        )
    return counts


def _ranks_with_random_ties(relevance: Tensor, seed: int) -> Tensor:
    """Return each pixel's rank, (B, pixels), on the CPU. Tied pixels come in a random order."""
    scaled_relevance = min_max(relevance.cpu().double())
    jitter = torch.randn(relevance.shape[1], generator=make_generator(seed), dtype=torch.float64)
    return ranks(scaled_relevance + _TIE_BREAKING_STD * jitter)


def _draw_noise(
    shape: torch.Size, std: float, normalisation: Normalisation, generator: torch.Generator
) -> Tensor:
    """Return Gaussian noise for one image, in the model's input space.

    `std` is its standard deviation before normalisation, on a scale of 0 to 1.
    """
    noise = std * torch.randn(shape, generator=generator).double()
    # The normalisation expects the channels to be followed by exactly two axes.
    as_one_column = noise.view(len(noise), -1, 1)
    return normalisation.rescale(as_one_column).view(shape)


def _solve_by_factorising(matrix: sparse.csc_matrix, right_sides: np.ndarray) -> np.ndarray:
    # The matrix is symmetric and positive definite, so the solver need not search for pivots.
    factors = splu(
        matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
    return factors.solve(right_sides)


def _solve_by_conjugate_gradients(matrix: sparse.csc_matrix, right_sides: np.ndarray) -> np.ndarray:
    solutions = []
    for right_side in right_sides.T:
        solution, _ = cg(matrix, right_side, atol=0)
        solutions.append(solution)
    return np.stack(solutions, axis=1)


@lru_cache(maxsize=2)
def _laplacian(size: tuple[int, ...]) -> sparse.csr_matrix:
    """Return the matrix L, (pixels, pixels), whose rows are the equations of the imputation.

    Row i of L @ image is zero exactly if pixel i is the weighted mean of its neighbours.
    """
    weights = _neighbour_weights(size)
    total_weights = weights @ np.ones(math.prod(size))
    return (sparse.diags(total_weights) - weights).tocsr()


def _neighbour_weights(size: tuple[int, ...]) -> sparse.csr_matrix:
    """Return the weight of each pixel's neighbours, (pixels, pixels), diagonal ones included.

    A neighbour weighs 1 / distance ** 2. In a plane, those are ROAD's weights of 1/6 and 1/12, up
    to a common factor.
    """
    n_pixels = math.prod(size)
    pixel_numbers = np.arange(n_pixels).reshape(size)
    rows = []
    columns = []
    weights = []
    for offset in product((-1, 0, 1), repeat=len(size)):
        squared_distance = np.count_nonzero(offset)
        if squared_distance == 0:
            continue
        opposite_offset = [-step for step in offset]
        pixels = _pixels_with_neighbour_at(offset, pixel_numbers)
        # Seen from its neighbour, a pixel lies at the opposite offset. So the two lists pair up.
        neighbours = _pixels_with_neighbour_at(opposite_offset, pixel_numbers)
        rows.append(pixels)
        columns.append(neighbours)
        weights.append(np.full(len(pixels), 1 / squared_distance))
    positions = (np.concatenate(rows), np.concatenate(columns))
    return sparse.csr_matrix((np.concatenate(weights), positions), shape=(n_pixels, n_pixels))


def _pixels_with_neighbour_at(offset: Sequence[int], pixel_numbers: np.ndarray) -> np.ndarray:
    """Return the numbers of the pixels that have a neighbour at this offset, in rising order."""
    slice_for_step = {-1: slice(1, None), 0: slice(None), 1: slice(None, -1)}
    return pixel_numbers[tuple(slice_for_step[step] for step in offset)].ravel()
