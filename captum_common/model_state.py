"""Borrowing a model for one call, and handing it back exactly as it was."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from types import CellType, CodeType
from typing import Any

import torch
from torch import nn

from .notices import warn

_MOST_ITEMS = 100


def models_behind(forward_func: Any, depth: int = 4) -> list[nn.Module]:
    """The modules that a callable is, is bound to, or names in its body."""
    if isinstance(forward_func, nn.Module):
        return [forward_func]
    found = (m for held in _held_by(forward_func) if depth for m in models_behind(held, depth - 1))
    return list(dict.fromkeys(found))


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):  # an ensemble, say
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return [item for item in items if isinstance(item, nn.Module)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        return [*cells, *named, *(value.__defaults__ or ())]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _names_in(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names_in(inner))]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable of the enclosing function that has no value yet
        return None


@contextmanager
def evaluating(models: Sequence[nn.Module]) -> Iterator[None]:
    """Run in eval mode, so that dropout is off and batch statistics are not overwritten."""
    modules = (module for model in models for module in model.modules())
    training = [m for m in modules if getattr(m, "training", False)]  # frozen scripts have none
    # A new wrapper round a model in eval mode is itself in training mode, which changes nothing.
    if any(next(module.children(), None) is None for module in training):
        warn(
            "The model is in training mode. It is run in eval mode for this call and put back "
            "afterwards; call model.eval() first to silence this."
        )
    with _switched_off(training, "training"):
        yield


def frozen(models: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Keep autograd from saving activations for gradients of the weights."""
    trainable = [p for model in models for p in model.parameters() if p.requires_grad]
    return _switched_off(trainable, "requires_grad")


def without_checkpointing(models: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """timm and open_clip recompute blocks in the backward pass, even in eval mode; the
    recomputation would not see the noise that a hook added."""
    modules = (module for model in models for module in model.modules())
    checkpointed = [module for module in modules if vars(module).get("grad_checkpointing") is True]
    return _switched_off(checkpointed, "grad_checkpointing")


@contextmanager
def _switched_off(owners: Sequence[object], flag: str) -> Iterator[None]:
    """Clear a flag that all the owners have set, and set it again afterwards."""
    try:
        for owner in owners:
            setattr(owner, flag, False)
        yield
    finally:
        for owner in owners:
            setattr(owner, flag, True)


def half_precision_of(models: Sequence[nn.Module]) -> torch.dtype | None:
    """float16 or bfloat16 if all the weights have that type."""
    dtypes = {p.dtype for model in models for p in model.parameters() if p.is_floating_point()}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None
