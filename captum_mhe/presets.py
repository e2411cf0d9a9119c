"""This module holds the presets of the MHE family, and the user's options that override them.

A preset is a frozen record of all the numbers that one algorithm uses. A `PaperPreset` runs the
published algorithms (`paper.py`), and its values never change. A `FastPreset` runs our guided
sampler (`guided.py`) on the model's values alone. It holds a `GradientPreset`, which takes its
place where the model's gradients can be trusted. The values of both may improve between releases.

The *guide* is the map so far, which steers the next masks. An *effect* is a place's influence on
the log-odds (`regression.py`). The *fit* is the last step, which raises the map to a power so that
the masked input gets the clean input's confidence (`fit.py`).
"""

from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from captum_common.arguments import Call, FeatureMask
from captum_common.explainer import option_or
from captum_common.features import GridSize
from captum_common.score.readings import Distance

PresetName = Literal["fast", "paper"]
ProposalName = Literal["flip", "random"]
# Each pair is a length in cells, and the variance of the effects that are smooth over that length.
Scales = tuple[tuple[float, float], ...]

Guided = TypeVar("Guided", bound="GuidedPreset")

_POINTS_PER_CELL = 4
_DEFAULT_SCALES = ((0.36, 1.0), (0.8, 0.5), (2.0, 0.2))
# Every run asks about the clean input twice, the bare baseline, and the explained input.
_FIXED_QUERIES = 4
_COMMON_OPTIONS = ("n_samples", "grid_size", "n_chains", "n_proposals")


@dataclass(frozen=True, kw_only=True)
class MHECall(Call):
    """This holds the arguments of one call of the MHE family. `MHE.attribute` describes them."""

    preset: PresetName = "fast"
    n_samples: int | None = None
    grid_size: GridSize | None = None
    feature_mask: FeatureMask = None
    epsilon: float | None = None
    distance: Distance | None = None
    n_chains: int | None = None
    n_proposals: int | None = None
    n_stages: int | None = None
    beta: float | None = None
    burn_in: int | None = None
    proposal: ProposalName | None = None
    compact: bool | None = None
    fit: bool | None = None
    gradients: bool | None = None
    signed: bool | None = None


@dataclass(frozen=True, kw_only=True)
class RegressionConstants:
    """These numbers govern the regression of the log-odds on the masks.

    Attributes:
        points_per_cell: Effects are estimated at this many points per cell along each axis.
        penalties: The candidate ridge penalties. The one with the highest likelihood is chosen.
        caution: A factor on the chosen penalty, since a smoother map ranks the places better.
        quiet_share: The answers to masks from one distribution are divided by the root of their
            spread. This share of the overall spread is added to that spread first, so that answers
            that hardly vary are not magnified.
        fewest_per_slot: A target needs this many masks that follow its guide, and as many that
            avoid it. If there are too few chains to give all targets that, the targets take turns.
        guide_penalty: The ridge penalty of the guide. It is high, since early rounds have few
            masks.
        peak_damping: The guide is asinh(peak_damping * effects), so that no single peak dominates.
    """

    points_per_cell: int = _POINTS_PER_CELL
    penalties: tuple[float, ...] = (0.02, 0.1, 0.5, 2.0)
    caution: float = 3.0
    quiet_share: float = 0.05
    fewest_per_slot: int = 5
    guide_penalty: float = 6.0
    peak_damping: float = 1.5


@dataclass(frozen=True, kw_only=True)
class SparsityConstants:
    """These numbers govern the regression for columns and tokens. See `itemwise.py`.

    Attributes:
        penalties: The candidate ridge penalties. The smallest keeps a linear model exact.
        n_rounds: How often the regression is run.
        power: An item's prior variance is this power of its last effect's size, where the mean size
            counts as 1.
        least_variance: This is added, so that an item which was missed can still come back.
    """

    penalties: tuple[float, ...] = (1e-9, 1e-4, 0.01, 0.1, 0.5, 2.0)
    n_rounds: int = 4
    power: float = 1.5
    least_variance: float = 0.3


@dataclass(frozen=True, kw_only=True)
class ScheduleConstants:
    """These numbers divide a fast preset's queries among the rounds and the final fit.

    Attributes:
        most_rounds: The largest number of rounds. The guide is estimated anew between rounds.
        smallest_round: A small budget gets fewer rounds, so that each has this many queries.
        fewest_chains: Half of the chains follow the guide and half avoid it. Each half needs two
            masks or more, since masks are compared only within their half.
        most_fit_queries: The fit gains little from more queries than this.
        fit_divisor: The fit gets no more than `n_samples` divided by this.
    """

    most_rounds: int = 10
    smallest_round: int = 12
    fewest_chains: int = 4
    most_fit_queries: int = 22
    fit_divisor: int = 8


