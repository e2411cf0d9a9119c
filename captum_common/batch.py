"""A batch holds the user's inputs and baselines, checked and with their channels first.

Users may keep the channels on any axis, and say which with `input_axes`. Inside this library every
tensor is channels-first. The user's layout is restored for the model, and for the results.
"""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .arguments import Baselines, Call, Inputs, single, working_dtype

# A layout such as "BHWC". None means channels-first, with any number of spatial axes.
Axes = str | None
# An axis that is longer than this holds something other than the colours of an image.
MOST_COLOURS = 4


@dataclass(frozen=True)
class Batch:
    """A batch pairs each example with the baseline that replaces its hidden parts.

    Attributes:
        inputs: The examples, (B, C, *size).
        baselines: Their baselines, which broadcast to the same shape.
        axes: The layout in which the user gave them, and in which the model takes them.
    """

    inputs: Tensor
    baselines: Tensor
    axes: Axes

    @classmethod
    def from_call(cls, call: Call, input_axes: Axes) -> "Batch":
        """Check the inputs and the baselines of a call, and bring their channels first."""
        axes = check_axes(input_axes)
        inputs = image_batch(call.inputs, axes)
        return cls(inputs, baseline_batch(call.baselines, inputs, axes), axes)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def examples(self) -> Tensor:
        """Return the numbers of the examples, from 0 to B - 1, on the CPU."""
        return torch.arange(len(self))

    @property
    def size(self) -> tuple[int, ...]:
        """Return the lengths of the spatial axes."""
        return tuple(self.inputs.shape[2:])

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    @property
    def dtype(self) -> torch.dtype:
        """Return the type of the masks and the maps, which is float32 or better."""
        return working_dtype(self.inputs)

    def select(self, rows: slice | Tensor) -> "Batch":
        """Return the batch of some of the examples."""
        return Batch(self.inputs[rows], self.baselines[rows], self.axes)

    def for_rows(self, examples: Tensor) -> "Batch":
        """Return the inputs and baselines for a pass whose row i is a copy of `examples[i]`.

        If all the rows are of one example, the result has a single row, which broadcasts to them.
        """
        distinct = set(examples.tolist())
        if len(distinct) > 1:
            return self.select(examples)
        # This is the usual case, and a slice saves copying the example.
        example = distinct.pop()
        return self.select(slice(example, example + 1))

    def with_baselines(self, baselines: Tensor) -> "Batch":
        """Return the same inputs, with something else in the place of their hidden parts."""
        return replace(self, baselines=baselines)

    def blend(self, masks: Tensor) -> Tensor:
        """Return baseline + mask * (input - baseline), for masks of shape (n, 1 or C, *size).

        Boolean masks choose between the two, with no rounding.
        """
        if masks.dtype == torch.bool:
            return torch.where(masks.to(self.device), self.inputs, self.baselines)
        return torch.addcmul(self.baselines, masks.to(self.baselines), self.inputs - self.baselines)

    def in_users_layout(self, tensor: Tensor) -> Tensor:
        """Return a channels-first tensor in the layout that the user and the model have."""
        return in_users_layout(tensor, self.axes)


def check_axes(axes: Any) -> Axes:
    """Return `input_axes` in capitals, or refuse it if it names no layout that we know."""
    if axes is None:
        return None
    letters = axes.upper() if isinstance(axes, str) else ""
    spatial_letters = set(letters) - {"B", "C"}
    has_batch_and_channels = letters.startswith("B") and "C" in letters
    has_no_repeats = len(set(letters)) == len(letters)
    has_spatial_axes = spatial_letters <= set("DHWT") and 1 <= len(spatial_letters) <= 3
    if not (has_batch_and_channels and has_no_repeats and has_spatial_axes):
        raise ValueError(
            "input_axes must be B, and then C and one to three of D, H, W and T in the input's "
            f'order, such as "BHWC", "BTCHW" or "BCT"; not {axes!r}.'
        )
    return letters


def channels_first(tensor: Tensor, axes: Axes) -> Tensor:
    """Move the channels of a tensor that broadcasts to the inputs into second place."""
    if axes is None or tensor.ndim > len(axes):
        # A tensor with too many axes is refused later, by code that can name it in the message.
        return tensor
    missing_axes = (None,) * (len(axes) - tensor.ndim)
    return tensor[missing_axes].movedim(axes.index("C"), 1)


def in_users_layout(tensor: Tensor, axes: Axes) -> Tensor:
    """Undo `channels_first`, and return a contiguous tensor."""
    channel_axis = 1 if axes is None else axes.index("C")
    return tensor.movedim(1, channel_axis).contiguous()


def like_inputs(attribution: Tensor, inputs: Inputs) -> Inputs:
    """Return the attribution in a tuple if the inputs came in one, as Captum's wrappers expect."""
    return (attribution,) if isinstance(inputs, tuple) else attribution


