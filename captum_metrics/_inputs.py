"""The model, images and maps that a model-based metric judges."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captum_common.checks import check_integer
from captum_common.forward import Forward
from captum_common.layout import Axes
from captum_common.maps import per_map, summed_like
from captum_common.precision import DType
from captum_common.readings import Reading
from captum_common.scores import Output, Score

# (each row's example, each row's variant) -> one tensor per row
Variants = Callable[[Tensor, Tensor], Tensor]


class Shared(NamedTuple):
    """Stands for the model, where several metrics judge the same maps of the same images."""

    model: nn.Module
    score: Score
    clean: Tensor  # the clean images' columns
    explained: dict[str, Reading]  # of x * S at the default baseline, by the sign of S


class MetricInputs(NamedTuple):
    forward: Forward
    maps: Tensor  # (B, 1, ...), signed and unscaled
    clean: Reading  # (B,)
    explained: dict[str, Reading]  # as in `Shared`

    def read_altered(self, n_variants: int, make_images: Variants) -> Reading:
        """(B, n_variants)."""
        examples = self.forward.examples.repeat_interleave(n_variants)
        variants = torch.arange(n_variants).repeat(len(self.maps))
        reading = self.forward.read_altered(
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
        return self.read_altered(n_variants, lambda e, v: self.forward.masked(make_masks(e, v), e))


@contextmanager
def metric_inputs(
    forward_func: Callable[..., Any] | Shared,
    inputs: Any,
    attributions: Any,
    baselines: Any,
    additional_forward_args: Any,
    target: Any,
    output: Output,
    max_examples_per_batch: int | None,
    input_axes: Axes,
    dtype: DType,
    **_: Any,
) -> Iterator[MetricInputs]:
    """From a metric's `locals()`: check the usual ones, borrow the model, read the clean images."""
    if max_examples_per_batch is not None:
        check_integer("max_examples_per_batch", max_examples_per_batch)
    options: dict[str, Any] = {"output": output, "input_axes": input_axes, "dtype": dtype}
    explained: dict[str, Reading] = {}
    if isinstance(forward_func, Shared):
        options |= {"output": forward_func.score, "clean": forward_func.clean}
        explained = forward_func.explained if baselines is None else {}
        forward_func = forward_func.model
    given = (forward_func, inputs, baselines, additional_forward_args, target)
    with Forward(*given, internal_batch_size=max_examples_per_batch, **options) as forward:
        images = forward.images
        maps = summed_like(attributions, images, forward.axes)
        maps = maps.to(images.device, torch.float32 if images.is_mps else maps.dtype)
        yield MetricInputs(forward, maps, forward.read_clean(), explained)
