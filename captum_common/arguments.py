"""Captum's forms of inputs, baselines and additional arguments, brought into one form each.

`input_axes`: inside, every tensor is channels-first, whatever the model and the user have.
"""

import copy
import math
from collections.abc import MutableMapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from .checks import is_integer

Axes = str | None  # None is channels-first, of any rank
Given = TypeVar("Given")
_MOST_COLOURS = 4


def check_axes(axes: Any) -> Axes:
    if axes is None:
        return None
    letters = axes.upper() if isinstance(axes, str) else ""
    spatial = set(letters) - {"B", "C"}
    well_formed = letters[:1] == "B" and "C" in letters and len(letters) == len(spatial) + 2
    if not (well_formed and spatial <= set("DHWT") and 1 <= len(spatial) <= 3):
        raise ValueError(
            "input_axes must be B, and then C and one to three of D, H, W and T in the input's "
            f'order, such as "BHWC", "BTCHW" or "BCT"; not {axes!r}.'
        )
    return letters


def channels_first(value: Given, axes: Axes) -> Given:
    """For a tensor that broadcasts to the inputs. Anything else is left for its own check."""
    if axes is None or not isinstance(value, Tensor) or value.ndim > len(axes):
        return value
    return value[(None,) * (len(axes) - value.ndim)].movedim(axes.index("C"), 1)  # type: ignore[return-value]


def as_given(tensor: Tensor, axes: Axes) -> Tensor:
    """Back in the user's layout, and contiguous."""
    return tensor.movedim(1, axes.index("C") if axes else 1).contiguous()


def check_channels_first(shape: tuple[int, ...]) -> None:
    """Refuse a shape that another layout fits, for inputs whose layout nobody has named."""
    if len(layouts := _layouts_that_fit(shape)) > 1:
        offers = " or ".join(f'input_axes="{layout}"' for layout in layouts)
        message = (
            f"Inputs of shape {shape} do not show which axis holds the channels. Pass {offers}, "
            "where C is the axis along which the map stays the same."
        )
        if len(shape) == 3:
            message += " One image needs a batch axis: inputs.unsqueeze(0)."
        raise ValueError(message)


def _layouts_that_fit(shape: tuple[int, ...]) -> list[str]:
    """Return them with the likeliest first. Channels-first is always among them."""
    if len(shape) == 3:
        return ["BTC", "BCT"]
    first, second, *_, last = shape[1:]
    is_long = first > _MOST_COLOURS
    if len(shape) == 4:
        fits_channels_last = is_long and second != last and (last < first or first == second)
        return ["BHWC", "BCHW"] if fits_channels_last else ["BCHW"]
    layouts = []
    ends_in_colours = last == 3 and shape[-2] > 3
    if ends_in_colours or (is_long and last < min(first, shape[-2])):
        layouts.append("BTHWC")
    if (first > 1 and second in (1, 3)) or (is_long and second < first):
        layouts.append("BTCHW")
    return [*layouts, "BCDHW"]


Inputs = TypeVar("Inputs", Tensor, tuple[Tensor, ...])
Baselines = Tensor | float | tuple[Tensor | float, ...] | None


@dataclass(frozen=True)
class Call:
    """The arguments of one call that every method shares, as the user gave them.

    A method with options of its own adds them in a subclass. The defaults are those of `attribute`.
    """

    inputs: Tensor | tuple[Tensor, ...]
    baselines: Baselines = None
    target: Any = None
    additional_forward_args: Any = None
    _: KW_ONLY
    against: Any = None
    internal_batch_size: int | None = None
    perturbations_per_eval: int | None = None
    seed: int | None = None
    show_progress: bool = False


def working_dtype(tensor: Tensor) -> torch.dtype:
    """float32 or better."""
    return torch.promote_types(tensor.dtype, torch.float32)


def precise_device(tensor: Tensor) -> torch.device:
    """Where to compute in float64: beside the tensor, unless that is Apple's GPU, which cannot."""
    return torch.device("cpu") if tensor.is_mps else tensor.device


