"""With a few groups, the fast presets ask about every mask, and nothing is left to estimate.

Each group's effect is then its Shapley value (Shapley, 1953) for the target's log-odds: what it
adds to the groups before it, averaged over every order in which they could be uncovered.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from captum_common.warnings import NoSignalWarning

from .cells import Grid, Segments
from .estimators.jackknife import FEWEST_MAPS
from .presets import Preset
from .samplers.oracle import Oracle
from .samples import Estimate, Samples, Trace
from .settings import Settings

_ROUNDING = 1e-5  # of the log-odds' range
_NOTHING_COUNTS = NoSignalWarning(
    "On balance, no group of feature_mask speaks for the target, so the map is zero. "
    "signed=True shows what speaks against it."
)


def exact_if_affordable(preset: Preset, cells: Grid | Segments) -> Preset:
    """Return the preset for these cells. A paper preset always samples, as it was published."""
    if not isinstance(cells, Segments) or preset.is_paper:
        return preset
    # The whole image and the bare baseline are among the fixed queries.
    n_queries = 2**cells.n_cells - 2 + preset.fixed_queries + preset.fit_queries
    if n_queries > preset.n_samples:
        return preset
    return replace(preset, sampler=every_mask, estimator=shapley_map)


def every_mask(oracle: Oracle, cells: Segments, settings: Settings) -> list[Samples]:
    """Ask about all the masks in one step. Mask number m keeps the groups of m's binary digits."""
    masks = _all_masks(cells.n_cells).to(oracle.device).expand(len(oracle.generators), -1, -1)
    reading = oracle.ask(cells, masks).map(lambda part: part[:, None])
    every = torch.ones(len(masks), 1, masks.shape[1], dtype=torch.bool)
    return [
        Samples.of_trace(cells, Trace(masks[:, None], reading, every, every, masks[:, None], 0))
    ]


def shapley_map(stages: Sequence[Samples], settings: Settings) -> list[Estimate]:
    """Return for each example a mask that is in proportion to the groups' effects."""
    cells, reading = stages[0].cells, stages[0].reading
    assert isinstance(cells, Segments)
    estimates = []
    for log_odds in reading.log_odds:
        effects = shapley_values(log_odds)
        effects[effects.abs() < _ROUNDING * (log_odds.max() - log_odds.min())] = 0
        relevance = effects.abs() if reading.two_sided or settings.opposition else effects.relu()
        kept = relevance / relevance.max().clamp(min=1e-300)
        maps, signed = (
            cells.as_maps(torch.stack([kept, effects])).to(stages[0].masks.device).split(1)
        )
        doubts = () if relevance.any() else (_NOTHING_COUNTS,)
        estimates.append(Estimate(maps.expand(FEWEST_MAPS, -1, -1), signed, doubts, is_exact=True))
    return estimates


def shapley_values(scores: Tensor) -> Tensor:
    """Return a value for each group, from the scores of the masks in `every_mask`'s order."""
    n_groups = len(scores).bit_length() - 1
    masks = _all_masks(n_groups)
    # The chance that one given set of so many others comes before a group, in a random order.
    chances = scores.new_tensor(
        [1 / (n_groups * math.comb(n_groups - 1, n)) for n in range(n_groups)]
    )
    sizes = masks.sum(1)
    gains = ((scores[own] - scores[~own]) * chances[sizes[~own]] for own in masks.T)
    return torch.stack([gain.sum() for gain in gains])


def _all_masks(n_groups: int) -> Tensor:
    return (torch.arange(2**n_groups)[:, None] >> torch.arange(n_groups)) % 2 == 1
