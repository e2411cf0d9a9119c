"""This module holds Algorithms 1 to 3 of the MHE paper (Mi, Pan and Li, CVPR 2026).

A chain's position is a mask of cells that are on or off. It starts from the whole input, and
proposes to flip some cells. The map is the sum of the accepted masks, weighted by the confidence.
A mask is *recorded* if it was accepted after the burn-in, and only those count.

docs/mhe.md lists where this code departs from the printed algorithms. The results of this module
must not change between releases.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from captum_common.features import Features
from captum_common.maps import is_constant, min_max
from captum_common.seeding import uniform
from captum_common.warnings import FaithfulWarning, NoisyMapWarning

from .diagnostics import POOR_MIXING, fold_weights, folds_of, mixes_poorly
from .metropolis import (
    Generators,
    Kernel,
    LogTarget,
    Proposal,
    State,
    Transition,
    log_confidence,
    run_chains,
)
from .presets import PaperPreset
from .samples import Estimate, Oracle, Samples

# A cell's prior chance of being on stays in this range, so that a stage can still change any cell.
PRIOR_RANGE = (0.1, 0.9)
# If no mask was recorded, the map is made of this share of the proposals: those that changed the
# model's output least.
_FALLBACK_SHARE = 0.1
_NOTHING_RECORDED = NoisyMapWarning(
    "The chains recorded no mask, so the map is made of the proposals that came closest. Raise "
    "epsilon or n_samples, or use preset='fast', which learns from rejected masks too."
)
_EVEN_WEIGHTS = NoisyMapWarning(
    "The confidence hardly varies over the recorded masks, so the map is mostly noise. Use "
    "preset='fast', which samples where the model is sensitive."
)


def sample_as_published(oracle: Oracle, features: Features, preset: PaperPreset) -> list[Samples]:
    """Run the algorithm that the preset stands for, and return the samples of each stage."""
    if preset.epsilon is None:
        return [_algorithm_2(oracle, features, preset)]
    return _algorithm_3(oracle, features, preset, preset.epsilon)


def _algorithm_1(
    oracle: Oracle, features: Features, preset: PaperPreset, epsilon: float
) -> Samples:
    """Run MHE, which flips cells and stays among the masks that keep the prediction."""
    proposal: Proposal
    if preset.proposal == "flip":
        proposal = DistanceFlips(oracle.n_examples, features.count, preset.beta)
    else:
        proposal = FixedFlips(0.5)
    veto = needless_growth(epsilon) if preset.compact else None
    return _run_stage(oracle, features, preset, Kernel(proposal, within_epsilon(epsilon), veto))


def _algorithm_2(oracle: Oracle, features: Features, preset: PaperPreset) -> Samples:
    """Run MHE-e, which flips cells and visits each mask in proportion to its confidence."""
    proposal = FixedFlips(preset.beta if preset.proposal == "flip" else 0.5)
    return _run_stage(oracle, features, preset, Kernel(proposal, log_confidence))


def _algorithm_3(
    oracle: Oracle, features: Features, preset: PaperPreset, epsilon: float
) -> list[Samples]:
    """Run MHE-pro, in which each stage's map is the prior of the next, on a finer grid.

    Its first stage is MHE. So with a single stage, this is Algorithm 1.
    """
    # These are the stages' cells per axis, as rising shares of the last stage's.
    shares = torch.linspace(1, preset.coarsest_share, preset.n_stages).flip(0).tolist()
    coarsest, *finer = [features.coarsened(share) for share in shares]
    stages = [_algorithm_1(oracle, coarsest, preset, epsilon)]
    prior = torch.full((oracle.n_examples, coarsest.count), 0.5, dtype=torch.float64)
    for stage_features in finer:
        prior = next_prior(stages[-1], prior, stage_features)
        kernel = Kernel(PriorRedraws(prior), within_epsilon(epsilon))
        stages.append(_run_stage(oracle, stage_features, preset, kernel))
    return stages


def _run_stage(oracle: Oracle, features: Features, preset: PaperPreset, kernel: Kernel) -> Samples:
    """Run chains from the full mask, which is the clean input and so needs no query."""
    n_steps, burn_in = _stage_length(preset)
    full_mask = torch.ones(oracle.n_examples, preset.n_chains, features.count, dtype=torch.bool)
    start = State(full_mask, full_mask, oracle.clean_copies(preset.n_chains))

    def evaluate(masks: Tensor, fresh: Tensor) -> State:
        return State(masks, masks, oracle.ask(features, masks, is_needed=fresh))

    trace = run_chains(
        start,
        kernel,
        evaluate,
        oracle.generators,
        n_steps=n_steps,
        burn_in=burn_in,
        n_proposals=preset.n_proposals,
    )
    return Samples.from_trace(features, trace)


def _stage_length(preset: PaperPreset) -> tuple[int, int]:
    """Return how many steps the budget allows in each stage, and how many of them are burn-in."""
    queries_per_step = preset.n_stages * preset.n_chains * preset.n_proposals
    n_steps = max(preset.n_samples - preset.fixed_queries, 0) // queries_per_step
    burn_in = preset.burn_in
    if burn_in is None:
        burn_in = min(preset.longest_burn_in, n_steps // 5)
    if n_steps <= burn_in:
        fewest_samples = preset.fixed_queries + queries_per_step * (burn_in + 1)
        raise ValueError(
            f"n_samples={preset.n_samples} leaves no step to record: {preset.n_chains} chains with "
            f"a burn-in of {burn_in} steps each need {fewest_samples} or more. "
            "Raise n_samples, or lower n_chains or burn_in."
        )
    return n_steps, burn_in


def within_epsilon(epsilon: float) -> LogTarget:
    """Return MHE's log-target: -distance for the masks within epsilon, and -inf for the rest."""

    def log_target(state: State) -> Tensor:
        return torch.where(state.distance < epsilon, -state.distance, -torch.inf)

    return log_target


