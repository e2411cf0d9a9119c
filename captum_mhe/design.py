"""From masks and readings to the rows of a regression."""

import torch
from torch import Tensor

from .cells import Cells
from .lattice import Basis

_ROWS_AT_ONCE = 1024
_QUIET = 0.05  # a group whose spread is far below this share of the others' is not blown up


def centred_features(basis: Basis, cells: Cells, masks: Tensor, groups: Tensor) -> Tensor:
    """(..., n, features), each row less the mean of its group.

    A group is the masks that were drawn under one guide. Only the differences within a group are
    chance, and count. Between groups they are the guide's doing, which would confirm itself.
    """
    chunks = masks.split(_ROWS_AT_ONCE, -2)
    features = torch.cat([basis.features(cells, chunk.double()) for chunk in chunks], -2)
    return features.sub_(_group_means(features, groups))


def centred_response(log_odds: Tensor, groups: Tensor) -> Tensor:
    """(..., n, targets), likewise. Loud groups are damped, so that quiet ones are heard too."""
    centred = log_odds - _group_means(log_odds, groups)
    overall = centred.square().mean(-2, keepdim=True).sqrt().clamp(min=1e-150)
    own = _group_means(centred.square(), groups).sqrt()
    return centred / overall / (own / overall + _QUIET).sqrt()


def _group_means(values: Tensor, groups: Tensor) -> Tensor:
    members = (groups == groups.unique()[:, None]).to(values)
    return members.T @ ((members / members.sum(1, keepdim=True)) @ values)
