"""ROAD (Rong et al., ICML 2022): deletion whose holes do not give their own shape away.

Linear imputation: each removed pixel becomes the weighted mean of its neighbours.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import cg, splu
from torch import Tensor

from captum_common.arguments import Call, DType
from captum_common.batch import Axes
from captum_common.checks import check_choice, check_integer
from captum_common.maps import min_max
from captum_common.normalisation import PerChannel, configured_normalisation, make_normalisation
from captum_common.score.classes import Output
from captum_common.seeding import make_generator
from captum_common.warnings import IgnoredArgumentWarning, warn

from ._inputs import Judge, metric_inputs, nan_where_constant, ranks


def impute(image: Tensor, removed: Tensor) -> Tensor:
    """The image (C, ...) with the pixels in the boolean mask (...) solved for, in float64."""
    pixels = image.flatten(1).T.cpu().double().numpy().copy()
    unknown = removed.flatten().cpu().numpy()
    if unknown.any():
        equations = _laplacian(tuple(removed.shape))[unknown]
        system, known = equations[:, unknown].tocsc(), -(equations[:, ~unknown] @ pixels[~unknown])
        if removed.ndim == 2:  # symmetric and positive definite, so no pivots need searching for
            options = {"SymmetricMode": True}
            factors = splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)
            pixels[unknown] = factors.solve(known)
        else:  # a volume's factors would not fit in memory
            pixels[unknown] = np.stack([cg(system, side, atol=0)[0] for side in known.T], axis=1)
    return torch.from_numpy(pixels).T.reshape(image.shape)


@lru_cache(maxsize=2)
def _laplacian(shape: tuple[int, ...]) -> Any:
    """A neighbour weighs 1 / distance^2: in a plane, ROAD's 1/6 and 1/12 up to a factor."""
    index = np.arange(math.prod(shape)).reshape(shape)
    rows, columns, weights = [], [], []
    for offset in filter(any, product((-1, 0, 1), repeat=len(shape))):
        here = tuple(slice(max(-o, 0), n - max(o, 0)) for o, n in zip(offset, shape, strict=True))
        there = tuple(slice(max(o, 0), n - max(-o, 0)) for o, n in zip(offset, shape, strict=True))
        rows.append(index[here].ravel())
        columns.append(index[there].ravel())
        weights.append(np.full(len(rows[-1]), 1 / np.count_nonzero(offset)))
    places = np.concatenate(rows), np.concatenate(columns)
    neighbours = sparse.csr_matrix((np.concatenate(weights), places), (index.size, index.size))
    return (sparse.diags(neighbours @ np.ones(index.size)) - neighbours).tocsr()


_TIE_BREAKING = 1e-4
_MOST_PIXELS = 2048 * 2048


def road(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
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
    """Whether the target survives the removal of pixels, which are imputed from their neighbours.

    Lower is better for "morf", and higher for "lerf". The arguments not listed are those of `dis`.

    Args:
        baselines: Not used: imputation takes their place.
        target: The published protocol passes the data set's labels.
        order: "morf" removes the top-ranked fraction of the pixels; "lerf" *keeps* it.
        levels: Those fractions.
        score: "accuracy" is 1 where the target is still the prediction; "confidence" is its f.
            A value counts as predicted within half of the range that masking covers.
        noise: The standard deviation of the noise on imputed pixels, on a scale of 0 to 1.
        std: What the inputs were divided by in normalisation, to bring `noise` to their scale.
            None is the model's own configuration, or else ImageNet's.
        seed: Fixes the noise and the breaking of ties, the same for every example.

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
    with metric_inputs(judge, call, attributions) as given:
        question = given.question
        maps = given.relevance
        if maps[0].numel() > _MOST_PIXELS:
            raise ValueError(
                f"road takes up to {_MOST_PIXELS} pixels (2048x2048), since it solves for all that "
                "are removed at once. Scale the images down, or use deletion."
            )
        if question.batch.baselines.any():
            warn(
                IgnoredArgumentWarning(
                    "road ignores baselines: removed pixels are imputed from their neighbours."
                )
            )
        counts = _counts(levels, order, maps[0].numel())
        ties = torch.randn(maps.shape[1:], generator=make_generator(seed), dtype=torch.float64)
        places = ranks(min_max(maps.cpu().double()) + _TIE_BREAKING * ties)[:, 0]
        normalisation = make_normalisation(
            None, std, configured_normalisation(question.runner.models)
        )

        images = question.batch.inputs.cpu()  # where the sparse solver runs

        def imputed(example: int, count: int) -> Tensor:
            image = images[example]
            removed = (places[example] < count) == (order == "morf")
            draws = torch.randn(image.shape, generator=make_generator(seed, count + 1)).double()
            scaled = normalisation.rescale(noise * draws.flatten(2)).view_as(draws)
            return (impute(image, removed) + scaled * removed).to(image)

        def variants(examples: Tensor, chosen: Tensor) -> Tensor:
            pairs = zip(examples.tolist(), chosen.tolist(), strict=True)
            rows = [imputed(example, counts[level]) for example, level in pairs]
            return torch.stack(rows).to(question.batch.inputs.device)

        reading = given.read_altered(len(counts), variants)
    return nan_where_constant(reading.value if score == "confidence" else reading.predicted, maps)


def _counts(levels: Sequence[float], order: str, n_pixels: int) -> list[int]:
    if not len(levels) or not all(0 <= level <= 1 for level in levels):
        raise ValueError(f"levels must be fractions between 0 and 1, not {levels!r}.")
    counts = [math.floor(level * n_pixels + 1e-9) for level in levels]  # 0.7 * 90 is 62.999...
    if (n_pixels if order == "morf" else 0) in counts:
        raise ValueError(
            f"With order={order!r}, one of the levels {levels} removes all {n_pixels} pixels, "
            "which leaves nothing to impute from. Leave it out."
        )
    return counts