def needless_growth(epsilon: float) -> Callable[[State, State], Tensor]:
    """Return the paper's rule for compact maps, as a veto on moves.

    If two masks both keep the output within epsilon / 10, a chain never moves to the larger one.
    """

    def veto(state: State, proposed: State) -> Tensor:
        both_fit_well = torch.maximum(state.distance, proposed.distance) < epsilon / 10
        grows = proposed.mask.sum(-1) > state.mask.sum(-1)
        return both_fit_well & grows

    return veto


def next_prior(stage: Samples, prior: Tensor, finer: Features) -> Tensor:
    """Return the chance that each feature of the next stage is on, (examples, features).

    The chance rises with how often this stage's recorded masks kept that place. If they kept every
    place equally often, the stage has learnt nothing, and its own prior is used again.
    """
    trace = stage.trace
    times_kept = (trace.masks & trace.recorded[..., None]).sum((1, 2)).double()
    learnt_prior = min_max(stage.features.resampled(times_kept, finer)).clamp(*PRIOR_RANGE)
    old_prior = stage.features.resampled(prior, finer)
    return torch.where(is_constant(times_kept)[:, None], old_prior, learnt_prior)


class Cooling:
    """This shrinks a proposal's steps for as long as too few of them are accepted.

    Attributes:
        scale: A factor for each example, which starts at 1 and never rises.
    """

    # After every WINDOW proposals, the scale is multiplied by FACTOR if the share that was accepted
    # is under ACCEPTANCE. With a shorter window, runs of bad luck would keep lowering the scale.
    WINDOW = 32
    FACTOR = 0.7
    ACCEPTANCE = 0.25

    def __init__(self, n_examples: int, lowest_scale: float) -> None:
        self.scale = torch.ones(n_examples, dtype=torch.float64)
        self._lowest_scale = min(lowest_scale, 1.0)
        self._n_tried = torch.zeros(n_examples)
        self._n_accepted = torch.zeros(n_examples)

    def update(self, transition: Transition) -> None:
        self._n_tried += transition.fresh.sum(1)
        self._n_accepted += transition.accepted.sum(1)
        is_due = self._n_tried >= self.WINDOW
        is_stuck = is_due & (self._n_accepted < self.ACCEPTANCE * self._n_tried)
        cooled_scale = torch.where(is_stuck, self.scale * self.FACTOR, self.scale)
        self.scale = cooled_scale.clamp(min=self._lowest_scale)
        self._n_tried[is_due] = 0
        self._n_accepted[is_due] = 0


