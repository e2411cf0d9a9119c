"""This module adjusts a map until the input, masked by the map, gets its original confidence.

A map S in [0, 1] becomes S ** gamma, which ranks the places as S does. A gamma below 1 flattens the
map and keeps more of the input. A gamma above 1 sharpens it and keeps less. A map's *area* is its
mean, which is the share of the input that it keeps.

The search works on *exponents*, which are in proportion to log2(gamma), and on *errors*, which are
the confidence on the masked input minus that on the clean one. A gamma *fits* if its error is
within the tolerance.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Baselines, Call, DType, Inputs, Target
from captum_common.axes import InputAxes, check_input_axes
from captum_common.batch import like_inputs
from captum_common.checks import check_choice, check_integer, check_positive
from captum_common.features import pixels_of
from captum_common.items import Places, soft_vectors
from captum_common.maps import Sign, per_map, soft_map, summed_map
from captum_common.packing import PackedBatch, any_batch
from captum_common.question import Question
from captum_common.score.classes import BASELINE_SUFFICES, BLANK_TOLERANCE, Output
from captum_common.score.readings import Reading
from captum_common.warnings import UnfittedWarning

# So `fit_confidence` searches gammas in [1/32, 32].
LARGEST_EXPONENT = 5.0
# A map that keeps nearly all of the input gets the clean confidence trivially, so it is no fit.
LARGEST_AREA = 0.9
_AREA_BISECTIONS = 12
# A search that may end early asks so many queries in its first round, and in each of the others.
_FIRST_ROUND = 4
_LATER_ROUNDS = 2
# This is far above any value of `ExponentSearch._cost`.
_HIGH_COST = 1e3

_UNFITTED = "The map could not be fitted to the confidence and is returned unchanged: "
_BINARY = UnfittedWarning(
    f"{_UNFITTED}it is binary or constant, so no exponent changes it. Use a soft map."
)
_ZEROS = UnfittedWarning(
    f"{_UNFITTED}its zeros stay zero at every exponent, and the model needs some of them. For a "
    "signed map, try sign='absolute'; otherwise raise the tolerance."
)
_NO_GAMMA = UnfittedWarning(
    f"{_UNFITTED}no exponent was found that reaches it with an area of {LARGEST_AREA} or less. "
    "The model needs nearly the whole image, or the map misses what it needs; more samples may "
    "help."
)


# This takes exponents, (B, n), and for each example whether it is to be tried. It returns the
# errors, (B, n), with NaN for the examples that were not tried.
ErrorsAt = Callable[[Tensor, Tensor], Tensor]


def raised(maps: Tensor, gammas: Tensor) -> Tensor:
    """Return each map to the power of its gamma."""
    return maps ** per_map(gammas, maps)


class Adjustment(NamedTuple):
    """An adjustment says how a fit may change a map.

    Attributes:
        curve: The function from maps, and a gamma for each, to masks in [0, 1].
        doublings: How often gamma doubles when the exponent rises by 1.
        precision: The search for an example ends once it has a fit, and the best fit is known to be
            within this of its exponent. At 0, the search spends its whole budget in three rounds.
        largest_area: A mask that keeps more of the input than this is no fit.
    """

    curve: Callable[[Tensor, Tensor], Tensor] = raised
    doublings: float = 1.0
    precision: float = 0.0
    largest_area: float = LARGEST_AREA

    def gammas(self, exponents: Tensor) -> Tensor:
        return 2 ** (self.doublings * exponents)

    def masks(self, maps: Tensor, gammas: Tensor) -> Tensor:
        """Return the masks that the maps give under one gamma each."""
        return self.curve(maps, gammas.to(maps))


PLAIN_POWER = Adjustment()
# A short sentence may well need all of its words, and a small table all of its columns.
POWER_FOR_ITEMS = Adjustment(doublings=2.0, largest_area=1.0)


def fit_confidence(
    forward_func: Callable[..., Any],
    inputs: Inputs,
    attributions: Any,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    tolerance: float = BLANK_TOLERANCE,
    prefer: Literal["closest", "smallest"] = "closest",
    max_queries: int = 20,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Inputs:
    """Turn any method's map S into an S ** gamma under which the model keeps its confidence.

    Gamma lies in [1/32, 32], and S ** gamma must have an area (its mean) of 0.9 or less. If no such
    gamma is found, S comes back unchanged, with a warning. Fitting optimises the metric `dis`
    directly. So if you report `dis` of a fitted map, also report its `area`, and `dis` before the
    fitting. A table or a text may be kept whole. The arguments not listed are those of
    `captum_metrics.dis`.

    Args:
        tolerance: The largest |f(x) - f(x * S)| to accept, where f is the confidence. It is capped
            at a tenth of f(x). For a model that returns a real number, it is a share of the range
            that the number covers under masking.
        prefer: Which gamma to take if several fit. "closest" changes S the least, but prefers
            gammas below 1 to those above 2, since they keep the evidence against the target.
            "smallest" gives the smallest area.
        max_queries: The most maps to try per example.

    Returns:
        Maps of the inputs' shape in [0, 1].

    Examples:
        >>> fitted = fit_confidence(model, images, Occlusion(model).attribute(images, ...))
    """
    check_positive("tolerance", tolerance)
    check_choice("prefer", prefer, ("closest", "smallest"))
    check_integer("max_queries", max_queries, minimum=2)
    call = Call(
        inputs,
        baselines,
        target,
        additional_forward_args,
        internal_batch_size=max_examples_per_batch,
    )
    batch = any_batch(call, check_input_axes(input_axes))
    question = Question(
        forward_func, call, output=output, batch=batch, dtype=dtype, many_masks=True
    )
    if isinstance(batch, PackedBatch):
        places = Places(batch, attributions)
        vectors = soft_vectors(places.values, sign)
        masks = places.features.render(vectors * places.is_active)
        adjustment = POWER_FOR_ITEMS
    else:
        summed = summed_map(attributions, len(batch), batch.size, batch.axes)
        masks = soft_map(summed.to(batch.device, batch.dtype), sign)
        adjustment = PLAIN_POWER
    with question:
        clean = question.read_clean([target]).at(..., 0)
        blank = question.read_blank().at(..., 0)
        fit = fit_gamma(
            question,
            masks,
            clean,
            blank,
            budget=max_queries,
            adjustment=adjustment,
            tolerance=tolerance,
            prefer_smallest=prefer == "smallest",
        )
    fitted_masks = adjustment.masks(masks, fit.gamma)
    return like_inputs(pixels_of(batch).attribution(fitted_masks, batch), inputs)


class Fit(NamedTuple):
    """This is the result of fitting a batch of maps. Each tensor has the shape (B,).

    Attributes:
        gamma: The power that fits, or 1 if none was found.
        confidence: The confidence under the fitted map.
        unfitted_confidence: The confidence under the map as it was.
    """

    gamma: Tensor
    confidence: Tensor
    unfitted_confidence: Tensor


def fit_gamma(
    question: Question,
    maps: Tensor,
    clean: Reading,
    blank: Reading,
    *,
    budget: int,
    adjustment: Adjustment = PLAIN_POWER,
    column: int = 0,
    tolerance: float = BLANK_TOLERANCE,
    prefer_smallest: bool = False,
    skip: Tensor | bool = False,
) -> Fit:
    """Find a gamma for each map, in a few rounds of queries, and note each failure.

    Args:
        question: The model and the batch, inside their `with` block. The model's answers, or
            *readings*, must have a last axis with a column for each target.
        maps: One full-size map per example, as the adjustment's curve takes it.
        clean: The reading of the clean inputs, (B,).
        blank: The reading of the baselines alone, with nothing of the inputs, (B,).
        budget: The most queries per example. A budget of 1 only measures the masks as they are.
        adjustment: How a gamma changes a map.
        column: The target's column in the question's readings.
        tolerance: The largest error to accept. It is capped at a tenth of the clean confidence.
        prefer_smallest: Whether to seek the smallest map that fits, or else the least changed.
        skip: The examples that are measured but not fitted.
    """
    confidence = clean.value
    # Errors are divided by this: 1 for a confidence, and a real number's range under masking.
    unit = question.unit[:, column]

    def errors_at(exponents: Tensor, is_tried: Tensor) -> Tensor:
        n_exponents = exponents.shape[1]
        examples = question.batch.examples[is_tried].repeat_interleave(n_exponents)
        gammas = adjustment.gammas(exponents[is_tried].flatten())
        reading = question.read_masked(
            lambda rows: adjustment.masks(maps[examples[rows]], gammas[rows]), examples
        )
        values = reading.value[:, column].view(-1, n_exponents)
        errors = (values - confidence[is_tried, None]) / unit[is_tried, None]
        return torch.full_like(exponents, torch.nan).index_put((is_tried,), errors)

    exponents = torch.zeros_like(confidence)
    every_example = torch.ones_like(confidence, dtype=torch.bool)
    unfitted_errors = errors_at(exponents[:, None], every_example)[:, 0]
    errors = unfitted_errors

    # `kept` is the confidence, or its counterpart on a scale of about 0 to 1 for a real number.
    tolerances = (clean.kept / 10).clamp(max=tolerance)
    is_pointless = is_blank_as_confident(clean, blank, tolerances)
    question.note(BASELINE_SUFFICES, is_pointless & ~torch.as_tensor(skip))
    if budget > 1:
        should_fit = ~(is_pointless | skip)
        lowest_exponents = _lowest_exponents(maps, adjustment).masked_fill(~should_fit, torch.nan)
        search = ExponentSearch(lowest_exponents, unfitted_errors, tolerances, prefer_smallest)
        exponents, errors = search.run(errors_at, budget - 1, adjustment.precision)
        errors = torch.where(exponents.isnan(), unfitted_errors, errors)
        masks = adjustment.masks(maps, torch.ones_like(confidence))
        _note_failures(question, masks, (should_fit & exponents.isnan()).to(masks.device))
    return Fit(
        gamma=adjustment.gammas(exponents.nan_to_num(0.0)),
        confidence=confidence + errors * unit,
        unfitted_confidence=confidence + unfitted_errors * unit,
    )


def is_blank_as_confident(clean: Reading, blank: Reading, tolerance: Tensor | float) -> Tensor:
    """Tell for each example whether the bare baseline already gets the clean input's answer."""
    if clean.two_sided:
        # A regressor may give the baseline the same value only because the input's effects cancel,
        # so there may still be something to explain.
        return torch.zeros_like(clean.predicted)
    return (clean.kept - blank.kept).abs() <= tolerance


