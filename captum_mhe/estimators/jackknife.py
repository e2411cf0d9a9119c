"""Splitting chains into folds, whose maps show how far the map of them all may be off."""

import torch
from torch import Tensor

from ..samples import Trace

HALVES, LEFT_OUT = slice(1, 3), slice(3, None)  # rows of `fold_weights`
FEWEST_MAPS = 5  # the whole, two halves, and two with a fold left out
MOST_FOLDS = 8
_FEWEST_CHAINS_AS_FOLDS = 4


def folds_of(trace: Trace) -> Tensor:
    """Each query's fold. Chains make them, being independent; with too few, stretches of time."""
    n_steps, n_chains = trace.visited.shape[:2]
    folds = trace.chains % MOST_FOLDS
    if n_chains < _FEWEST_CHAINS_AS_FOLDS:
        folds = (torch.arange(n_steps) * MOST_FOLDS // n_steps)[:, None].expand_as(folds)
    return folds[trace.fresh]


def fold_weights(n_chains: int) -> Tensor:
    """(3 + folds, folds): all the folds, two halves of them, and all but one in turn."""
    n_folds = min(n_chains, MOST_FOLDS) if n_chains >= _FEWEST_CHAINS_AS_FOLDS else MOST_FOLDS
    even = torch.arange(n_folds) % 2 == 0
    rows = [torch.ones(n_folds), even.float(), (~even).float(), *(1 - torch.eye(n_folds))]
    return torch.stack(rows).double()


def jackknife_error(replicates: Tensor) -> Tensor:
    """The standard error of the first row of `fold_weights`, from those that leave one out."""
    left_out = replicates[LEFT_OUT]
    return ((left_out - left_out.mean(0)).square().mean(0) * (len(left_out) - 1)).sqrt()
