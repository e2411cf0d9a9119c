"""`preset="fast"`: chains that seek the edge of the model's decision, and a regression on every
mask that they tried. These values may improve between releases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import logsigmoid

from captum_common.maps import min_max, per_map

from . import log_targets
from .evidence import Queries, jackknife_error
from .layouts import Grid, GridSize, Segments, ShiftedGrid, coarse_to_fine
from .metropolis import Kernel, Transition
from .proposals import AdaptiveRedraws
from .scorer import MaskScorer, Stage
from .settings import Settings, Warn

_ACCEPTANCE = 0.3
_SIGNIFICANCE = 2.5  # standard errors, beyond which a negative effect counts as evidence against
_STEEPNESS = 3.0  # a place without any effect keeps sigmoid(-3), 5%
_LINEAR_SHARE = 0.15  # keeps the peaks apart where the sigmoid saturates


@dataclass(frozen=True, kw_only=True)
class Fast(Settings):
    n_samples: int = 512
    grid_size: GridSize = 8

    USES_REJECTED_MASKS: ClassVar[bool] = True
    THRESHOLD: ClassVar[float] = 0.4  # the effect that is half kept, relative to the effects' RMS

    def run(self, scorer: MaskScorer, cells: Grid | Segments, kernel: Kernel, of: int = 1) -> Stage:
        """One stage, out of so many."""
        layout = ShiftedGrid(cells, self.n_chains) if isinstance(cells, Grid) else cells
        return scorer.run(layout, kernel, keep_adapting=True, **self.schedule(of))

    def maps(self, stages: Sequence[Queries], effects: Tensor, warn: Warn) -> Tensor:
        """A soft mask that keeps the places that matter whole, and ranks as their effects do."""
        scale = effects.flatten(1).square().mean(1).sqrt().clamp(min=1e-300)
        relevance = self.relevance(effects) / per_map(scale, effects)
        kept = (_STEEPNESS * (relevance / self.THRESHOLD - 1)).sigmoid()
        return kept.lerp(min_max(relevance), _LINEAR_SHARE)

    def relevance(self, effects: Tensor) -> Tensor:
        return effects


@dataclass(frozen=True, kw_only=True)
class FastMHEe(Fast):
    LENGTH_SCALE: ClassVar[float] = 0.75
    NOISE: ClassVar[float] = 2.0

    def sample(self, scorer: MaskScorer, cells: Grid | Segments) -> list[Stage]:
        half = logsigmoid(scorer.clean_log_odds) - math.log(2)

        def keeps_half_the_confidence(transition: Transition) -> Tensor:
            return log_targets.confidence(transition.proposed) > half

        proposal = AdaptiveRedraws(len(scorer.examples), keeps_half_the_confidence, share=0.5)
        return [self.run(scorer, cells, Kernel(proposal, log_targets.confidence))]


@dataclass(frozen=True, kw_only=True)
class FastMHE(Fast):
    epsilon: float = 0.1
    distance: str | None = None
    fit: bool = True

    LENGTH_SCALE: ClassVar[float] = 0.6
    NOISE: ClassVar[float] = 1.5

    @property
    def fit_queries(self) -> int:
        return min(12, self.n_samples // 8) if self.fit else 0

    def sample(self, scorer: MaskScorer, cells: Grid | Segments) -> list[Stage]:
        return [self.run(scorer, cells, self.kernel(scorer))]

    def kernel(self, scorer: MaskScorer) -> Kernel:
        def passed(transition: Transition) -> Tensor:
            return transition.accepted | ~transition.fresh  # staying put is no failure

        proposal = AdaptiveRedraws(len(scorer.examples), passed, _ACCEPTANCE)
        return Kernel(proposal, log_targets.near_prediction(self.epsilon))

    def relevance(self, effects: Tensor) -> Tensor:
        """The confidence depends on evidence against too, so what stands out of the noise is
        folded back up. Plain absolute values would lift the noise as well, and rank worse."""
        noise = _SIGNIFICANCE * jackknife_error(effects).mean()
        return (effects + noise).abs() - noise


@dataclass(frozen=True, kw_only=True)
class FastMHEPro(FastMHE):
    n_samples: int = 1024
    grid_size: GridSize = 10
    n_stages: int = 3

    THRESHOLD: ClassVar[float] = 0.3
    LENGTH_SCALE: ClassVar[float] = 0.8
    NOISE: ClassVar[float] = 2.0

    def sample(self, scorer: MaskScorer, cells: Grid | Segments) -> list[Stage]:
        """Each stage starts from the density that the last one learnt, and all are regressed on."""
        kernel = self.kernel(scorer)
        grids = coarse_to_fine(cells, self.n_stages, coarsest=0.7)  # 7, 8, 10
        return [self.run(scorer, grid, kernel, of=self.n_stages) for grid in grids]