def _lowest_exponents(maps: Tensor, adjustment: Adjustment) -> Tensor:
    """Return each map's lowest exponent with an area of at most `LARGEST_AREA`, or else NaN."""

    def is_small_enough(exponents: Tensor) -> Tensor:
        masks = adjustment.masks(maps, adjustment.gammas(exponents))
        return masks.flatten(1).mean(1) <= adjustment.largest_area

    exponents = maps.new_full((len(maps),), LARGEST_EXPONENT)
    exponents = exponents.masked_fill(~is_small_enough(exponents), torch.nan)
    for bisection in range(_AREA_BISECTIONS):
        lower_exponents = exponents - LARGEST_EXPONENT / 2**bisection
        exponents = torch.where(is_small_enough(lower_exponents), lower_exponents, exponents)
    return exponents.cpu().double()


def _note_failures(question: Question, masks: Tensor, failed: Tensor) -> None:
    """Warn of each example without a fit, with the likeliest cause."""
    values = masks.flatten(1)
    is_binary = ((values == 0) | (values == 1)).all(1)
    has_many_zeros = (values == 0).float().mean(1) > 1 - LARGEST_AREA
    question.note(_BINARY, failed & is_binary)
    question.note(_ZEROS, failed & has_many_zeros & ~is_binary)
    question.note(_NO_GAMMA, failed & ~has_many_zeros & ~is_binary)


