"""This module knows along which axis an input has its channels.

Users may keep the channels on any axis, and say which with `input_axes`. Inside this library every
tensor is channels-first. The user's layout is restored for the model, and for the results.
"""

from typing import Any

from torch import Tensor

# A layout such as "BHWC". None means channels-first, with any number of spatial axes.
Axes = str | None
# This is what a user passes as `input_axes`: a layout, or one for each tensor of a tuple.
InputAxes = Axes | tuple[Axes, ...]
# An axis that is longer than this holds something other than the colours of an image.
MOST_COLOURS = 4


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


def check_input_axes(input_axes: Any) -> InputAxes:
    """Do as `check_axes` does, also for a tuple with a layout for each of several tensors."""
    if isinstance(input_axes, tuple):
        return tuple(check_axes(axes) for axes in input_axes)
    return check_axes(input_axes)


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
