"""This is the fast presets' sampler: chains of smooth random masks, guided by the map so far.

A chain's position is a field of noise. Its mask keeps the places where the smoothed noise plus the
*guide*, which is the map so far, is highest. Half of the chains add the guide, so they tend to keep
the important places and test whether those suffice. The others subtract it, so they tend to hide
those places and test whether they are needed.

The chains run in a few *rounds*. After each round, the guide is estimated again. The share of the
input that a mask keeps is adjusted too, towards the share at which the model's answer tips over,
since a query is most informative there. The rounds are grouped into one or more *stages*, each with
its own size of blobs in the noise.

A `Learner` turns the model's answers into the guide. The one in `gradient.py` uses the model's
gradients, and the one in `regression.py` its values alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from captum_common.features import Features
from captum_common.maps import standardised
from captum_common.score.readings import Reading

from .metropolis import (
    Generators,
    Kernel,
    LogTarget,
    Proposal,
    State,
    empty_trace,
    joined_states,
    log_confidence,
    record,
    step,
)
from .presets import GuidedPreset
from .samples import Oracle, Samples
from .smoothness import smooth_noise


class Round(NamedTuple):
    """A round is a few steps under one guide.

    Attributes:
        number: Its place among all the rounds, from 0.
        stage: The stage that it belongs to.
        blob_length: The length, in cells, over which its noise is smooth.
        steps: The numbers of its steps, counted from the start of the run.
    """

    number: int
    stage: int
    blob_length: float
    steps: range


class Learner(Protocol):
    """A learner asks the model about masks, and estimates the guide from all the answers so far.

    In its methods, `columns`, (n,), says which target each of an example's masks was drawn for.

    Attributes:
        mask_dtype: The type of its masks.
    """

    mask_dtype: torch.dtype

    def targets_per_round(self, n_chains: int) -> int:
        """Return the most targets that so many chains can serve in one round."""

    def ask(self, oracle: Oracle, positions: Tensor, margins: Tensor, columns: Tensor) -> State:
        """Return the states of masks that keep the features whose margin is not negative."""

    def learn(self, proposed: State, cohorts: Tensor, columns: Tensor) -> Tensor:
        """Take in a round, and return the map so far, (examples, targets, features)."""


MakeLearner = Callable[[Features], Learner]


def sample_with_guide(
    oracle: Oracle,
    features: Features,
    preset: GuidedPreset,
    make_learner: MakeLearner,
    several_fills: bool,
) -> list[Samples]:
    """Run the guided chains on a refinement of the features, and return each stage's samples.

    With `several_fills`, each round hides with another fill. Otherwise all use the baseline.
    """
    rounds = plan_rounds(preset)
    fine_features = features.refined(preset.points_per_cell)
    oracles = oracle.with_each_fill() if several_fills else repeat(oracle)
    learner = make_learner(fine_features)
    chains = _GuidedChains(oracle, oracles, fine_features, preset, learner, n_rounds=len(rounds))
    return [
        chains.run_stage([round_ for round_ in rounds if round_.stage == stage])
        for stage in range(preset.n_stages)
    ]


def chain_count(preset: GuidedPreset) -> int:
    """Return the user's number of chains, or else the number at which a round takes one step."""
    if preset.n_chains is not None:
        return preset.n_chains
    per_round = _sampling_budget(preset) // (_most_rounds(preset) * preset.n_proposals)
    return max(per_round, preset.schedule.fewest_chains)


def is_affordable(preset: GuidedPreset) -> bool:
    """Tell whether `n_samples` leaves enough queries for the chains."""
    return _sampling_budget(preset) >= _smallest_budget(preset)


def plan_rounds(preset: GuidedPreset) -> list[Round]:
    """Divide the budget into rounds of about equal length, and the rounds into stages."""
    if not is_affordable(preset):
        fewest_samples = preset.fixed_queries + preset.fit_queries + _smallest_budget(preset)
        raise ValueError(
            f"n_samples={preset.n_samples} leaves no step for the chains, which need "
            f"{fewest_samples} or more. Raise n_samples, or lower n_chains."
        )

    n_steps = _sampling_budget(preset) // (chain_count(preset) * preset.n_proposals)
    n_rounds = min(_most_rounds(preset), n_steps)
    first_length, last_length = preset.lengths
    rounds = []
    start = 0
    for number, steps in enumerate(torch.arange(n_steps).tensor_split(n_rounds)):
        stage = number * preset.n_stages // n_rounds
        progress = stage / (preset.n_stages - 1) if preset.n_stages > 1 else 1
        blob_length = first_length * (last_length / first_length) ** progress
        rounds.append(Round(number, stage, blob_length, range(start, start + len(steps))))
        start += len(steps)
    return rounds


def _sampling_budget(preset: GuidedPreset) -> int:
    """Return the part of `n_samples` that is left for the chains."""
    return max(preset.n_samples - preset.fixed_queries - preset.fit_queries, 0)


