"""What the fast rounds have learnt so far, and how it shapes the next masks."""

import math

import torch
from torch import Tensor

from captum_common.score.readings import Reading

from ..cells import Grid, Segments
from ..design import FeatureTable, centred_response
from ..lattice import Basis
from ..ridge import Ridge
from ..settings import Settings
from .oracle import Oracle

_PENALTY = 6.0
_GAIN = 1.2  # how far a share moves, in normal scores, when every mask passes rather than none
_FIRST_SHIFT = (-0.5, 0.3)  # with a guide, less suffices, and more is needed without it
_FARTHEST = 1.8  # shares lie between 4% and 96%
_JITTER = 1.5  # masks differ in size, or an effect of all places alike would be invisible


class Guide:
    """A slot is a target and a side: slot 2t adds target t's map, and slot 2t + 1 subtracts it."""

    def __init__(self, oracle: Oracle, lattice: Grid | Segments, settings: Settings) -> None:
        clean, blank = oracle.clean.kept, oracle.blank.kept
        if oracle.clean.two_sided:  # where causes cancel, the blank image loses nothing
            blank = blank.clamp(max=0.5)
        self.n_slots = 2 * clean.shape[1]
        self._basis, self._strengths = Basis(lattice, settings.scales), settings.guidance
        self._halfway, self._falls = (clean + blank) / 2, clean >= blank
        self._shares = clean.new_zeros(len(clean), self.n_slots)  # as normal scores
        self._fields = clean.new_zeros(*self._shares.shape, lattice.n_cells, device=oracle.device)
        self._strength = 0.0
        self._table = FeatureTable(self._basis, settings.n_samples)
        self._log_odds = self._groups = torch.zeros(0)

    def cut(self, noise: Tensor, slots: Tensor) -> Tensor:
        """Masks, (examples, n, points), from smooth noise of that shape."""
        field = self._strength * self._fields[:, slots] + math.sqrt(1 - self._strength**2) * noise
        n_points = field.shape[-1]
        share = torch.special.ndtr(
            self._shares[:, slots].to(noise.device) + _JITTER * noise.mean(-1)
        )
        n_hidden = ((1 - share) * n_points).round().clamp(1, n_points - 1).long()
        return field >= field.sort(-1).values.gather(-1, n_hidden[..., None])

    def learn(self, masks: Tensor, reading: Reading, groups: Tensor, progress: float) -> None:
        """From one round. `progress` runs from 0 to 1, and strengthens the guide."""
        slots = groups % self.n_slots
        passed = (reading.kept > self._halfway[:, None]) == self._falls[:, None]
        own = passed[:, torch.arange(len(slots)), slots // 2].to(self._shares) - 0.5
        members = (slots[:, None] == torch.arange(self.n_slots)).to(own)
        self._shares -= _GAIN * (own @ members) / members.sum(0).clamp(min=1)
        if not self._strength:
            self._shares += own.new_tensor(_FIRST_SHIFT).repeat(self.n_slots // 2)
        self._shares.clamp_(-_FARTHEST, _FARTHEST)

        self._table.add(self._basis.lattice, masks, groups)
        self._log_odds = torch.cat([self._log_odds, reading.log_odds], 1)
        self._groups = torch.cat([self._groups, groups])
        ridge = Ridge(self._table.rows)
        response = centred_response(self._log_odds, self._groups).to(masks.device)
        effects = self._basis.effects(ridge.solve(ridge.factor(_PENALTY), response).mT)
        effects = effects.abs() if reading.two_sided else effects
        fields = _standardised((1.5 * _standardised(effects)).asinh())  # no one peak may rule
        self._fields = torch.stack([fields, -fields], 2).flatten(1, 2)
        first, last = self._strengths
        self._strength = first + progress * (last - first)


def _standardised(values: Tensor) -> Tensor:
    centred = values - values.mean(-1, keepdim=True)
    return centred / centred.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-150)