class ExponentSearch(NamedTuple):
    """This searches for an exponent for each example of a batch. It knows nothing of models.

    The first round spreads some queries over the whole range. The other rounds close in on the
    best place at which the error changes its sign, or comes within the tolerance.

    Attributes:
        lowest: The lowest exponent that is allowed, (B,). NaN leaves an example out.
        unfitted_error: The error at an exponent of 0, (B,).
        tolerance: The largest error that counts as a fit, (B,).
        prefer_smallest: Whether to seek the smallest map that fits, or else the least changed.
    """

    lowest: Tensor
    unfitted_error: Tensor
    tolerance: Tensor
    prefer_smallest: bool

    def run(
        self, errors_at: ErrorsAt, budget: int, precision: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Return the best exponent that fits, or NaN if none does, and its error.

        `precision` is that of an `Adjustment`.
        """
        # Both of these are (B, tried), sorted by the exponent. At first, only 0 has been tried.
        exponents = torch.zeros_like(self.lowest)[:, None]
        is_zero_allowed = self.lowest <= 0
        errors = self.unfitted_error.masked_fill(~is_zero_allowed, torch.nan)[:, None]

        needs_search = ~self.lowest.isnan()
        if not self.prefer_smallest:
            fits_already = errors[:, 0].abs() <= self.tolerance
            needs_search &= ~fits_already

        for round_number, n_queries in enumerate(_round_sizes(budget, ends_early=precision > 0)):
            if n_queries == 0 or not any(needs_search.tolist()):
                continue
            if round_number == 0:
                new_exponents = self._spread_out(n_queries)
            else:
                new_exponents = self._close_in(exponents, errors, n_queries)
            new_errors = errors_at(new_exponents, needs_search)
            exponents = torch.cat([exponents, new_exponents.nan_to_num(0.0)], 1)
            exponents, order = exponents.sort(dim=1, stable=True)
            errors = torch.cat([errors, new_errors], 1).gather(1, order)
            if precision > 0:
                needs_search &= ~self._is_settled(exponents, errors, precision)

        fits = errors.abs() <= self.tolerance[:, None]
        best = self._cost(exponents).masked_fill(~fits, torch.inf).argmin(1, keepdim=True)
        fitting_exponents = exponents.masked_fill(~fits, torch.nan)
        return fitting_exponents.gather(1, best)[:, 0], errors.gather(1, best)[:, 0]

    def _is_settled(self, exponents: Tensor, errors: Tensor, precision: float) -> Tensor:
        """Tell for each example whether its best interval is narrow, and has a fit at one end."""
        ends, end_errors = self._best_interval(exponents, errors)
        has_fit = (end_errors.abs() <= self.tolerance[:, None]).any(1)
        return has_fit & ((ends[:, 0] - ends[:, 1]).abs() <= precision)

    def _cost(self, exponents: Tensor) -> Tensor:
        """Return how unwelcome each exponent is, (B, n). The fit with the lowest cost wins.

        Unless the smallest map is sought, there are three tiers, whose costs do not overlap. Within
        a tier, an exponent nearer to 0 costs less.

        1. No change, or slight sharpening (a gamma of up to 2) if the confidence is too high.
        2. Flattening, which reaches the confidence by keeping the evidence against the target.
        3. Any other sharpening, which reaches the confidence by fading the evidence for the target.
        """
        if self.prefer_smallest:
            return -exponents
        has_excess = self.unfitted_error[:, None] > 0
        largest_slight_exponent = torch.where(has_excess, 1, 0)
        is_slight = (exponents >= 0) & (exponents <= largest_slight_exponent)
        tier_start = torch.where(exponents < 0, 1, 1 + LARGEST_EXPONENT).masked_fill(is_slight, 0)
        return tier_start + exponents.abs()

    def _spread_out(self, n_queries: int) -> Tensor:
        """Return exponents across the whole range, (B, n_queries).

        They lie closer together near 0, unless the smallest map is sought.
        """
        lowest = self.lowest[:, None]
        if self.prefer_smallest:
            return LARGEST_EXPONENT + (lowest - LARGEST_EXPONENT) * torch.linspace(0, 1, n_queries)
        centre = lowest.clamp(min=0)
        n_sharper = n_queries // 2
        flatter = centre + (lowest - centre) * _widening_steps(n_queries - n_sharper)
        sharper = centre + (LARGEST_EXPONENT - centre) * _widening_steps(n_sharper)
        return torch.cat([flatter, sharper], 1)

    def _close_in(self, exponents: Tensor, errors: Tensor, n_queries: int) -> Tensor:
        """Return new exponents inside the best interval, (B, n_queries).

        They cluster round a guess: the point at which the error, interpolated linearly between the
        interval's ends, comes within half of the tolerance. The "near" end has the lower cost.
        """
        ends, end_errors = self._best_interval(exponents, errors)
        near_end, far_end = ends.split(1, dim=1)
        near_error, far_error = end_errors.split(1, dim=1)
        aim = near_error.sign() * self.tolerance[:, None] / 2
        # The guess is a share of the way from the near end to the far one. The error is not really
        # linear, so the guess is held away from both ends.
        guess = ((near_error - aim) / (near_error - far_error)).nan_to_num(0.5).clamp(0.15, 0.85)

        # An offset of -1 or 1 would be an end. Squaring the offsets draws them towards the guess.
        offsets = torch.linspace(-1, 1, n_queries + 2)[1:-1]
        room = torch.where(offsets < 0, guess, 1 - guess)
        shares = guess + offsets * offsets.abs() * room
        return near_end + (far_end - near_end) * shares

    def _best_interval(self, exponents: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """Return two neighbouring exponents and their errors, (B, 2), the cheaper end first."""
        ends = exponents.unfold(1, 2, 1)  # (B, intervals, 2)
        costs, cheaper_first = self._cost(ends.flatten(1)).view_as(ends).sort(2)
        ends = ends.gather(2, cheaper_first)
        end_errors = errors.unfold(1, 2, 1).gather(2, cheaper_first)

        fits = end_errors.abs() <= self.tolerance[:, None, None]
        enters_tolerance = fits.any(2) & ~fits.all(2)
        changes_sign = end_errors.prod(2) < 0
        # An interval that does neither is chosen only if all are like it. The one with the smallest
        # errors at its ends then wins, since the error may still dip into the tolerance there.
        fallback_costs = _HIGH_COST + end_errors.abs().sum(2).nan_to_num(_HIGH_COST)
        interval_costs = torch.where(enters_tolerance | changes_sign, costs[..., 0], fallback_costs)
        examples = torch.arange(len(exponents))
        best = interval_costs.argmin(1)
        return ends[examples, best], end_errors[examples, best]


def _round_sizes(budget: int, ends_early: bool) -> list[int]:
    """Divide a search's queries into rounds. One that may end early takes many small rounds."""
    if ends_early:
        n_later_rounds = max(budget - _FIRST_ROUND, 0) // _LATER_ROUNDS
        later_rounds = [_LATER_ROUNDS] * n_later_rounds
    else:
        later_rounds = [budget // 4] * 2
    return [budget - sum(later_rounds), *later_rounds]


def _widening_steps(n_steps: int) -> Tensor:
    """Return `n_steps` points in (0, 1], which end at 1 and lie ever further apart."""
    return (torch.arange(1, n_steps + 1) / n_steps) ** 1.5