@dataclass(frozen=True, kw_only=True)
class GuideConstants:
    """These numbers govern how the map so far shapes the next masks.

    The share of the input that a mask keeps is held as a z-score: 0 keeps half, and 1 keeps 84%.

    Attributes:
        step: The z-score falls by half of this after a round in which every mask preserved the
            prediction, and rises by half of this if none did.
        first_shifts: What is added to the z-score once, after the first round: for masks that
            follow the guide, which need to keep less, and for masks that avoid it, which need more.
        largest_z: The z-score stays within this, so masks keep from 4% to 96%.
        jitter: How much masks differ in size. Without that, an effect that all places share would
            be invisible.
        least_change: A baseline that changes the confidence by less than this share hides nothing.
    """

    step: float = 1.2
    first_shifts: tuple[float, float] = (-0.5, 0.3)
    largest_z: float = 1.8
    jitter: float = 1.5
    least_change: float = 0.1


@dataclass(frozen=True, kw_only=True)
class ToneConstants:
    """These numbers govern the curve that turns effects into a mask in [0, 1]. See `tone.py`.

    The *midpoint* is the effect at which the mask is 1/2 before the fit. Its *level* is 0.

    Attributes:
        significance: A negative effect counts as evidence against the target only if its size
            exceeds a bar of this many standard errors.
        sure_multiple: One strong negative effect lowers that bar, so that its fainter surroundings
            count too. The bar is down to one standard error by the time the strongest has a size of
            `sure_multiple * significance` standard errors.
        opposition_slope: A negative effect counts as this many times its excess over the bar, but
            never as more than its own size.
        background_share: A negative effect that this share of the places have is the fill's own.
        half_kept_errors: The midpoint, in standard errors, before any bounds are applied.
        midpoint_bounds: Its bounds, as multiples of the effects' root mean square.
        least_peak_share: The midpoint is at least this share of the largest effect. If one small
            place has all the effect, the rest is noise, even where it is above the mean.
        steepness: The level rises by this between no effect and the midpoint. At 4, a place with
            twice the midpoint's effect gets a mask of 0.96.
        rank_levels: Below the midpoint, the level also falls by this times the square of the share
            of the input that lies between the place and the midpoint.
        fit_doublings: This stretches the fit's range of gammas, so that it covers those levels.
        fit_precision: The fit ends once its exponent is known to within this (see `fit.py`).
        even_spread: Effects whose spread is under this share of their mean count as all alike.
    """

    significance: float = 3.5
    sure_multiple: float = 2.5
    opposition_slope: float = 3.0
    background_share: float = 0.75
    half_kept_errors: float = 3.0
    midpoint_bounds: tuple[float, float] = (0.35, 1.2)
    least_peak_share: float = 0.15
    steepness: float = 4.0
    rank_levels: float = 24.0
    fit_doublings: float = 3.5
    fit_precision: float = 1.0
    even_spread: float = 0.25