def _smallest_budget(preset: GuidedPreset) -> int:
    queries_per_step = chain_count(preset) * preset.n_proposals
    return max(preset.n_stages * queries_per_step, 2 * preset.schedule.fewest_chains)


def _most_rounds(preset: GuidedPreset) -> int:
    schedule = preset.schedule
    affordable_rounds = _sampling_budget(preset) // schedule.smallest_round
    return max(min(schedule.most_rounds, affordable_rounds), preset.n_stages)


class _GuidedChains:
    """This holds the chains and their guide, which both carry on from stage to stage."""

    def __init__(
        self,
        oracle: Oracle,
        oracle_of_each_round: Iterator[Oracle],
        features: Features,
        preset: GuidedPreset,
        learner: Learner,
        n_rounds: int,
    ) -> None:
        self._generators = oracle.generators
        self._oracle_of_each_round = oracle_of_each_round
        self._features = features
        self._preset = preset
        self._learner = learner
        self._n_rounds = n_rounds
        self._n_chains = chain_count(preset)
        self._guide = Guide(oracle, features, preset)
        self._kernel = Kernel(CrankNicolson(preset.carry), _log_target(preset))
        # A chain starts with the full mask and the clean input's answer, whatever its noise is.
        shape = (self._n_chains, features.count)
        self._state = State(
            position=_white_noise(oracle.generators, shape),
            mask=torch.ones(
                oracle.n_examples, *shape, dtype=learner.mask_dtype, device=oracle.device
            ),
            reading=oracle.clean_copies(self._n_chains),
        )

    def run_stage(self, rounds: Sequence[Round]) -> Samples:
        """Run the rounds of one stage, and update the guide after each."""
        first_step = rounds[0].steps.start
        n_steps = rounds[-1].steps.stop - first_step
        n_proposals = self._preset.n_proposals
        trace = empty_trace(self._state, n_steps, n_proposals, burn_in=0)
        stage_cohorts = []
        gradients = []
        for round_ in rounds:
            oracle = next(self._oracle_of_each_round)
            proposals = []
            cohorts = []
            for step_number in round_.steps:
                slots = self._slots(round_, step_number).repeat_interleave(n_proposals)
                evaluate = partial(self._evaluate, oracle, round_.blob_length, slots)
                self._state, transition = step(
                    self._state, self._kernel, evaluate, self._generators, n_proposals
                )
                record(trace, step_number - first_step, transition, self._state)
                proposals.append(transition.proposed)
                # The masks of one slot in one round come from one distribution, and so form a
                # *cohort* (see regression.py). `% n_slots` gives the slot back.
                cohorts.append(round_.number * self._guide.n_slots + slots)
            proposed = joined_states(proposals)
            self._teach_guide(round_, proposed, torch.cat(cohorts))
            stage_cohorts += cohorts
            if proposed.gradient is not None:
                gradients.append(proposed.gradient)

        all_cohorts = torch.cat(stage_cohorts)
        samples = Samples.from_trace(self._features, trace, all_cohorts)
        if not gradients:
            return samples
        columns = all_cohorts % self._guide.n_slots // 2
        return samples._replace(gradients=torch.cat(gradients, 1), columns=columns)

    def _slots(self, round_: Round, step_number: int) -> Tensor:
        """Return the slot of the guide that each chain follows in this step, (chains,).

        A slot is a target together with a sign: it adds that target's map, or subtracts it. If
        there are too many targets for the learner, they take turns, a few in each round.
        """
        n_slots = self._guide.n_slots
        n_slots_served = min(n_slots, 2 * self._learner.targets_per_round(self._n_chains))
        turns = (step_number * self._n_chains + torch.arange(self._n_chains)) % n_slots_served
        return (round_.number * n_slots_served + turns) % n_slots

    def _evaluate(
        self, oracle: Oracle, blob_length: float, slots: Tensor, white_noise: Tensor, _: Tensor
    ) -> State:
        """Ask the model about the mask of each field of noise. Such a field is always fresh."""
        noise = smooth_noise(white_noise.to(oracle.device), self._features, blob_length)
        return self._learner.ask(oracle, white_noise, self._guide.margins(noise, slots), slots // 2)

    def _teach_guide(self, round_: Round, proposed: State, cohorts: Tensor) -> None:
        last_round = self._n_rounds - 1
        if round_.number == last_round:
            return
        slots = cohorts % self._guide.n_slots
        maps = self._learner.learn(proposed, cohorts, slots // 2)
        progress = round_.number / max(last_round - 1, 1)
        self._guide.update(maps, proposed.reading, slots, progress)


def _log_target(preset: GuidedPreset) -> LogTarget:
    """Return what the chains seek: a high confidence in MHE-e, and else the clean prediction.

    In the second case, a mask's probability is in proportion to exp(-distance / epsilon), where the
    distance is between the model's outputs for the masked and for the clean input.
    """
    epsilon = preset.epsilon
    if epsilon is None:
        return log_confidence
    return lambda state: -state.distance / epsilon


class CrankNicolson(Proposal):
    """This proposal keeps a share of a chain's normal noise, and draws the rest anew.

    That leaves the normal prior unchanged, so the acceptance depends on the model's answer alone
    (Cotter, Roberts, Stuart and White, Statistical Science 2013).
    """

    def __init__(self, carry: float) -> None:
        self._carry = carry

    def draw(self, state: State, generators: Generators) -> Tensor:
        new_noise = _white_noise(generators, state.position.shape[1:])
        return self._carry * state.position + math.sqrt(1 - self._carry**2) * new_noise


def _white_noise(generators: Generators, shape: Sequence[int]) -> Tensor:
    """Return normal values of the shape (examples, *shape), each from its example's generator."""
    return torch.stack([torch.randn(*shape, generator=generator) for generator in generators])


class Guide:
    """The guide is what the rounds have learnt so far. It shapes the next masks.

    It has two *slots* for each target. Slot 2t adds the map of target t to the noise, and slot
    2t + 1 subtracts it. Each slot has its own share of the input that its masks keep.
    """

    def __init__(self, oracle: Oracle, features: Features, preset: GuidedPreset) -> None:
        # `Reading.kept` is the confidence, or its counterpart for a model that returns a number.
        # `blank` is its value on the baseline alone.
        clean = oracle.clean.kept
        blank = oracle.blank.kept
        if oracle.clean.two_sided:
            # If two effects on a regressor cancel, the baseline gives the clean value, although
            # hiding only one of them would not. The cap keeps `_halfway` below the clean value.
            blank = blank.clamp(max=0.5)
        # Likewise, a baseline that cannot hide the cause says nothing of what another fill does.
        hides_nothing = (clean - blank).abs() <= preset.guide.least_change * clean
        blank = blank.masked_fill(hides_nothing, 0)
        n_examples, n_targets = clean.shape
        self.n_slots = 2 * n_targets
        self._preset = preset
        self._halfway = (clean + blank) / 2
        self._masking_lowers = clean >= blank

        # The share of the input that each slot's masks keep is held as a z-score: 0 keeps one half.
        self._kept_z = clean.new_zeros(n_examples, self.n_slots)
        # This is the standardised map that each slot adds to the noise.
        self._fields = clean.new_zeros(
            n_examples, self.n_slots, features.count, device=oracle.device
        )
        self._weight = 0.0

    def margins(self, noise: Tensor, slots: Tensor) -> Tensor:
        """Return how far each feature lies above its mask's cut, in standard deviations.

        The smooth noise and the result have the shape (examples, n, features), for n slots.
        """
        field = self._weight * self._fields[:, slots] + math.sqrt(1 - self._weight**2) * noise
        field = standardised(field)
        # The noise's own mean varies each mask's size, so the mask depends on no other randomness.
        jitter = self._preset.guide.jitter * noise.mean(-1)
        kept_share = torch.special.ndtr(self._kept_z[:, slots].to(noise.device) + jitter)
        n_features = field.shape[-1]
        n_hidden = ((1 - kept_share) * n_features).round().clamp(1, n_features - 1).long()
        lowest_kept = field.sort(-1).values.gather(-1, n_hidden[..., None])
        return field - lowest_kept

    def update(self, maps: Tensor, reading: Reading, slots: Tensor, progress: float) -> None:
        """Take in the maps so far, and the last round's answers with their slots.

        As `progress` runs from 0 to 1, the guide gains weight.
        """
        self._move_kept_shares(reading, slots)
        fields = standardised(maps)
        self._fields = torch.stack([fields, -fields], 2).flatten(1, 2)
        first_weight, last_weight = self._preset.guidance
        self._weight = first_weight + progress * (last_weight - first_weight)

    def _move_kept_shares(self, reading: Reading, slots: Tensor) -> None:
        """Keep less in slots where most masks passed, and more where most failed.

        A mask passes if its answer is nearer to the clean input's than to the bare baseline's.
        """
        constants = self._preset.guide
        is_above_halfway = reading.kept > self._halfway[:, None]
        passed = is_above_halfway == self._masking_lowers[:, None]
        passed_for_its_target = passed[:, torch.arange(len(slots)), slots // 2]
        votes = passed_for_its_target.to(self._kept_z) - 0.5
        is_in_slot = (slots[:, None] == torch.arange(self.n_slots)).to(votes)
        self._kept_z -= constants.step * (votes @ is_in_slot) / is_in_slot.sum(0).clamp(min=1)

        # The weight is 0 until the first call of `update` has ended.
        is_first_round = self._weight == 0
        if is_first_round:
            self._kept_z += votes.new_tensor(constants.first_shifts).repeat(self.n_slots // 2)
        self._kept_z.clamp_(-constants.largest_z, constants.largest_z)
