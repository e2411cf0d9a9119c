"""`preset="paper"`: the samplers of Algorithms 1 to 3. These values never change."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from captum_common.maps import is_constant, min_max, resize

from .evidence import Queries, count_replicated_folds, fold_weights
from .layouts import Grid, GridSize, Segments, coarse_to_fine
from .log_targets import confidence, near_prediction, needless_growth
from .metropolis import Kernel, Proposal
from .proposals import DistanceFlips, FixedFlips, PriorRedraws
from .scorer import MaskScorer, Stage
from .settings import Settings, Warn

PRIOR_RANGE = (0.1, 0.9)
_FALLBACK_SHARE = 0.1
NOTHING_RECORDED = (
    "The chains recorded no mask, so the map is made of the proposals that came closest. Raise "
    "epsilon or n_samples, or use preset='fast', which learns from rejected masks too."
)
EVEN_WEIGHTS = (
    "The confidence hardly varies over the recorded masks, so the map is mostly noise. Use "
    "preset='fast', which samples where the model is sensitive."
)


@dataclass(frozen=True, kw_only=True)
class Paper(Settings):
    n_samples: int = 4000
    grid_size: GridSize = 8
    burn_in: int | None = None
    beta: float = 0.1
    proposal: str = "flip"

    def maps(self, stages: Sequence[Queries], effects: Tensor, warn: Warn) -> Tensor:
        """The sum of the last stage's recorded masks, each weighted by its confidence."""
        last = stages[-1]
        chosen = last.recorded
        if not chosen.any():
            warn(NOTHING_RECORDED)
            chosen = last.distance <= last.distance.quantile(_FALLBACK_SHARE)
        log_confidence = logsigmoid(last.log_odds[chosen])
        weights = (log_confidence - log_confidence.max()).exp()  # a confidence may underflow
        if weights.min() > 0.99:
            warn(EVEN_WEIGHTS)
        folds = fold_weights(count_replicated_folds(effects))[:, last.folds[chosen]]
        sums = (folds * weights) @ last.masks[chosen].double()
        if isinstance(last.layout, Grid):  # upsampling is linear, so it can wait for the sum
            return sums.view(-1, 1, *last.layout.shape)
        return last.layout.render(sums)


@dataclass(frozen=True, kw_only=True)
class PaperMHE(Paper):
    epsilon: float = 0.1
    distance: str | None = None
    compact: bool = True

    def sample(self, scorer: MaskScorer, cells: Grid | Segments) -> list[Stage]:
        return [scorer.run(cells, self.kernel(scorer, cells), **self.schedule())]

    def kernel(self, scorer: MaskScorer, cells: Grid | Segments) -> Kernel:
        proposal: Proposal = FixedFlips(0.5)
        if self.proposal == "flip":
            proposal = DistanceFlips(len(scorer.examples), cells.n_cells, self.beta)
        veto = needless_growth(self.epsilon) if self.compact else None
        return Kernel(proposal, near_prediction(self.epsilon), veto)


@dataclass(frozen=True, kw_only=True)
class PaperMHEe(Paper):
    def sample(self, scorer: MaskScorer, cells: Grid | Segments) -> list[Stage]:
        proposal = FixedFlips(self.beta if self.proposal == "flip" else 0.5)
        return [scorer.run(cells, Kernel(proposal, confidence), **self.schedule())]


@dataclass(frozen=True, kw_only=True)
class PaperMHEPro(PaperMHE):
    grid_size: GridSize = 11
    n_stages: int = 4

    def sample(self, scorer: MaskScorer, cells: Grid | Segments) -> list[Stage]:
        first, *later = coarse_to_fine(cells, self.n_stages, coarsest=5 / 11)  # 5, 7, 9, 11
        schedule = self.schedule(self.n_stages)
        stages = [scorer.run(first, self.kernel(scorer, first), **schedule)]
        prior = torch.full((len(scorer.examples), first.n_cells), 0.5, dtype=torch.float64)
        for coarse, fine in zip([first, *later], later, strict=False):
            prior = next_prior(stages[-1], prior, coarse, fine)
            kernel = Kernel(PriorRedraws(prior), near_prediction(self.epsilon))
            stages.append(scorer.run(fine, kernel, **schedule))
        return stages


def next_prior(
    stage: Stage, prior: Tensor, coarse: Grid | Segments, fine: Grid | Segments
) -> Tensor:
    """The stage's mean recorded mask on the finer grid; its own prior if that says nothing."""

    def refine(values: Tensor) -> Tensor:
        if isinstance(coarse, Grid) and isinstance(fine, Grid):
            return resize(values.view(-1, 1, *coarse.shape), fine.shape).flatten(1)
        return values

    counts = (stage.trace.masks & stage.trace.recorded[..., None]).sum((1, 2)).double()
    learnt = min_max(refine(counts)).clamp(*PRIOR_RANGE)
    return torch.where(is_constant(counts)[:, None], refine(prior), learnt)
