"""The search behind `fit_confidence`, for a batch at once. It knows nothing of models.

It works on exponents, log2(gamma). The first round tries a ladder of them, and two more close in on
the most wanted place where the error changes sign or comes within the tolerance.

`fit_confidence`: bending any map, with its ranking intact, until it keeps the confidence.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Axes, Baselines, Call, Inputs, like_inputs
from captum_common.checks import check_choice, check_integer, check_positive
from captum_common.maps import Sign, over_channels, per_map, soft_map, summed_like
from captum_common.precision import DType
from captum_common.question import Question
from captum_common.score.classes import BLANK_PASSES, BLANK_TOLERANCE, Output
from captum_common.score.readings import Reading
from captum_common.warnings import UnfittedWarning

LIMIT = 5.0  # gamma lies in [1/32, 32]

# (exponents (B, n), the examples wanted) -> f(x * S ** gamma) - f(x), and NaN for the others
ErrorsAt = Callable[[Tensor, Tensor], Tensor]


class Ladder(NamedTuple):
    flattest: Tensor  # (B,): the smallest exponent allowed; NaN if there is none
    unfitted: Tensor  # the error at an exponent of 0
    tolerance: Tensor
    smallest: bool  # prefer the smallest map, or else the one closest to S

    def climb(self, errors_at: ErrorsAt, budget: int) -> tuple[Tensor, Tensor]:
        """The most wanted exponent that fits, or NaN, and its error."""
        tried = torch.zeros_like(self.flattest)[:, None]
        errors = self.unfitted.masked_fill(~(self.flattest <= 0), torch.nan)[:, None]
        done = (errors[:, 0].abs() <= self.tolerance) & (not self.smallest)
        wanted = ~(self.flattest.isnan() | done)
        for index, width in enumerate((budget - 2 * (budget // 4), budget // 4, budget // 4)):
            if width and any(wanted.tolist()):
                new = self._closer(tried, errors, width) if index else self._rungs(width)
                tried, order = torch.cat([tried, new.nan_to_num(0.0)], 1).sort(dim=1, stable=True)
                errors = torch.cat([errors, errors_at(new, wanted)], 1).gather(1, order)
        fits = errors.abs() <= self.tolerance[:, None]
        best = self._cost(tried).masked_fill(~fits, torch.inf).argmin(1, keepdim=True)
        found = tried.masked_fill(~fits, torch.nan)
        return found.gather(1, best)[:, 0], errors.gather(1, best)[:, 0]

    def _cost(self, exponents: Tensor) -> Tensor:
        """Beyond a gamma of 2, smaller gammas come first: they reach the confidence by keeping the
        evidence against, where large ones would fade the evidence for. A slight excess of
        confidence, though, is not worth flattening the map over the whole image."""
        if self.smallest:
            return -exponents
        slight = (exponents >= 0) & (exponents <= (self.unfitted[:, None] > 0))
        return exponents.abs() + torch.where(slight, 0, torch.where(exponents < 0, 1, 1 + LIMIT))

    def _rungs(self, n: int) -> Tensor:
        """Closer together near S, unless the smallest map is wanted."""
        low = self.flattest[:, None]
        if self.smallest:
            return LIMIT + (low - LIMIT) * torch.linspace(0, 1, n)
        start = low.clamp(min=0)
        flatter, sharper = ((torch.arange(1, k + 1) / k) ** 1.5 for k in (n - n // 2, n // 2))
        return torch.cat([start + (low - start) * flatter, start + (LIMIT - start) * sharper], 1)

    def _closer(self, tried: Tensor, errors: Tensor, n: int) -> Tensor:
        """Between two neighbours, about where a straight line comes within the tolerance."""
        ends, at_ends = tried.unfold(1, 2, 1), errors.unfold(1, 2, 1)
        costs, order = self._cost(ends.flatten(1)).view_as(ends).sort(2)
        ends, at_ends = ends.gather(2, order), at_ends.gather(2, order)
        fits = at_ends.abs() <= self.tolerance[:, None, None]
        promising = (fits.any(2) & ~fits.all(2)) | (at_ends.prod(2) < 0)
        # Without any such pair, the error may still dip between the two where it is smallest.
        ranks = torch.where(promising, costs[..., 0], 1e3 + at_ends.abs().sum(2).nan_to_num(1e3))
        chosen = torch.arange(len(tried)), ranks.argmin(1)
        (near, far), (at_near, at_far) = ends[chosen].T[..., None], at_ends[chosen].T[..., None]
        aim = at_near.sign() * self.tolerance[:, None] / 2
        share = ((at_near - aim) / (at_near - at_far)).nan_to_num(0.5).clamp(0.15, 0.85)
        offsets = torch.linspace(-1, 1, n + 2)[1:-1]
        share = share + offsets * offsets.abs() * torch.where(offsets < 0, share, 1 - share)
        return near + (far - near) * share


LARGEST_AREA = 0.9
_AREA_STEPS = 12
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


class Fitted(NamedTuple):
    """Each (B,)."""

    gamma: Tensor  # 1 if there is no fit
    confidence: Tensor
    unfitted_confidence: Tensor


def fit_gamma(
    question: Question,
    soft: Tensor,
    clean: Reading,
    blank: Reading,
    *,
    budget: int,
    column: int = 0,
    tolerance: float = BLANK_TOLERANCE,
    smallest: bool = False,
    skip: Tensor | bool = False,
) -> Fitted:
    """Fit maps in [0, 1] in at most `budget` queries each, and four rounds. One only measures."""
    confidence, unit = clean.value, question.unit[:, column]

    def errors_at(exponents: Tensor, wanted: Tensor) -> Tensor:
        examples = question.examples[wanted].repeat_interleave(exponents.shape[1])
        gammas = per_map(2 ** exponents[wanted].flatten(), soft).to(soft)
        reading = question.read_masked(lambda rows: soft[examples[rows]] ** gammas[rows], examples)
        values = reading.value[:, column].view(-1, exponents.shape[1])
        errors = torch.full_like(exponents, torch.nan)
        return errors.index_put((wanted,), (values - confidence[wanted, None]) / unit[wanted, None])

    tolerances, zero = (clean.kept / 10).clamp(max=tolerance), torch.zeros_like(confidence)
    unfitted = errors_at(zero[:, None], zero == 0)[:, 0]
    pointless = blank_passes(clean, blank, tolerances)
    question.note(BLANK_PASSES, pointless & ~torch.as_tensor(skip))
    exponents, errors = zero, unfitted
    if budget > 1:
        wanted, flattest = ~(pointless | skip), _flattest(soft)
        ladder = Ladder(flattest.masked_fill(~wanted, torch.nan), unfitted, tolerances, smallest)
        exponents, errors = ladder.climb(errors_at, budget - 1)
        _note_failures(question, soft, (wanted & exponents.isnan()).to(soft.device))
    errors = torch.where(exponents.isnan(), unfitted, errors)
    return Fitted(
        2 ** exponents.nan_to_num(0.0), confidence + errors * unit, confidence + unfitted * unit
    )


def blank_passes(clean: Reading, blank: Reading, tolerance: Tensor | float) -> Tensor:
    """A value that the blank image shares may still rest on causes that cancel."""
    return ((clean.kept - blank.kept).abs() <= tolerance) & (not clean.two_sided)


def _flattest(soft: Tensor) -> Tensor:
    """The smallest exponent whose map is small enough to be a success, or NaN."""

    def is_small(exponents: Tensor) -> Tensor:
        areas = (soft ** per_map(2**exponents, soft).to(soft)).flatten(1).mean(1)
        return areas <= LARGEST_AREA

    high = soft.new_full((len(soft),), LIMIT)
    high = high.masked_fill(~is_small(high), torch.nan)
    for halving in range(_AREA_STEPS):
        lower = high - LIMIT / 2**halving
        high = torch.where(is_small(lower), lower, high)
    return high.cpu().double()


def _note_failures(question: Question, soft: Tensor, failed: Tensor) -> None:
    values = soft.flatten(1)
    binary = ((values == 0) | (values == 1)).all(1)
    sparse = (values == 0).float().mean(1) > 1 - LARGEST_AREA
    causes = {_BINARY: binary, _ZEROS: sparse & ~binary, _NO_GAMMA: ~(sparse | binary)}
    for warning, cause in causes.items():
        question.note(warning, failed & cause)


def fit_confidence(
    forward_func: Callable[..., Any],
    inputs: Inputs,
    attributions: Any,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    tolerance: float = BLANK_TOLERANCE,
    prefer: Literal["closest", "smallest"] = "closest",
    max_queries: int = 20,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Inputs:
    """Turn any method's map S into an S ** gamma under which the model keeps its confidence.

    Gamma lies in [1/32, 32], and a fit must have an area of 0.9 or less. Without a fit, S comes
    back unchanged, with a warning. This optimises `dis` directly, so report `area` and the `dis`
    before fitting with it. The arguments not listed are those of `captum_metrics.dis`.

    Args:
        tolerance: The largest |f(x) - f(x * S)| to accept; at most a tenth of f(x) is used.
            For a value, it is a share of the range that masking covers.
        prefer: The fit "closest" to S, trying gammas below 1 before those above 2 since they keep
            evidence against; or the one of "smallest" area.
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
    with Question(
        forward_func,
        call,
        output=output,
        input_axes=input_axes,
        samples=True,
        dtype=dtype,
    ) as question:
        images = question.images
        summed = summed_like(attributions, images, question.axes)
        soft = soft_map(summed.to(images.device, question.dtype), sign)
        known = question.read_clean([target]).at(..., 0), question.read_blank().at(..., 0)
        fitted = fit_gamma(
            question,
            soft,
            *known,
            budget=max_queries,
            tolerance=tolerance,
            smallest=prefer == "smallest",
        )
    maps = over_channels(soft ** per_map(fitted.gamma, soft).to(soft), images)
    return like_inputs(maps, inputs, question.axes)
