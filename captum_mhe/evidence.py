"""One example's queries, gathered from its stages, and split into folds for the jackknife."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layouts import Layout
from .scorer import Stage

HALVES, LEFT_OUT = slice(1, 3), slice(3, None)  # rows of `fold_weights`
_MOST_FOLDS = 8
_FEWEST_CHAINS_AS_FOLDS = 4


class Queries(NamedTuple):
    """The proposals of one stage that the model scored."""

    layout: Layout
    masks: Tensor  # (n, cells)
    log_odds: Tensor  # (n,), of one class
    distance: Tensor
    recorded: Tensor  # accepted after burn-in
    chains: Tensor
    folds: Tensor


def count_folds(n_chains: int) -> int:
    return min(n_chains, _MOST_FOLDS) if n_chains >= _FEWEST_CHAINS_AS_FOLDS else _MOST_FOLDS


def gather_queries(stages: Sequence[Stage], member: int, column: int) -> list[Queries]:
    """Chains make the folds, being independent; with too few, stretches of time stand in."""
    gathered = []
    for layout, traces in stages:
        trace = traces.of(member)
        n_steps, n_chains = trace.visited.shape[:2]
        folds = trace.chains % _MOST_FOLDS
        if n_chains < _FEWEST_CHAINS_AS_FOLDS:
            folds = (torch.arange(n_steps) * _MOST_FOLDS // n_steps)[:, None].expand_as(folds)
        log_odds = trace.log_odds[..., column]
        parts = (trace.masks, log_odds, trace.distance, trace.recorded, trace.chains, folds)
        gathered.append(Queries(layout, *(part[trace.fresh] for part in parts)))
    return gathered


def fold_weights(n_folds: int) -> Tensor:
    """(3 + folds, folds): all the folds, two halves of them, and all but one in turn."""
    even = torch.arange(n_folds) % 2 == 0
    rows = [torch.ones(n_folds), even.float(), (~even).float(), *(1 - torch.eye(n_folds))]
    return torch.stack(rows).double()


def count_replicated_folds(replicates: Tensor) -> int:
    return len(replicates[LEFT_OUT])


def jackknife_error(replicates: Tensor) -> Tensor:
    """The standard error of the first row of `fold_weights`, from those that leave one out."""
    left_out = replicates[LEFT_OUT]
    return ((left_out - left_out.mean(0)).square().mean(0) * (len(left_out) - 1)).sqrt()
