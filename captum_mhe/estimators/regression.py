"""The effect of each place on the target's log-odds, from accepted and rejected masks alike.

It sees masks and readings, and never a pixel: two photos with the same readings get the same map.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from captum_common.maps import min_max
from captum_common.warnings import NoSignalWarning

from ..cells import Grid, Segments
from ..design import FeatureTable, centred_response
from ..lattice import Basis, lattice_of
from ..ridge import Ridge
from ..samples import Estimate, Samples
from ..settings import Settings
from .jackknife import MOST_FOLDS, fold_weights, jackknife_error

_PENALTIES = (0.02, 0.1, 0.5, 2.0)
_CAUTION = 3.0  # a map ranks better when it is smoother than the likeliest one
_SIGNIFICANCE = 3.5  # standard errors, beyond which a negative effect counts as evidence against
_RISE = 3.0  # it counts in full from 1.5 times that
_CLEAR = 3.0  # standard errors, at which an effect is half kept
_STEEPNESS = (4.0, 10.0)  # a place without any effect keeps at most sigmoid(-4), 2%
_LINEAR_SHARE = 0.05  # keeps the peaks apart where the sigmoid saturates
_PEAK_SHARE = 0.15  # beside one small cause, the rest is noise however it compares with the mean
_EVEN = 0.25  # effects whose spread is under this share of their mean
EVERYWHERE_ALIKE = NoSignalWarning(
    "Every place matters about as much as any other, so the map is flat. The model reads the "
    "image as a whole, such as its mean colour."
)


def regression_map(stages: Sequence[Samples], settings: Settings) -> list[Estimate]:
    """A soft mask that keeps the places that matter whole, and ranks as their effects do."""
    maps = signed_effects(stages, settings)
    relevance = effects = maps.flatten(2)  # (replicates, examples, places)
    error = jackknife_error(effects).mean(1, keepdim=True)
    if stages[-1].reading.two_sided:
        relevance = effects.abs()
    elif settings.opposition:  # plain absolute values would lift the noise as well, and rank worse
        # Once some opposition is beyond doubt, its fainter rim needs less proof.
        bar = 2.5 * _SIGNIFICANCE * error + effects[0].amin(1, keepdim=True)
        against = _RISE * (-effects - bar.clamp(error, _SIGNIFICANCE * error))
        relevance = torch.maximum(effects, torch.minimum(-effects, against))
    # What stands clear of the noise is kept, however weak, so that sure opposition stays whole.
    usual, peak = relevance.square().mean(2, keepdim=True).sqrt(), relevance.amax(2, keepdim=True)
    clear = (_CLEAR * error).clamp(*(share * usual for share in settings.threshold))
    half_kept = torch.maximum(clear, _PEAK_SHARE * peak).clamp(min=1e-300)
    steepness = (1.7 * half_kept[0] / error).clamp(*_STEEPNESS)  # as the normal distribution rises
    ranked = min_max(relevance.flatten(0, 1)).view_as(relevance)
    kept = (steepness * (relevance / half_kept - 1)).sigmoid() * (1 - _LINEAR_SHARE * (1 - ranked))
    even = effects[0].std(1) < _EVEN * effects[0].mean(1).abs()  # scaling it would draw the noise
    kept = kept.masked_fill(even[:, None], 1).view_as(maps)
    return [
        Estimate(kept[:, example], maps[:1, example], (EVERYWHERE_ALIKE,) * is_even)
        for example, is_even in enumerate(even.tolist())
    ]


def signed_effects(stages: Sequence[Samples], settings: Settings) -> Tensor:
    """A Gaussian-process regression's effects, once for each row of `fold_weights`.

    Those rows lead, and then come the examples, if the samples have that axis.
    """
    last = stages[-1].cells
    assert isinstance(last, Grid | Segments)
    basis = Basis(lattice_of(last), settings.scales)
    groups = [
        torch.full(stage.masks.shape[-2:-1], index) if stage.groups is None else stage.groups
        for index, stage in enumerate(stages)
    ]
    table = FeatureTable(basis, sum(map(len, groups)))
    for stage, own in zip(stages, groups, strict=True):
        if len(own):
            table.add(stage.cells, stage.masks, own)
    features = table.rows
    log_odds = torch.cat([stage.reading.log_odds for stage in stages], -1)[..., None]
    response, ridge = centred_response(log_odds, torch.cat(groups)).to(features), Ridge(features)
    factor = ridge.factor(_CAUTION * ridge.likeliest(response, _PENALTIES))
    coefficients = ridge.solve(factor, response)

    # What a fold adds is, to first order, the solution for its own residuals. So one factorisation
    # gives every replicate.
    folds = torch.cat([_folds(stage) for stage in stages])[:, None] == torch.arange(MOST_FOLDS)
    pulls = ridge.solve(factor, folds.to(features) * (response - features @ coefficients))
    weights = fold_weights(MOST_FOLDS).to(features)
    replicates = coefficients.mT + (weights / weights.mean(1, keepdim=True) - 1) @ pulls.mT
    effects = basis.effects(replicates).movedim(-2, 0)
    return basis.lattice.as_maps(effects.flatten(0, -2)).unflatten(0, effects.shape[:-1])


def _folds(samples: Samples) -> Tensor:
    """Neighbouring chains look at opposite sides of the guide, so a fold takes them in pairs."""
    trace = samples.trace if samples.masks.ndim == 2 else samples.trace.of(0)  # all are alike
    by_chain = trace.visited.shape[-2] >= 2 * MOST_FOLDS
    units = trace.chains[trace.fresh] if by_chain else torch.arange(samples.masks.shape[-2])
    return units // 2 % MOST_FOLDS
