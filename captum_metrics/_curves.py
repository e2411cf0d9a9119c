"""Insertion and deletion (Petsiuk, Das and Saenko, BMVC 2018): is the ranking of pixels right?

The two papers' settings for insertion and deletion.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from captum_common.arguments import Call, DType
from captum_common.batch import Axes
from captum_common.checks import check_integer, check_positive
from captum_common.explainer import choose_preset, keyword
from captum_common.maps import along_axes, per_map
from captum_common.score.classes import Output

from ._inputs import Judge, MetricInputs, metric_inputs, nan_where_constant, ranks

ProtocolName = Literal["coiba", "mhe"]


@dataclass(frozen=True, kw_only=True)
class Protocol:
    steps: int = keyword(check_integer)
    kernel_size: int = keyword(check_integer)
    sigma: float = keyword(check_positive)
    zero_padded: bool  # RISE's blur, which the MHE paper took over; otherwise torchvision's
    fill_with_minimum: bool

    def blur(self, images: Tensor) -> Tensor:
        """The images blurred along every spatial axis, whatever their size."""
        if self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, not {self.kernel_size}.")
        kernel = self._kernel(self.sigma)
        matrices = [self._matrix(kernel, length) for length in images.shape[2:]]
        return along_axes(images.flatten(0, 1), matrices).reshape(images.shape)

    def _kernel(self, sigma: float) -> Tensor:
        offsets = np.arange(self.kernel_size) - self.kernel_size // 2
        if self.zero_padded:  # a filtered impulse, whose tails fold back: nearly a box
            return torch.from_numpy(gaussian_filter1d((offsets == 0).astype(float), sigma))
        return torch.from_numpy(-0.5 * (offsets / sigma) ** 2).softmax(0)

    def _matrix(self, kernel: Tensor, length: int) -> Tensor:
        radius, pixels = len(kernel) // 2, np.arange(length)
        if self.zero_padded:
            padded = np.pad(pixels, radius, constant_values=length)  # a column that is dropped
        else:
            padded = np.pad(pixels, radius, mode="reflect")
        sources = torch.from_numpy(padded).unfold(0, len(kernel), 1)
        matrix = kernel.new_zeros(length, length + 1)
        return matrix.scatter_add_(1, sources, kernel.expand_as(sources))[:, :length]


PROTOCOLS = {
    "coiba": Protocol(
        steps=28, kernel_size=51, sigma=50.0, zero_padded=False, fill_with_minimum=False
    ),
    "mhe": Protocol(steps=224, kernel_size=11, sigma=5.0, zero_padded=True, fill_with_minimum=True),
}


class Curve(NamedTuple):
    """The confidence against the fraction of pixels that were changed."""

    fractions: Tensor
    """(steps + 1,), from 0 to 1."""
    confidences: Tensor
    """(B, steps + 1)."""

    @property
    def area(self) -> Tensor:
        """The trapezoid area under each curve, (B,)."""
        return torch.trapezoid(self.confidences, self.fractions)


def deletion(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    protocol: ProtocolName = "coiba",
    steps: int | None = None,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """The area under the confidence as the top-ranked pixels are removed, (B,). Lower is better.

    Pixels are ranked by their signed attribution. The arguments not listed are those of `dis`.

    Args:
        baselines: The fill. None is zero, or each image's smallest value under "mhe". For the
            CoIBA paper's black, pass (-mean / std).view(1, 3, 1, 1).
        protocol: "coiba" takes 28 steps, and "mhe" 224.
        steps: Overrides the protocol's number of steps.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    settings = choose_preset(PROTOCOLS, protocol, option="protocol", steps=steps)
    return _deletion(judge, call, attributions, settings).area


def deletion_curve(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    protocol: ProtocolName = "coiba",
    steps: int | None = None,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Curve:
    """The curve whose area is `deletion`."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    settings = choose_preset(PROTOCOLS, protocol, option="protocol", steps=steps)
    return _deletion(judge, call, attributions, settings)


def _deletion(judge: Judge, call: Call, attributions: Any, settings: Protocol) -> Curve:
    with metric_inputs(judge, call, attributions) as given:
        images = given.question.batch.inputs
        fill = given.question.batch.baselines
        if call.baselines is None and settings.fill_with_minimum:
            fill = per_map(images.flatten(1).amin(1), images)
        return _curve(given, fill, settings.steps, inserting=False)


def insertion(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    protocol: ProtocolName = "coiba",
    steps: int | None = None,
    kernel_size: int | None = None,
    sigma: float | None = None,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """The area under the confidence as the top-ranked pixels are restored, (B,). Higher is better.

    Pixels are ranked by their signed attribution. The arguments not listed are those of `dis`.

    Args:
        baselines: The image to start from, in place of the blurred input.
        protocol: "coiba" takes 28 steps from a Gaussian blur of kernel 51 and sigma 50; "mhe"
            takes 224 from RISE's blur of kernel 11 and sigma 5.
        steps: Overrides the protocol's number of steps.
        kernel_size: Overrides the width of the blur, an odd number of pixels.
        sigma: Overrides the blur's standard deviation.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    settings = choose_preset(
        PROTOCOLS, protocol, option="protocol", steps=steps, kernel_size=kernel_size, sigma=sigma
    )
    return _insertion(judge, call, attributions, settings).area


def insertion_curve(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    protocol: ProtocolName = "coiba",
    steps: int | None = None,
    kernel_size: int | None = None,
    sigma: float | None = None,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Curve:
    """The curve whose area is `insertion`."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    settings = choose_preset(
        PROTOCOLS, protocol, option="protocol", steps=steps, kernel_size=kernel_size, sigma=sigma
    )
    return _insertion(judge, call, attributions, settings)


def _insertion(judge: Judge, call: Call, attributions: Any, settings: Protocol) -> Curve:
    with metric_inputs(judge, call, attributions) as given:
        start = given.question.batch.baselines
        if call.baselines is None:
            start = settings.blur(given.question.batch.inputs.to(start.dtype))
        return _curve(given, start, settings.steps, inserting=True)


def _curve(given: MetricInputs, fill: Tensor, steps: int, inserting: bool) -> Curve:
    images = given.question.batch.inputs
    places = ranks(given.relevance)
    n_pixels = places[0].numel()
    steps = min(int(steps), n_pixels)
    counts = torch.arange(steps + 1) * n_pixels // steps
    queried = counts[:-1] if inserting else counts[1:]  # the other end is the clean image

    def altered(examples: Tensor, variants: Tensor) -> Tensor:
        top = places[examples] < per_map(queried[variants].to(places.device), places)
        return torch.where(top == inserting, images[examples], fill[examples])

    points = [given.read_altered(steps, altered).value, given.clean.value[:, None]]
    confidences = nan_where_constant(torch.cat(points[:: 1 if inserting else -1], 1), given.maps)
    return Curve((counts.double() / n_pixels).to(confidences), confidences)
