"""The model, images and maps that a model-based metric judges.

What the metrics make of a map's order, and of a map that has none.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captum_common.arguments import Call, DType
from captum_common.batch import Axes
from captum_common.checks import check_integer
from captum_common.maps import is_constant, per_map, summed_map
from captum_common.question import Question
from captum_common.score.classes import Output, Score
from captum_common.score.readings import Reading
from captum_common.warnings import UndefinedScoreWarning, warn


def ranks(summed: Tensor) -> Tensor:
    """Each pixel's place, from 0 for the highest. Ties go to the first in reading order."""
    order = summed.flatten(1).argsort(dim=1, descending=True, stable=True)
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places).view_as(summed)


def nan_where_constant(scores: Tensor, maps: Tensor) -> Tensor:
    """The scores, on the maps' device, with NaN for each map that points at nothing."""
    constant = is_constant(maps)
    warn(
        UndefinedScoreWarning(
            "A constant map scores NaN. In the metrics that take sign=, so does a map without a "
            "positive part: pass sign='absolute' or sign='raw' there."
        ),
        constant.tolist(),
    )
    scores = scores.to(maps.dtype).to(maps.device)
    return scores.masked_fill(per_map(constant, scores), torch.nan)


# (each row's example, each row's variant) -> one tensor per row
Variants = Callable[[Tensor, Tensor], Tensor]


class Shared(NamedTuple):
    """Stands for the model, where several metrics judge the same maps of the same images."""

    model: nn.Module
    score: Score
    clean: Tensor  # the clean images' columns
    explained: dict[str, Reading]  # of x * S at the default baseline, by the sign of S


class Judge(NamedTuple):
    """The model whose answers judge a map, with the metric's arguments that say how to run it."""

    forward_func: Callable[..., Any] | Shared
    output: Output
    input_axes: Axes
    dtype: DType
    max_examples_per_batch: int | None


class MetricInputs(NamedTuple):
    question: Question
    maps: Tensor  # (B, 1, ...), signed and unscaled
    clean: Reading  # (B,)
    explained: dict[str, Reading]  # as in `Shared`

    def read_altered(self, n_variants: int, make_images: Variants) -> Reading:
        """(B, n_variants)."""
        examples = self.question.batch.examples.repeat_interleave(n_variants)
        variants = torch.arange(n_variants).repeat(len(self.maps))
        reading = self.question.read_altered(
            lambda r: make_images(examples[r], variants[r]), examples
        )
        return self.as_loss(reading.map(lambda part: part.view(-1, n_variants)))

    def as_loss(self, reading: Reading) -> Reading:
        """Count any move of a regressor's value as a fall, since a cause may lower it too."""
        if not reading.two_sided:
            return reading
        clean = per_map(self.clean.value, reading.value)
        lowered = clean - (reading.value - clean).abs()
        return reading._replace(native=lowered, log_odds=-reading.log_odds.abs())

    @property
    def relevance(self) -> Tensor:
        """What pixels are ranked by. For a regressor, a cause of either sign is relevant."""
        return self.maps.abs() if self.clean.two_sided else self.maps

    def read_masked(self, n_variants: int, make_masks: Variants) -> Reading:
        return self.read_altered(
            n_variants, lambda e, v: self.question.batch.for_rows(e).blend(make_masks(e, v))
        )


@contextmanager
def metric_inputs(judge: Judge, call: Call, attributions: Any) -> Iterator[MetricInputs]:
    """Check a metric's usual arguments, borrow the model, and read the clean images."""
    if judge.max_examples_per_batch is not None:
        check_integer("max_examples_per_batch", judge.max_examples_per_batch)
    model = judge.forward_func
    output: Output | Score = judge.output
    clean = None
    explained: dict[str, Reading] = {}
    if isinstance(model, Shared):
        output = model.score
        clean = model.clean
        if call.baselines is None:
            explained = model.explained
        model = model.model
    with Question(
        model,
        replace(call, internal_batch_size=judge.max_examples_per_batch),
        output=output,
        input_axes=judge.input_axes,
        dtype=judge.dtype,
        clean_columns=clean,
    ) as question:
        images = question.batch.inputs
        maps = summed_map(attributions, len(images), images.shape[2:], question.batch.axes)
        maps = maps.to(images.device, torch.float32 if images.is_mps else maps.dtype)
        yield MetricInputs(question, maps, question.read_clean(), explained)