class DistanceFlips(Proposal):
    """This is Algorithm 1's proposal, which flips each cell with the chance distance + beta."""

    def __init__(self, n_examples: int, n_features: int, beta: float) -> None:
        self._beta = beta
        # At the lowest scale, a proposal still flips about one cell.
        self.cooling = Cooling(n_examples, lowest_scale=1 / (beta * n_features))

    def draw(self, state: State, generators: Generators) -> Tensor:
        draws = uniform(generators, *state.position.shape[1:])
        return state.position ^ (draws < self._flip_rate(state)[..., None])

    def log_ratio(self, state: State, proposed: State) -> Tensor:
        """Return the Hastings correction, since the flip rate differs between the two states."""
        n_flipped = (state.position != proposed.position).sum(-1)
        n_unflipped = state.position.shape[-1] - n_flipped
        rate_forth = self._flip_rate(state)
        rate_back = self._flip_rate(proposed)
        per_flipped = (rate_back / rate_forth).log()
        per_unflipped = ((1 - rate_back) / (1 - rate_forth)).log()
        return n_flipped * per_flipped + n_unflipped * per_unflipped

    def adapt(self, transition: Transition) -> None:
        self.cooling.update(transition)

    def _flip_rate(self, state: State) -> Tensor:
        rate = self.cooling.scale[:, None] * (state.distance + self._beta)
        return rate.clamp(1e-6, 1 - 1e-6)


class FixedFlips(Proposal):
    """This flips each cell with one fixed chance. At one half, the masks are simply random."""

    def __init__(self, flip_rate: float) -> None:
        self._flip_rate = flip_rate

    def draw(self, state: State, generators: Generators) -> Tensor:
        draws = uniform(generators, *state.position.shape[1:])
        return state.position ^ (draws < self._flip_rate)


class PriorRedraws(Proposal):
    """This is Algorithm 3's proposal, which draws some of the cells anew from the prior.

    The move is reversible under the prior, so the prior and the proposal cancel in the acceptance.
    """

    def __init__(self, prior: Tensor) -> None:
        n_examples, n_features = prior.shape
        self._prior = prior[:, None]
        # A redraw changes its cell about half of the time. So at the lowest scale, a proposal
        # redraws about two cells and flips about one.
        self.cooling = Cooling(n_examples, lowest_scale=2 / n_features)

    def draw(self, state: State, generators: Generators) -> Tensor:
        choice_draws, value_draws = uniform(generators, 2, *state.position.shape[1:]).unbind(1)
        is_redrawn = choice_draws < self.cooling.scale[:, None, None]
        return torch.where(is_redrawn, value_draws < self._prior, state.position)

    def adapt(self, transition: Transition) -> None:
        self.cooling.update(transition)


def weighted_sum(
    stages: Sequence[Samples], estimate_effects: Callable[[Sequence[Samples]], Tensor]
) -> Estimate:
    """Return one example's map: the last stage's recorded masks, weighted by their confidence.

    The paper has no signed effects. They come from a regression, `estimate_effects`.
    """
    stage = stages[-1]
    trace = stage.trace
    doubts: list[FaithfulWarning] = []
    # The stage holds only the fresh proposals, which cost a query, while its trace holds them all.
    is_summed = trace.recorded[trace.fresh]
    if not is_summed.any():
        doubts.append(_NOTHING_RECORDED)
        distances = stage.reading.distance
        is_summed = distances <= distances.quantile(_FALLBACK_SHARE)

    # The weights are relative to the largest, since a confidence itself may underflow.
    log_confidences = stage.reading.merit[is_summed]
    weights = (log_confidences - log_confidences.max()).exp()
    if weights.min() > 0.99:
        doubts.append(_EVEN_WEIGHTS)
    if mixes_poorly([each_stage.trace for each_stage in stages]):
        doubts.append(POOR_MIXING)

    # This is (replicates, masks). The first replicate has every mask, and so gives the map itself.
    is_in_replicate = fold_weights(trace.n_chains)[:, folds_of(trace)[is_summed]]
    sums = (is_in_replicate * weights) @ stage.masks[is_summed].double()
    effects = estimate_effects(stages)
    return Estimate(stage.features.compact_maps(sums), effects, tuple(doubts))
