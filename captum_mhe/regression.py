"""The effect of each place on the target's log-odds, from accepted and rejected masks alike."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .basis import Basis
from .evidence import Queries, fold_weights

_LINEAR_RANGE = 2.0  # log-odds beyond this count less: the confidence hardly moves there
_ROWS_AT_ONCE = 1024


def signed_effects(stages: Sequence[Queries], basis: Basis, n_folds: int, noise: float) -> Tensor:
    """A ridge regression's effects, painted, once for each row of `fold_weights`.

    `noise` is the variance that is left unexplained, relative to what the prior expects.
    """
    centre = torch.cat([_response(queries) for queries in stages]).mean()
    sums: dict[int, Tensor] = {}
    for fold, rows in _design(stages, basis, centre):
        sums[fold] = sums.get(fold, 0) + rows.T @ rows
    empty = torch.zeros_like(next(iter(sums.values())))
    per_fold = torch.stack([sums.get(fold, empty) for fold in range(n_folds)])
    solutions = [_solve(torch.tensordot(w, per_fold, dims=1), noise) for w in fold_weights(n_folds)]
    return basis.paint(torch.stack(solutions))


def _response(queries: Queries) -> Tensor:
    return torch.asinh(queries.log_odds / _LINEAR_RANGE)


def _design(
    stages: Sequence[Queries], basis: Basis, centre: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """Chunks of rows [1, response, features], with their fold."""
    for queries in stages:
        response = _response(queries) - centre
        for chain in queries.chains.unique().tolist():
            features = basis.cell_features(queries.layout, chain)
            for fold in queries.folds[queries.chains == chain].unique().tolist():
                chosen = ((queries.chains == chain) & (queries.folds == fold)).nonzero()[:, 0]
                for rows in chosen.split(_ROWS_AT_ONCE):
                    columns = torch.ones(len(rows)), response[rows]
                    yield (
                        fold,
                        torch.column_stack([*columns, queries.masks[rows].double() @ features]),
                    )


def _solve(moments: Tensor, noise: float) -> Tensor:
    count, totals = moments[0, 0].clamp(min=1), moments[0, 1:]
    centred = moments[1:, 1:] - totals.outer(totals) / count
    gram, with_response = centred[1:, 1:], centred[1:, 0]
    ridge = noise * gram.trace() / count + 1e-9 * moments.trace() + 1e-30
    factor = torch.linalg.cholesky(gram + ridge * torch.eye(len(gram)))
    return torch.cholesky_solve(with_response[:, None], factor)[:, 0]