def in_float64(tensor: Tensor) -> Tensor:
    """Return it on its precise device. Moving and casting in one call gives zeros on Apple's."""
    return tensor.to(precise_device(tensor)).double()


def single(value: Any, name: str) -> Any:
    """The one element of a Captum tuple, or the value itself."""
    if not isinstance(value, tuple):
        return value
    if len(value) != 1:
        raise ValueError(
            f"{name} is a tuple of {len(value)}, but only one image tensor can be explained. Pass "
            "the others to the model as attribute(image, additional_forward_args=(other, ...)). "
            "To explain the second of two, wrap the model: lambda second, first: model(first, "
            "second)."
        )
    return value[0]


def image_batch(inputs: Any, axes: Axes = None) -> Tensor:
    """The inputs as one plain, detached tensor, channels-first."""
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
    if (axes is None and images.ndim not in (3, 4, 5)) or images.numel() == 0:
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


def like_inputs(result: Tensor, inputs: Inputs, axes: Axes) -> Inputs:
    """In their layout, and a tuple for a tuple, as Captum's wrappers expect."""
    result = as_given(result, axes)
    return (result,) if isinstance(inputs, tuple) else result


def baseline_batch(baselines: Any, images: Tensor, axes: Axes = None) -> Tensor:
    """The baselines as a view of the images' shape. None is zero."""
    value = channels_first(single(baselines, "baselines"), axes)
    if value is None:
        value = 0.0
    if not isinstance(value, Tensor | Real):
        raise TypeError(f"baselines must be a number or a tensor, not {type(value).__name__}.")
    baseline = torch.as_tensor(value, dtype=working_dtype(images)).detach()
    if not (baseline.isfinite().all() if isinstance(value, Tensor) else math.isfinite(value)):
        raise ValueError("baselines hold NaN or infinite values.")
    # A bare (C,) would silently broadcast along the width whenever the two sizes agree.
    if (baseline.ndim == 1 and len(baseline) > 1) or not _broadcasts(baseline, images):
        raise ValueError(
            f"baselines of shape {tuple(baseline.shape)} do not fit inputs of shape "
            f"{tuple(images.shape)}. Pass a number, one example, or one colour as (1, C, 1, 1)."
        )
    return baseline.to(images.device).expand(images.shape)


def looks_like_a_class(baselines: Any, images: Tensor) -> bool:
    """Captum's gradient methods take the target where the others take the baselines."""
    if isinstance(baselines, Tensor) and baselines.numel() == 1:
        baselines = baselines.item()
    return is_integer(baselines) and baselines > max(1, 1.5 * float(images.abs().max()))


def _broadcasts(small: Tensor, large: Tensor) -> bool:
    sizes = zip(reversed(small.shape), reversed(large.shape), strict=False)
    return small.ndim <= large.ndim and all(own in (1, other) for own, other in sizes)


def argument_tuple(additional_forward_args: Any) -> tuple[Any, ...]:
    if additional_forward_args is None:
        return ()
    if isinstance(additional_forward_args, tuple):
        return additional_forward_args
    return (additional_forward_args,)


def arguments_for(arguments: tuple[Any, ...], examples: Tensor, n_examples: int) -> list[Any]:
    """The arguments for some rows. Only a tensor with one row per example is per-example."""

    def for_rows(value: Any) -> Any:
        if not _holds_tensors(value):  # handed on as it is, since the model may write into it
            return value
        if type(value) in (list, tuple):
            return type(value)(map(for_rows, value))
        if isinstance(value, MutableMapping):
            value = copy.copy(value)
            for key in list(value):
                value[key] = for_rows(value[key])
            return value
        if value.ndim and len(value) == n_examples:
            return value.detach()[examples.to(value.device)]
        return value.clone() if value.is_inference() else value  # autograd cannot save those

    return [for_rows(value) for value in arguments]


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, MutableMapping):
        value = list(value.values())
    nested = type(value) in (list, tuple) and any(map(_holds_tensors, value))
    return nested or isinstance(value, Tensor)
