"""Insertion and deletion (Petsiuk, Das and Saenko, BMVC 2018) test a map's ranking of the pixels.

Deletion replaces the pixels by a *fill*, such as zero, step by step, starting with the most
relevant. Insertion starts from a blurred image, and restores the pixels in the same order. Each
gives a curve of the model's confidence, and the score is the area under that curve.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from captum_common.arguments import Baselines, Call, DType, Target
from captum_common.axes import InputAxes
from captum_common.batch import Batch
from captum_common.checks import check_choice, check_integer, check_positive
from captum_common.explainer import option_or
from captum_common.maps import along_axes, gaussian_kernel, per_map
from captum_common.runner import ModelFunction
from captum_common.score.classes import Output

from ._inputs import Attributions, Images, Judge, Setup, metric_inputs, nan_where_constant

ProtocolName = Literal["coiba", "mhe"]


@dataclass(frozen=True, kw_only=True)
class _Protocol:
    """A protocol holds one paper's settings for insertion and deletion.

    Attributes:
        steps: The number of steps of a curve.
        kernel_size: The width of insertion's blur, in pixels.
        sigma: The standard deviation of that blur, in pixels.
        blurs_as_rise: Whether the blur is that of RISE's code, which has a kernel of its own and
            pads with zeros. Otherwise it is torchvision's Gaussian blur, which reflects the border.
        fills_with_minimum: Whether deletion's default fill is the image's smallest value, not zero.
    """

    steps: int
    kernel_size: int
    sigma: float
    blurs_as_rise: bool
    fills_with_minimum: bool


_PROTOCOLS = {
    "coiba": _Protocol(
        steps=28, kernel_size=51, sigma=50.0, blurs_as_rise=False, fills_with_minimum=False
    ),
    "mhe": _Protocol(
        steps=224, kernel_size=11, sigma=5.0, blurs_as_rise=True, fills_with_minimum=True
    ),
}


class Curve(NamedTuple):
    """A curve gives the confidence against the fraction of the pixels that were changed.

    Attributes:
        fractions: The fraction at each point, (steps + 1,), from 0 to 1.
        confidences: Each example's confidence at each point, (B, steps + 1).
    """

    fractions: Tensor
    confidences: Tensor

    @property
    def area(self) -> Tensor:
        """Return the area under each example's curve, by the trapezoid rule, (B,)."""
        return torch.trapezoid(self.confidences, self.fractions)


