"""The paper's estimator."""

from collections.abc import Sequence

from captum_common.warnings import FaithfulWarning, NoisyMapWarning

from ..cells import Grid, Segments
from ..samples import Estimate, Samples, one_by_one
from ..settings import Settings
from .diagnostics import POOR_MIXING, mixes_poorly
from .jackknife import fold_weights, folds_of
from .regression import signed_effects

_FALLBACK_SHARE = 0.1
NOTHING_RECORDED = NoisyMapWarning(
    "The chains recorded no mask, so the map is made of the proposals that came closest. Raise "
    "epsilon or n_samples, or use preset='fast', which learns from rejected masks too."
)
EVEN_WEIGHTS = NoisyMapWarning(
    "The confidence hardly varies over the recorded masks, so the map is mostly noise. Use "
    "preset='fast', which samples where the model is sensitive."
)


@one_by_one
def weighted_sum(stages: Sequence[Samples], settings: Settings) -> Estimate:
    """The sum of the last stage's recorded masks, each weighted by its confidence."""
    last = stages[-1]
    doubts: list[FaithfulWarning] = []
    chosen, distance = last.trace.recorded[last.trace.fresh], last.reading.distance
    if not chosen.any():
        doubts.append(NOTHING_RECORDED)
        chosen = distance <= distance.quantile(_FALLBACK_SHARE)
    log_confidence = last.reading.merit[chosen]
    weights = (log_confidence - log_confidence.max()).exp()  # a confidence may underflow
    if weights.min() > 0.99:
        doubts.append(EVEN_WEIGHTS)
    if mixes_poorly([stage.trace for stage in stages]):
        doubts.append(POOR_MIXING)
    folds = fold_weights(last.trace.visited.shape[1])[:, folds_of(last.trace)[chosen]]
    sums = (folds * weights) @ last.masks[chosen].double()
    assert isinstance(last.cells, Grid | Segments)
    maps = last.cells.as_maps(sums)
    return Estimate(maps, signed_effects(stages, settings)[:1], tuple(doubts))
