"""`input_axes`: inside, every tensor is channels-first, whatever the model and the user have."""

from typing import Any, TypeVar

from torch import Tensor

from .notices import warn

Axes = str | None  # None is channels-first, of any rank
Given = TypeVar("Given")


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


def warn_of_unlikely_layout(shape: tuple[int, ...]) -> None:
    """For inputs that are about to be read as channels-first without anyone having said so."""
    likely = None
    if shape[-1] <= 4 < min(shape[1], shape[-2]) or (
        len(shape) == 5 and shape[-1] == 3 < shape[-2]
    ):
        likely = "BHWC" if len(shape) == 4 else "BTHWC"
    elif len(shape) == 5 and (shape[2] == 3 != shape[1] != 1 or shape[2] == 1 < 4 < shape[1]):
        likely = "BTCHW"
    if likely:
        own = "BCHW" if len(shape) == 4 else "BCDHW"
        warn(
            f"Inputs of shape {shape} are read as {shape[1]} channels, which all get the same map. "
            f'Pass input_axes="{likely}" if that is their layout, or else input_axes="{own}".'
        )