def deletion(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    protocol: ProtocolName = "coiba",
    steps: int | None = None,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return the area under the confidence as the top pixels are removed, (B,). Lower is better.

    Pixels are ranked by their signed attribution. The arguments that are not listed are those of
    `dis`.

    Args:
        baselines: What replaces the pixels. The default is zero, or each image's smallest value if
            `protocol="mhe"`. The CoIBA paper uses black, which for normalised images is
            `(-mean / std).view(1, 3, 1, 1)`.
        protocol: The paper whose settings are used. "coiba" takes 28 steps, and "mhe" takes 224.
        steps: The number of steps. None is the protocol's.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _deletion_curve(judge, call, attributions, _choose_protocol(protocol, steps)).area


def deletion_curve(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    protocol: ProtocolName = "coiba",
    steps: int | None = None,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Curve:
    """Return the curve whose area is `deletion`."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _deletion_curve(judge, call, attributions, _choose_protocol(protocol, steps))


def insertion(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    protocol: ProtocolName = "coiba",
    steps: int | None = None,
    kernel_size: int | None = None,
    sigma: float | None = None,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return the area under the confidence as the top pixels are restored, (B,). Higher is better.

    Pixels are ranked by their signed attribution. The arguments that are not listed are those of
    `dis`.

    Args:
        baselines: The image to start from. None is the blurred image, or zero for a table.
        protocol: The paper whose settings are used. "coiba" takes 28 steps from a Gaussian blur of
            kernel 51 and sigma 50. "mhe" takes 224 steps from RISE's blur of kernel 11 and sigma 5.
        steps: The number of steps. None is the protocol's.
        kernel_size: The width of the blur, an odd number of pixels. None is the protocol's.
        sigma: The blur's standard deviation. None is the protocol's.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    chosen_protocol = _choose_protocol(protocol, steps, kernel_size, sigma)
    return _insertion_curve(judge, call, attributions, chosen_protocol).area


def insertion_curve(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    protocol: ProtocolName = "coiba",
    steps: int | None = None,
    kernel_size: int | None = None,
    sigma: float | None = None,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Curve:
    """Return the curve whose area is `insertion`."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    chosen_protocol = _choose_protocol(protocol, steps, kernel_size, sigma)
    return _insertion_curve(judge, call, attributions, chosen_protocol)


def _choose_protocol(
    name: str, steps: int | None, kernel_size: int | None = None, sigma: float | None = None
) -> _Protocol:
    """Return the named protocol, with its settings overridden by the options that are not None."""
    protocol = _PROTOCOLS[check_choice("protocol", name, _PROTOCOLS)]
    return replace(
        protocol,
        steps=check_integer("steps", option_or(steps, protocol.steps)),
        kernel_size=check_integer("kernel_size", option_or(kernel_size, protocol.kernel_size)),
        sigma=check_positive("sigma", option_or(sigma, protocol.sigma)),
    )


def _deletion_curve(
    judge: Judge, call: Call, attributions: Attributions, protocol: _Protocol
) -> Curve:
    with metric_inputs(judge, call, attributions) as setup:
        batch = setup.batch
        if call.baselines is None and batch.holds_images and protocol.fills_with_minimum:
            smallest_values = batch.inputs.flatten(1).amin(1)
            batch = batch.with_baselines(per_map(smallest_values, batch.inputs))
        counts = setup.counts(setup.usable_steps(protocol.steps))
        # The first point is the clean image, on which the model has run already.
        later_points = _confidences(setup, batch, counts[:, 1:], keeps_top=False)
        confidences = torch.cat([setup.clean.value[:, None], later_points], dim=1)
        return _curve(setup, confidences)


def _insertion_curve(
    judge: Judge, call: Call, attributions: Attributions, protocol: _Protocol
) -> Curve:
    with metric_inputs(judge, call, attributions) as setup:
        batch = setup.batch
        if call.baselines is None and batch.holds_images:
            batch = batch.with_baselines(_blurred(batch.inputs.to(batch.dtype), protocol))
        counts = setup.counts(setup.usable_steps(protocol.steps))
        # The last point is the clean image, on which the model has run already.
        earlier_points = _confidences(setup, batch, counts[:, :-1], keeps_top=True)
        confidences = torch.cat([earlier_points, setup.clean.value[:, None]], dim=1)
        return _curve(setup, confidences)


def _confidences(setup: Setup, batch: Batch, counts: Tensor, *, keeps_top: bool) -> Tensor:
    """Return the confidence for each number k in `counts`, (B, points), in the same shape.

    With `keeps_top`, the model sees only the k top-ranked features. Otherwise it sees all but
    those. The baselines of `batch` fill the features that are hidden.
    """
    feature_ranks = setup.ranks(setup.relevance)

    def make_inputs(examples: Tensor, points: Tensor) -> Tensor:
        is_top = feature_ranks[examples] < counts[examples, points, None]
        is_kept = is_top if keeps_top else ~is_top
        return setup.features.apply(is_kept, batch.for_rows(examples))

    return setup.read_altered(counts.shape[1], make_inputs).value


def _curve(setup: Setup, confidences: Tensor) -> Curve:
    """Return the curve through these points, in the type and on the device of the maps."""
    confidences = nan_where_constant(confidences, setup.maps)
    fractions = setup.fractions(steps=confidences.shape[1] - 1)
    return Curve(fractions.to(confidences), confidences)


def _blurred(images: Tensor, protocol: _Protocol) -> Tensor:
    """Blur the images along every spatial axis.

    The blur is a product with one matrix per axis. Unlike torch's padding and convolution, that
    also works for an image that is smaller than the kernel.
    """
    if protocol.kernel_size % 2 == 0:
        raise ValueError(f"kernel_size must be odd, not {protocol.kernel_size}.")
    if protocol.blurs_as_rise:
        kernel = _rise_kernel(protocol.kernel_size, protocol.sigma)
    else:
        kernel = gaussian_kernel(protocol.kernel_size, protocol.sigma)
    matrices = [
        _convolution_matrix(kernel, length, pads_with_zeros=protocol.blurs_as_rise)
        for length in images.shape[2:]
    ]
    return along_axes(images.flatten(0, 1), matrices).reshape(images.shape)


def _rise_kernel(size: int, sigma: float) -> Tensor:
    """Return RISE's kernel along one axis, which is scipy's Gaussian filter of a short impulse.

    The array is short for its sigma, and the filter reflects the Gaussian's tails back into it. So
    the kernel is nearly uniform.
    """
    impulse = np.zeros(size)
    impulse[size // 2] = 1
    return torch.from_numpy(gaussian_filter1d(impulse, sigma))


def _convolution_matrix(kernel: Tensor, length: int, *, pads_with_zeros: bool) -> Tensor:
    """Return the matrix that convolves an axis with the kernel, (length, length).

    Beyond its ends, the axis is either zero or reflected.
    """
    radius = len(kernel) // 2
    pixels = np.arange(length)
    if pads_with_zeros:
        # The weights that fall on the padding go into a spare column, which is dropped at the end.
        padded_pixels = np.pad(pixels, radius, constant_values=length)
    else:
        padded_pixels = np.pad(pixels, radius, mode="reflect")
    # Row i lists the pixels that lie under the kernel when it is centred on pixel i.
    windows = torch.from_numpy(padded_pixels).unfold(0, len(kernel), 1)
    matrix = kernel.new_zeros(length, length + 1)
    matrix.scatter_add_(1, windows, kernel.expand_as(windows))
    return matrix[:, :length]
