"""Any method's attributions, brought to one channel at the image's resolution."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .arguments import single, working_dtype
from .checks import check_choice
from .maps import is_constant, min_max, per_map, resize

Sign = Literal["positive", "absolute", "raw"]


def summed_map(
    attributions: Any, n_examples: int | None = None, size: Sequence[int] | None = None
) -> Tensor:
    """(B, 1, *size): summed over channels and resized, with its sign and scale intact."""
    maps = torch.as_tensor(single(attributions, "attributions")).detach()
    n_axes = len(size) if size is not None else max(maps.ndim - 2, 2)
    if maps.ndim == n_axes + 1:
        maps = maps[:, None]
    if maps.ndim != n_axes + 2 or n_examples not in (None, len(maps)) or maps.numel() == 0:
        axes = "H, W" if n_axes == 2 else "D, H, W"
        batch = n_examples or "B"
        raise ValueError(
            f"attributions must have the shape ({batch}, C, {axes}) or ({batch}, {axes}), "
            f"not {tuple(maps.shape)}."
        )
    if maps.ndim == 4 and maps.shape[-1] <= 4 < min(maps.shape[1:3]) and maps.shape[2:] != size:
        raise ValueError(
            f"attributions of shape {tuple(maps.shape)} seem to have their channels last. "
            "Pass attributions.permute(0, 3, 1, 2)."
        )
    maps = maps.sum(1, keepdim=True, dtype=working_dtype(maps))
    if not maps.abs().max().isfinite():
        raise ValueError("attributions hold NaN or infinite values. Check the method behind them.")
    if size is None:
        return maps
    # Interpolation would give a constant map a texture of rounding errors.
    return resize(maps.masked_fill(per_map(is_constant(maps), maps), 0), size)


def soft_map(summed: Tensor, sign: Sign) -> Tensor:
    """S, in [0, 1]."""
    check_choice("sign", sign, ("positive", "absolute", "raw"))
    if sign == "raw":
        return min_max(summed)
    return min_max(summed.clamp(min=0) if sign == "positive" else summed.abs())
