"""`fit_confidence`: bending any map, with its ranking intact, until it keeps the confidence."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Baselines, Inputs, image_batch, like_inputs, rows_per_pass
from captum_common.attributions import Sign, soft_map, summed_map
from captum_common.checks import check_choice, check_integer, check_positive
from captum_common.classifier import BLANK_PASSES, Classifier
from captum_common.maps import over_channels
from captum_common.outputs import Output

from .gamma import LARGEST_AREA, GammaSearch

TOLERANCE = 0.02
_UNFITTED = "The map could not be fitted to the confidence and is returned unchanged: "
_BINARY = _UNFITTED + "it is binary or constant, so no exponent changes it. Use a soft map."
_ZEROS = _UNFITTED + (
    "its zeros stay zero at every exponent, and the model needs some of them. For a signed map, "
    "try sign='absolute'; otherwise raise the tolerance."
)
_NO_GAMMA = _UNFITTED + (
    f"no exponent was found that reaches it with an area of {LARGEST_AREA} or less. The model "
    "needs nearly the whole image, or the map misses what it needs; more samples may help."
)


class Fitted(NamedTuple):
    gamma: float  # 1 if there is no fit
    confidence: float
    unfitted_confidence: float


def fit_gamma(
    model: Classifier,
    example: int,
    target: int,
    soft: Tensor,
    *,
    confidence: float,
    baseline_confidence: float,
    budget: int,
    tolerance: float = TOLERANCE,
    smallest: bool = False,
) -> Fitted:
    """Fit one map, (1, 1 or C, ...) in [0, 1], in at most `budget` queries. One only measures."""

    def error_at(exponent: float) -> float:
        scores = model.score_masked(lambda _: soft**2**exponent, torch.tensor([example]))
        return float(scores[0, target].sigmoid()) - confidence

    tolerance = min(tolerance, confidence / 10)
    unfitted = error_at(0.0)
    search = GammaSearch(
        error_at, lambda e: float((soft**2**e).mean()), tolerance, budget, errors={0.0: unfitted}
    )
    exponent = 0.0
    if abs(baseline_confidence - confidence) <= tolerance:
        model.notices.add(BLANK_PASSES, example)
    elif budget > 1:
        found = search.smallest() if smallest else search.closest()
        if found is None:
            model.notices.add(_cause_of_failure(soft), example)
        exponent = found or 0.0
    return Fitted(2**exponent, confidence + search.errors[exponent], confidence + unfitted)


def _cause_of_failure(soft: Tensor) -> str:
    if ((soft == 0) | (soft == 1)).all():
        return _BINARY
    return _ZEROS if (soft == 0).float().mean() > 1 - LARGEST_AREA else _NO_GAMMA


def fit_confidence(
    forward_func: Callable[..., Any],
    inputs: Inputs,
    attributions: Any,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    tolerance: float = TOLERANCE,
    prefer: Literal["closest", "smallest"] = "closest",
    max_queries: int = 20,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
) -> Inputs:
    """Turn any method's map S into an S ** gamma under which the model keeps its confidence.

    Gamma lies in [1/32, 32], and a fit must have an area of 0.9 or less. Without a fit, S comes
    back unchanged, with a warning. This optimises `dis` directly, so report `area` and the `dis`
    before fitting with it. The arguments not listed are those of `captum_metrics.dis`.

    Args:
        tolerance: The largest |f(x) - f(x * S)| to accept; at most a tenth of f(x) is used.
        prefer: The fit "closest" to S, trying gammas below 1 before those above 2 since they keep
            evidence against; or the one of "smallest" area.
        max_queries: The most maps to try per example.

    Returns:
        Maps of the inputs' shape in [0, 1].

    Examples:
        >>> fitted = fit_confidence(model, images, Occlusion(model).attribute(images, ...))
    """
    images = image_batch(inputs)
    check_positive("tolerance", tolerance)
    check_choice("prefer", prefer, ("closest", "smallest"))
    check_integer("max_queries", max_queries, minimum=2)
    model = Classifier(
        forward_func,
        images,
        baselines=baselines,
        additional_forward_args=additional_forward_args,
        output=output,
        batch_size=rows_per_pass(images, max_examples_per_batch),
    )
    summed = summed_map(attributions, len(images), images.shape[2:])
    maps = soft_map(summed.to(images.device, model.dtype), sign)
    with model.session():
        clean, blank = model.score_clean(), model.score_baselines()
        for example, column in enumerate(model.targets(target, clean).tolist()):
            fitted = fit_gamma(
                model,
                example,
                column,
                maps[example][None],
                confidence=float(clean[example, column].sigmoid()),
                baseline_confidence=float(blank[example, column].sigmoid()),
                budget=max_queries,
                tolerance=tolerance,
                smallest=prefer == "smallest",
            )
            maps[example] **= fitted.gamma
    return like_inputs(over_channels(maps, images), inputs)
