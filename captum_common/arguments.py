"""This module brings the arguments of a call, which Captum takes in many forms, into one form.

The inputs and the baselines have a module of their own, `batch`.
"""

import copy
from collections.abc import MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor

from .checks import is_integer

Inputs = TypeVar("Inputs", Tensor, tuple[Tensor, ...])
Tensors = Tensor | tuple[Tensor, ...]
Baselines = Tensor | float | tuple[Tensor | float | None, ...] | None
# A target is one class for all the examples, or a class for each. A tuple indexes several axes.
_Class = int | np.integer | tuple[int, ...] | Tensor
Target = _Class | Sequence[_Class] | np.ndarray | None
FeatureMask = Tensor | tuple[Tensor | None, ...] | None
# A map is either enlarged to the size of the input, or left on the method's own grid.
Resolution = Literal["input", "layer"]
RESOLUTIONS = get_args(Resolution)
DType = torch.dtype | str | None

# float32 needs no autocast, so it stands for "leave the model as it is".
_AUTOCAST_DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Call:
    """A call holds the arguments that every method shares, as the user gave them.

    A method with options of its own adds them in a subclass. The defaults are those of `attribute`.
    """

    inputs: Tensors
    baselines: Baselines = None
    target: Target = None
    additional_forward_args: Any = None
    _: KW_ONLY
    against: Target = None
    internal_batch_size: int | None = None
    perturbations_per_eval: int | None = None
    seed: int | None = None
    show_progress: bool = False


def single(value: Any, name: str) -> Any:
    """Return the only element of one of Captum's tuples, or the value itself if it is no tuple."""
    if not isinstance(value, tuple):
        return value
    if len(value) != 1:
        raise ValueError(
            f"{name} is a tuple of {len(value)}, but there must be just one, for one batch of "
            "images."
        )
    return value[0]


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return one of Captum's tuples as it is, and anything else in a tuple of one."""
    return value if isinstance(value, tuple) else (value,)


def resolve_targets(
    target: Any, n_examples: int, class_shape: tuple[int, ...], name: str = "target"
) -> Tensor:
    """Turn any of Captum's forms of `target` into one column number per example, (B,).

    `class_shape` is the shape of one example's scores before they were flattened into columns.
    `name` is the argument that an error should blame.
    """
    if isinstance(target, Tensor | np.ndarray):
        values = target.reshape(-1).tolist()
        target = values[0] if len(values) == 1 else values
    if not isinstance(target, list):
        target = [target] * n_examples
    if len(target) != n_examples:
        raise ValueError(
            f"{name} has {len(target)} entries for {n_examples} examples. "
            "Pass one class for all, or one per example. Under NoiseTunnel, pass a list or a "
            "tensor, since it does not repeat a numpy array."
        )
    return torch.tensor([_column_number(entry, class_shape, name) for entry in target])


def _column_number(entry: Any, class_shape: tuple[int, ...], name: str) -> int:
    """Return the flat position of one example's target, which is an integer or a tuple of them."""
    if isinstance(entry, Tensor) and entry.numel() == 1:
        entry = entry.item()
    indices = entry if isinstance(entry, tuple) else (entry,)
    if not all(is_integer(index) for index in indices):
        raise TypeError(f"{name} must hold integer class indices, not {entry!r}.")
    if len(indices) != len(class_shape):
        raise ValueError(
            f"{name} {entry!r} does not index an output of shape {class_shape} per example. "
            "A tuple is one index with several axes; for a class per example, pass a list."
        )
    for index, size in zip(indices, class_shape, strict=True):
        if not -size <= index < size:
            classes = " x ".join(map(str, class_shape))
            raise ValueError(f"{name} {entry!r} is out of range: the model has {classes} classes.")
    return int(np.ravel_multi_index(indices, class_shape, mode="wrap"))


def argument_tuple(additional_forward_args: Any) -> tuple[Any, ...]:
    """Return the model's further arguments as a tuple, which may be empty."""
    if additional_forward_args is None:
        return ()
    return as_tuple(additional_forward_args)


def argument_for_rows(argument: Any, examples: Tensor, n_examples: int) -> Any:
    """Adapt one of `additional_forward_args` to a pass whose row i copies example `examples[i]`.

    A tensor with one row per example is indexed, also inside a plain list, a plain tuple or a dict.
    Everything else is shared by all the examples.
    """
    if not _holds_tensors(argument):
        # The very same object is handed on, since the model may write into it.
        return argument
    if type(argument) in (list, tuple):
        return type(argument)(argument_for_rows(item, examples, n_examples) for item in argument)
    if isinstance(argument, MutableMapping):
        mapping = copy.copy(argument)
        for key in list(mapping):
            mapping[key] = argument_for_rows(mapping[key], examples, n_examples)
        return mapping
    if argument.ndim > 0 and len(argument) == n_examples:
        return argument.detach()[examples.to(argument.device)]
    if argument.is_inference():
        # Autograd cannot save a tensor that was made in inference mode, but it can save a copy.
        return argument.clone()
    return argument


def _holds_tensors(argument: Any) -> bool:
    if isinstance(argument, MutableMapping):
        return any(_holds_tensors(item) for item in argument.values())
    if type(argument) in (list, tuple):
        return any(_holds_tensors(item) for item in argument)
    return isinstance(argument, Tensor)


def check_dtype(dtype: DType) -> torch.dtype | None:
    """Return the type for autocast that `dtype` asks for, or None to leave the model as it is."""
    name = "float32" if dtype is None else str(dtype).removeprefix("torch.")
    if name not in _AUTOCAST_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_AUTOCAST_DTYPES)}; not {dtype!r}.")
    return _AUTOCAST_DTYPES[name]


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Return a context in which a model computes in this type. None changes nothing."""
    if dtype is None:
        return nullcontext()
    return torch.autocast(device.type, dtype)


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that suspends autocast, for our own arithmetic inside a model's pass."""
    return torch.autocast(device.type, enabled=False)


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which we compute with this tensor: its own, but at least float32."""
    return torch.promote_types(tensor.dtype, torch.float32)


def precise_device(tensor: Tensor) -> torch.device:
    """Return where to compute in float64: on the tensor's device, unless that is Apple's GPU."""
    return torch.device("cpu") if tensor.is_mps else tensor.device


def in_float64(tensor: Tensor) -> Tensor:
    """Return the tensor in float64, on a device that has that type."""
    # These are two steps, because moving and casting in one call gives zeros on Apple's GPU.
    return tensor.to(precise_device(tensor)).double()