@dataclass(frozen=True, kw_only=True)
class PaperPreset:
    """This holds the numbers of the paper's Algorithms 1 to 3.

    `MHE.attribute` describes the fields that a user can override. The others follow.

    Attributes:
        epsilon: If this is None, as in MHE-e, the chains seek a high confidence instead of the
            clean prediction.
        burn_in: If this is None, it is a fifth of the steps, up to `longest_burn_in`.
        coarsest_share: The first of several stages has this share of the last one's cells per
            axis. The paper's four stages have 5, 7, 9 and 11.
        fixed_queries: The part of `n_samples` that the chains do not get.
        scales: The prior of the regression. Here the regression makes only the signed map.
    """

    n_samples: int = 4000
    grid_size: GridSize = 8
    n_chains: int = 8
    n_proposals: int = 1
    n_stages: int = 1
    epsilon: float | None = None
    distance: Distance | None = None
    beta: float = 0.1
    burn_in: int | None = None
    proposal: ProposalName = "flip"
    compact: bool = False
    longest_burn_in: int = 200
    coarsest_share: float = 5 / 11
    fixed_queries: int = _FIXED_QUERIES
    scales: Scales = _DEFAULT_SCALES
    regression: RegressionConstants = RegressionConstants()
    sparsity: SparsityConstants = SparsityConstants()

    @property
    def fit_queries(self) -> int:
        """Return 0, since the paper does not fit its maps to the confidence."""
        return 0

    @property
    def options(self) -> set[str]:
        """Return the names of the options that this preset has a use for."""
        options = {*_COMMON_OPTIONS, "beta", "burn_in", "proposal"}
        if self.epsilon is not None:
            options |= {"epsilon", "distance", "compact"}
        if self.n_stages > 1:
            options.add("n_stages")
        return options

    def for_items(self) -> "PaperPreset":
        """Return this preset, since the paper's algorithms treat columns and tokens as cells."""
        return self

    def with_options(self, call: MHECall) -> "PaperPreset":
        """Return this preset with the values that the user has given."""
        return replace(
            self,
            n_samples=option_or(call.n_samples, self.n_samples),
            grid_size=option_or(call.grid_size, self.grid_size),
            n_chains=option_or(call.n_chains, self.n_chains),
            n_proposals=option_or(call.n_proposals, self.n_proposals),
            n_stages=option_or(call.n_stages, self.n_stages),
            epsilon=option_or(call.epsilon, self.epsilon),
            distance=option_or(call.distance, self.distance),
            beta=option_or(call.beta, self.beta),
            burn_in=option_or(call.burn_in, self.burn_in),
            proposal=option_or(call.proposal, self.proposal),
            compact=option_or(call.compact, self.compact),
        )


