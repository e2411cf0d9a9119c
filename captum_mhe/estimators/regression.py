"""The effect of each place on the target's log-odds, from accepted and rejected masks alike."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from captum_common.maps import min_max, per_map

from ..cells import Grid, Segments, ShiftedGrid
from ..samples import Estimate, Samples
from ..settings import Settings
from .basis import Basis, SegmentBasis, SmoothBasis
from .jackknife import fold_weights, folds_of, jackknife_error

_LINEAR_RANGE = 2.0  # log-odds beyond this count less: the confidence hardly moves there
_ROWS_AT_ONCE = 1024
_SIGNIFICANCE = 2.5  # standard errors, beyond which a negative effect counts as evidence against
_STEEPNESS = 3.0  # a place without any effect keeps sigmoid(-3), 5%
_LINEAR_SHARE = 0.15  # keeps the peaks apart where the sigmoid saturates


def regression_map(stages: Sequence[Samples], settings: Settings, opposition: bool) -> Estimate:
    """A soft mask that keeps the places that matter whole, and ranks as their effects do."""
    relevance = effects = signed_effects(stages, settings)
    if opposition:  # plain absolute values would lift the noise as well, and rank worse
        noise = _SIGNIFICANCE * jackknife_error(effects).mean()
        relevance = (effects + noise).abs() - noise
    scale = effects.flatten(1).square().mean(1).sqrt().clamp(min=1e-300)
    relevance = relevance / per_map(scale, effects)
    kept = (_STEEPNESS * (relevance / settings.threshold - 1)).sigmoid()
    return Estimate(kept.lerp(min_max(relevance), _LINEAR_SHARE), effects[:1])


def signed_effects(stages: Sequence[Samples], settings: Settings) -> Tensor:
    """A ridge regression's effects, painted, once for each row of `fold_weights`."""
    basis, weights = _basis(stages[len(stages) // 2], settings), fold_weights(settings.n_chains)
    centre = torch.cat([_response(samples) for samples in stages]).mean()
    sums: dict[int, Tensor] = {}
    for fold, rows in _design(stages, basis, centre):
        sums[fold] = sums.get(fold, 0) + rows.T @ rows
    empty = torch.zeros_like(next(iter(sums.values())))
    per_fold = torch.stack([sums.get(fold, empty) for fold in range(weights.shape[1])])
    solutions = [_solve(torch.tensordot(w, per_fold, dims=1), settings.noise) for w in weights]
    return basis.paint(torch.stack(solutions))


def _basis(samples: Samples, settings: Settings) -> Basis:
    if isinstance(samples.cells, Segments):
        return SegmentBasis(samples.cells)
    grid = samples.cells.grid if isinstance(samples.cells, ShiftedGrid) else samples.cells
    assert isinstance(grid, Grid)
    assert samples.contrast is not None
    return SmoothBasis(grid, samples.contrast, settings.length_scale)


def _response(samples: Samples) -> Tensor:
    return torch.asinh(samples.reading.log_odds / _LINEAR_RANGE)


def _design(
    stages: Sequence[Samples], basis: Basis, centre: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """Chunks of rows [1, response, features], with their fold."""
    for samples in stages:
        response, trace = _response(samples) - centre, samples.trace
        chains, folds = trace.chains[trace.fresh], folds_of(trace)
        for chain in chains.unique().tolist():
            features = basis.cell_features(samples.cells, chain)
            for fold in folds[chains == chain].unique().tolist():
                for rows in (
                    ((chains == chain) & (folds == fold)).nonzero()[:, 0].split(_ROWS_AT_ONCE)
                ):
                    columns = torch.ones(len(rows)), response[rows]
                    yield (
                        fold,
                        torch.column_stack([*columns, samples.masks[rows].double() @ features]),
                    )


def _solve(moments: Tensor, noise: float) -> Tensor:
    count, totals = moments[0, 0].clamp(min=1), moments[0, 1:]
    centred = moments[1:, 1:] - totals.outer(totals) / count
    gram, with_response = centred[1:, 1:], centred[1:, 0]
    ridge = noise * gram.trace() / count + 1e-9 * moments.trace() + 1e-30
    factor = torch.linalg.cholesky(gram + ridge * torch.eye(len(gram)))
    return torch.cholesky_solve(with_response[:, None], factor)[:, 0]
