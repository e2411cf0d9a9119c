"""The presets of the MHE family. A paper preset's values never change; a fast one's may improve.

A preset is a sampler, an estimator and their numbers. The sampler chooses masks: its chains start
from the whole image, propose a mask, and move to it by the Metropolis-Hastings rule. The estimator
turns the masks and the model's answers into a map. A keyword that a preset leaves out is an error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .estimators.regression import regression_map
from .estimators.weighted import weighted_sum
from .samplers import paper, rounds
from .samples import Estimator, Samples
from .settings import Settings


@dataclass(frozen=True, kw_only=True)
class Preset(Settings):
    sampler: Callable[..., list[Samples]]  # (oracle, cells, settings) -> the samples of each stage
    estimator: Estimator  # (stages, settings) -> each example's map

    @property
    def is_paper(self) -> bool:
        return self.estimator is weighted_sum


# The chains favour masks that move the prediction by less than epsilon.
_NEAR: dict[str, Any] = {"epsilon": 0.1, "distance": None}
# The map is the sum of the accepted masks, each weighted by its confidence.
_paper = partial(
    Preset,
    estimator=weighted_sum,
    n_samples=4000,
    n_chains=8,
    n_proposals=1,
    beta=0.1,
    burn_in=None,
    proposal="flip",
)
# The chains cut their masks from smooth noise, guided by the map so far, in ten wide rounds. The
# map is a regression of the log-odds on every mask, accepted or not. `Settings` explains the rest.
_fast = partial(
    Preset,
    estimator=regression_map,
    n_samples=512,
    grid_size=8,
    n_chains=None,  # a tenth of the queries
    n_proposals=1,
    lengths=(0.56, 0.56),
    guidance=(0.5, 0.8),
    carry=0.4,
    threshold=(0.35, 1.2),
)
# Evidence against the class stays in the map, and the map is fitted to the confidence.
_faithful = partial(
    _fast,
    sampler=rounds.near_prediction,
    opposition=True,
    fit=True,
    **_NEAR,
)

MHE_PRESETS = {
    "fast": _faithful(),
    "paper": _paper(sampler=paper.algorithm_1, grid_size=8, **_NEAR, compact=True),
}
MHE_E_PRESETS = {
    "fast": _fast(sampler=rounds.high_confidence),
    "paper": _paper(sampler=paper.algorithm_2, grid_size=8),
}
MHE_PRO_PRESETS = {
    "fast": _faithful(
        n_samples=1024,
        grid_size=12,
        n_stages=3,
        lengths=(1.0, 0.6),
        scales=((0.45, 1.0), (1.2, 0.4), (3.0, 0.15)),
    ),
    "paper": _paper(sampler=paper.algorithm_3, grid_size=11, n_stages=4, **_NEAR, compact=True),
}