@dataclass(frozen=True, kw_only=True)
class GuidedPreset:
    """This holds the numbers of the guided sampler, with gradients or without.

    `MHE.attribute` describes the fields that a user can override. The others follow.

    Attributes:
        n_chains: If this is None, the number is chosen so that each round takes one step.
        epsilon: If this is None, as in MHE-e, the chains seek a high confidence instead of the
            clean prediction.
        opposition: Whether evidence against the target stays in the map.
        points_per_cell: Masks have this many points per cell along each axis.
        lengths: The size of the masks' blobs, in cells, in the first stage and in the last.
        guidance: The guide's weight against the noise, in the first guided round and in the last.
        carry: The share of a chain's noise that its next proposal keeps.
        fixed_queries: The part of `n_samples` that neither the chains nor the fit get.
    """

    n_samples: int = 512
    grid_size: GridSize = 8
    n_chains: int | None = None
    n_proposals: int = 1
    n_stages: int = 1
    epsilon: float | None = None
    distance: Distance | None = None
    fit: bool = False
    opposition: bool = False
    points_per_cell: int = _POINTS_PER_CELL
    lengths: tuple[float, float] = (0.56, 0.56)
    guidance: tuple[float, float] = (0.5, 0.8)
    carry: float = 0.4
    fixed_queries: int = _FIXED_QUERIES
    schedule: ScheduleConstants = ScheduleConstants()
    guide: GuideConstants = GuideConstants()
    tone: ToneConstants = ToneConstants()

    @property
    def fit_queries(self) -> int:
        """Return the part of `n_samples` that is kept for fitting the map to the confidence."""
        if not self.fit:
            return 0
        return min(self.schedule.most_fit_queries, self.n_samples // self.schedule.fit_divisor)

    @property
    def options(self) -> set[str]:
        """Return the names of the options that this preset has a use for."""
        options = {*_COMMON_OPTIONS, "gradients"}
        if self.epsilon is not None:
            options |= {"epsilon", "distance", "fit"}
        if self.n_stages > 1:
            options.add("n_stages")
        return options

    def with_options(self: Guided, call: MHECall) -> Guided:
        """Return this preset with the values that the user has given."""
        return replace(
            self,
            n_samples=option_or(call.n_samples, self.n_samples),
            grid_size=option_or(call.grid_size, self.grid_size),
            n_chains=option_or(call.n_chains, self.n_chains),
            n_proposals=option_or(call.n_proposals, self.n_proposals),
            n_stages=option_or(call.n_stages, self.n_stages),
            epsilon=option_or(call.epsilon, self.epsilon),
            distance=option_or(call.distance, self.distance),
            fit=option_or(call.fit, self.fit),
        )


@dataclass(frozen=True, kw_only=True)
class GradientPreset(GuidedPreset):
    """This holds the numbers of the guided sampler with gradients. See `gradient.py`.

    Attributes:
        n_samples: The budget for each target, unless the user gives one for all of them.
        softness: A mask goes from hidden to kept over about this many standard deviations of its
            field.
        rival_share: The share of the likeliest rival classes in the score that is differentiated.
            The rest is the mean of all classes, whose gradient is far less noisy.
        damping: Each gradient is divided by this power of its size, so that none drowns the others.
        fine_blur: An effect is a mean of the gradients within about this length, in cells.
        wide_blur: The gradients within this length count too, which puts the faint places in order.
        wide_weight: Their weight if the gradients are pure noise, as a multiple of the near ones'
            at an average place.
        sharpening: `fine_blur` shrinks with this power of the budget, if that exceeds the default.
    """

    n_samples: int = 64
    guidance: tuple[float, float] = (0.7, 0.95)
    schedule: ScheduleConstants = ScheduleConstants(
        most_rounds=24, smallest_round=6, most_fit_queries=18, fit_divisor=4
    )
    guide: GuideConstants = GuideConstants(step=0.7, jitter=0.0)
    tone: ToneConstants = ToneConstants(midpoint_bounds=(1.1, 1.3), steepness=2.5)
    softness: float = 0.3
    rival_share: float = 0.2
    damping: float = 0.6
    fine_blur: float = 0.26
    wide_blur: float = 1.15
    wide_weight: float = 8.0
    sharpening: float = 0.25

    def for_targets(self, n_targets: int) -> "GradientPreset":
        """Return this preset with rounds in which each target has masks of its own."""
        schedule = replace(
            self.schedule,
            smallest_round=n_targets * self.schedule.smallest_round,
            fewest_chains=n_targets * self.schedule.fewest_chains,
        )
        return replace(self, schedule=schedule)


@dataclass(frozen=True, kw_only=True)
class FastPreset(GuidedPreset):
    """This holds the numbers of the guided sampler on values alone, and of its regression.

    Attributes:
        with_gradients: The preset that takes this one's place if the gradients can be trusted.
        scales: The prior of the regression, which expects effects that are smooth at these lengths.
        queries_per_token: A text model is dear, so the default budget for ids is this for each
            token, plus `queries_per_text`, and at most `n_samples`.
    """

    with_gradients: GradientPreset = GradientPreset()
    scales: Scales = _DEFAULT_SCALES
    regression: RegressionConstants = RegressionConstants()
    sparsity: SparsityConstants = SparsityConstants()
    queries_per_token: int = 6
    queries_per_text: int = 40

    def for_tokens(self, n_tokens: int) -> "FastPreset":
        """Return this preset with the default budget for a text of this length."""
        n_samples = self.queries_per_text + self.queries_per_token * n_tokens
        return replace(self, n_samples=min(n_samples, self.n_samples))

    def for_items(self) -> "FastPreset":
        """Return this preset for a table, a text or a tuple.

        Its gradients are those of the plain log-odds, and none is damped, so they keep their unit.
        An item cannot borrow from neighbours, so the masks are softer, and more items are on a rim.
        """
        with_gradients = replace(
            self.with_gradients, rival_share=1.0, damping=0.0, wide_weight=0.0, softness=0.8
        )
        return replace(self, with_gradients=with_gradients)

    def paired_with(self, gradient_preset: GradientPreset) -> "FastPreset":
        """Return this preset with a counterpart, which takes over what defines the method."""
        counterpart = replace(
            gradient_preset,
            grid_size=self.grid_size,
            n_stages=self.n_stages,
            epsilon=self.epsilon,
            opposition=self.opposition,
            fit=self.fit,
            lengths=self.lengths,
        )
        return replace(self, with_gradients=counterpart)


Preset = PaperPreset | FastPreset

MHE_PRESETS: dict[str, Preset] = {
    "fast": FastPreset(
        epsilon=0.1,
        opposition=True,
        fit=True,
    ).paired_with(GradientPreset(n_samples=76)),
    "paper": PaperPreset(epsilon=0.1, compact=True),
}
MHE_E_PRESETS: dict[str, Preset] = {
    "fast": FastPreset(),
    "paper": PaperPreset(),
}
MHE_PRO_PRESETS: dict[str, Preset] = {
    "fast": FastPreset(
        n_samples=1024,
        grid_size=12,
        n_stages=3,
        epsilon=0.1,
        opposition=True,
        fit=True,
        lengths=(1.0, 0.6),
        scales=((0.45, 1.0), (1.2, 0.4), (3.0, 0.15)),
    ).paired_with(GradientPreset(n_samples=172, fine_blur=0.32, wide_blur=1.5)),
    "paper": PaperPreset(grid_size=11, n_stages=4, epsilon=0.1, compact=True),
}
