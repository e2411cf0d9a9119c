"""Captum's forms of `target`, as one class index per example."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .checks import is_integer


def resolve_targets(
    target: Any, n_examples: int, class_shape: tuple[int, ...], name: str = "target"
) -> Tensor:
    """(B,) indices into scores that had `class_shape` per example before they were flattened."""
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
    return torch.tensor([_column(entry, class_shape, name) for entry in target])


def _column(entry: Any, class_shape: tuple[int, ...], name: str) -> int:
    if isinstance(entry, Tensor) and entry.numel() == 1:
        entry = entry.item()
    index = entry if isinstance(entry, tuple) else (entry,)
    if not all(map(is_integer, index)):
        raise TypeError(f"{name} must hold integer class indices, not {entry!r}.")
    if len(index) != len(class_shape):
        raise ValueError(
            f"{name} {entry!r} does not index an output of shape {class_shape} per example. "
            "A tuple is one index with several axes; for a class per example, pass a list."
        )
    if not all(-size <= i < size for i, size in zip(index, class_shape, strict=True)):
        classes = " x ".join(map(str, class_shape))
        raise ValueError(f"{name} {entry!r} is out of range: the model has {classes} classes.")
    return int(np.ravel_multi_index(index, class_shape, mode="wrap"))
