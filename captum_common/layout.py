"""`input_axes`: inside, every tensor is channels-first, whatever the model and the user have."""

from typing import Any, TypeVar

from torch import Tensor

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
