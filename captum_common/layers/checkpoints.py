"""Models that drop their activations, to compute them again in the backward pass.

That second computation would see neither our hooks nor the noise that they added.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

_MARK = "captum-faithful is looking for activation checkpoints"


def uses_checkpoints(run: Callable[[], Any]) -> bool:
    """`torch.utils.checkpoint` works through hooks on saved tensors, so forbid those and see."""
    try:
        with torch.enable_grad(), disable_saved_tensors_hooks(_MARK):
            run()
    except RuntimeError as error:
        if _MARK not in str(error):
            raise
        return True
    return False


class ActivationsKept(TorchFunctionMode):
    """The innermost hooks win, so a checkpoint gets nothing to drop, and never recomputes."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with saved_tensors_hooks(Tensor.detach, lambda kept: kept):
            return func(*args, **(kwargs or {}))


def keeping_activations(function: Callable[..., Any]) -> Callable[..., Any]:
    def kept(*arguments: Any) -> Any:
        with ActivationsKept():
            return function(*arguments)

    return kept