def image_batch(inputs: Any, axes: Axes = None) -> Tensor:
    """Check the inputs, and return them as one plain, detached, channels-first tensor."""
    images = single(inputs, "inputs")
    if not isinstance(images, Tensor):
        raise TypeError(
            f"inputs must be a tensor of shape (B, C, H, W), not {type(images).__name__}. "
            "Pass the preprocessed batch that the model takes."
        )
    if axes is not None and images.ndim != len(axes):
        raise ValueError(
            f"input_axes={axes!r} names {len(axes)} axes, but inputs have the shape "
            f"{tuple(images.shape)}. Name every axis, the batch first."
        )
    if images.ndim not in (3, 4, 5) or images.numel() == 0:
        raise ValueError(
            "inputs must be a non-empty batch of images (B, C, H, W) or volumes (B, C, D, H, W), "
            f"not of shape {tuple(images.shape)}."
        )
    if axes is None:
        check_channels_first(tuple(images.shape))
    if not images.is_floating_point():
        raise TypeError(
            f"inputs must be floating point, not {images.dtype}. Convert and normalise them as "
            "the model expects, starting with inputs.float() / 255."
        )
    if not images.isfinite().all():
        raise ValueError("inputs hold NaN or infinite values. Check the preprocessing.")
    return channels_first(images.detach().as_subclass(Tensor), axes)


def check_channels_first(shape: tuple[int, ...]) -> None:
    """Refuse inputs whose layout nobody has named, if their shape fits more than one layout."""
    layouts = _layouts_that_fit(shape)
    if len(layouts) == 1:
        return
    offers = " or ".join(f'input_axes="{layout}"' for layout in layouts)
    message = (
        f"Inputs of shape {shape} do not show which axis holds the channels. Pass {offers}, "
        "where C is the axis along which the map stays the same."
    )
    if len(shape) == 3:
        message += " One image needs a batch axis: inputs.unsqueeze(0)."
    raise ValueError(message)


def _layouts_that_fit(shape: tuple[int, ...]) -> list[str]:
    """Return the layouts that inputs of this shape may have, with the likeliest first.

    Channels-first is always among them.
    """
    if len(shape) == 3:
        return ["BTC", "BCT"]
    if len(shape) == 4:
        return ["BHWC", "BCHW"] if _may_be_channels_last_image(shape) else ["BCHW"]

    # These are the four axes after the batch. Any but `third` may be the one with the channels.
    _, first, second, third, last = shape
    first_is_long = first > MOST_COLOURS
    layouts = []
    ends_in_colours = last == 3 and third > 3
    ends_in_short_axis = first_is_long and last < min(first, third)
    if ends_in_colours or ends_in_short_axis:
        layouts.append("BTHWC")
    second_holds_colours = first > 1 and second in (1, 3)
    second_is_short = first_is_long and second < first
    if second_holds_colours or second_is_short:
        layouts.append("BTCHW")
    return [*layouts, "BCDHW"]


def _may_be_channels_last_image(shape: tuple[int, ...]) -> bool:
    _, first, second, last = shape
    if first <= MOST_COLOURS or second == last:
        # The first axis can hold the colours, or the last two form a square picture.
        return False
    return last < first or first == second


def baseline_batch(baselines: Baselines, images: Tensor, axes: Axes = None) -> Tensor:
    """Check the baselines, and return them as a view of the images' shape. None means zero."""
    value = single(baselines, "baselines")
    if value is None:
        value = 0.0
    if not isinstance(value, Tensor | Real):
        raise TypeError(f"baselines must be a number or a tensor, not {type(value).__name__}.")

    baseline = torch.as_tensor(value, dtype=working_dtype(images)).detach()
    if isinstance(value, Tensor):
        baseline = channels_first(baseline, axes)
        is_finite = bool(baseline.isfinite().all())
    else:
        is_finite = math.isfinite(value)
    if not is_finite:
        raise ValueError("baselines hold NaN or infinite values.")

    # A bare (C,) would silently broadcast along the width whenever the two sizes agree.
    is_bare_vector = baseline.ndim == 1 and len(baseline) > 1
    if is_bare_vector or not broadcasts_to(baseline, images):
        raise ValueError(
            f"baselines of shape {tuple(baseline.shape)} do not fit inputs of shape "
            f"{tuple(images.shape)}. Pass a number, one example, or one colour as (1, C, 1, 1)."
        )
    return baseline.to(images.device).expand(images.shape)


def broadcasts_to(tensor: Tensor, inputs: Tensor) -> bool:
    """Tell whether the tensor can be expanded to the shape of the inputs."""
    if tensor.ndim > inputs.ndim:
        return False
    aligned_lengths = zip(reversed(tensor.shape), reversed(inputs.shape), strict=False)
    return all(length in (1, full_length) for length, full_length in aligned_lengths)
