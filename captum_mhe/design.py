"""From masks and readings to the rows of a regression."""

import numpy as np
import torch
from torch import Tensor

from .cells import Cells
from .lattice import Basis

_ROWS_AT_ONCE = 512
_QUIET = 0.05  # a group whose spread is far below this share of the others' is not blown up


class FeatureTable:
    """Rows of features, each less the mean of its group.

    A group is the masks that were drawn under one guide. Only the differences within a group are
    chance, and count. Between groups they are the guide's doing, which would confirm itself.
    The table is filled in place, since with many queries it is most of the memory.
    """

    def __init__(self, basis: Basis, most_rows: int) -> None:
        self._basis, self._most_rows = basis, most_rows
        self._room = self.rows = torch.zeros(0, 0)  # (..., n, features)

    def add(self, cells: Cells, masks: Tensor, groups: Tensor) -> None:
        if not (start := self.rows.shape[-2]):
            first = self._basis.features(cells, masks[..., :1, :].double())
            self._room = first.new_empty((*masks.shape[:-2], self._most_rows, first.shape[-1]))
        self.rows = self._room[..., : start + len(groups), :]
        chunks = (added := self.rows[..., start:, :]).split(_ROWS_AT_ONCE, -2)
        for chunk, own in zip(chunks, masks.split(_ROWS_AT_ONCE, -2), strict=True):
            chunk.copy_(self._basis.features(cells, own.double()))
        members, means = _members_and_means(added, groups)
        for chunk, own in zip(chunks, members.split(_ROWS_AT_ONCE), strict=True):
            chunk.sub_(own @ means)


def centred_response(log_odds: Tensor, groups: Tensor) -> Tensor:
    """(..., n, targets), likewise. Loud groups are damped, so that quiet ones are heard too."""
    centred = log_odds - _group_means(log_odds, groups)
    overall = centred.square().mean(-2, keepdim=True).sqrt().clamp(min=1e-150)
    own = _group_means(centred.square(), groups).sqrt()
    return centred / overall / (own / overall + _QUIET).sqrt()


def _group_means(values: Tensor, groups: Tensor) -> Tensor:
    return torch.matmul(*_members_and_means(values, groups))


def _members_and_means(values: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    members = (groups == torch.from_numpy(np.unique(groups))[:, None]).to(values)
    return members.T, (members / members.sum(1, keepdim=True)) @ values
