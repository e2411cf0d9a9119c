"""Borrowing a model for one call, and handing it back exactly as it was."""

import dis
import functools
import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from types import CellType, CodeType
from typing import Any

import torch
from torch import nn

from .storage import structure_of
from .warnings import TrainingModeWarning, warn

_MOST_ITEMS = 100
_borrowers: dict[int, int] = {}  # a thread, by the id of a module
_returned = threading.Condition()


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
        named = [value.__globals__.get(name) for name in _globals_in(value.__code__)]
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        return [*cells, *named, *(value.__defaults__ or ())]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _globals_in(code: CodeType) -> list[str]:
    """Not `co_names`, which would take the attribute in `self.model` for a global `model`."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*own, *(name for inner in nested for name in _globals_in(inner))]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable of the enclosing function that has no value yet
        return None


@contextmanager
def borrowed(models: Sequence[nn.Module], for_gradients: bool = False) -> Iterator[None]:
    """In eval mode, so that dropout is off and batch statistics stay, and with autograd off."""
    modules = structure_of(models)
    if for_gradients and any(p.is_inference() for model in models for p in model.parameters()):
        raise ValueError(
            "The model's weights were made under torch.inference_mode(), so no gradient can pass "
            "through them. Load it outside that block, or pass copy.deepcopy(model). MHE needs no "
            "gradients."
        )
    with _alone_with(modules), _in_eval_mode(modules), ExitStack() as stack:
        if for_gradients:
            stack.enter_context(torch.inference_mode(False))
            # Autograd would save activations for the gradients of the weights.
            trainable = [p for model in models for p in model.parameters() if p.requires_grad]
            stack.enter_context(_switched_off(trainable, "requires_grad"))
            # timm and open_clip checkpoint even in eval mode, perhaps in the reentrant way.
            checkpointed = [m for m in modules if vars(m).get("grad_checkpointing") is True]
            stack.enter_context(_switched_off(checkpointed, "grad_checkpointing"))
        stack.enter_context(torch.no_grad())
        yield


@contextmanager
def _alone_with(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Another thread's call would run through this one's hooks, so it waits."""
    thread, wanted = threading.get_ident(), set(map(id, modules))
    with _returned:
        _returned.wait_for(lambda: all(_borrowers.get(key, thread) == thread for key in wanted))
        taken = wanted - _borrowers.keys()
        _borrowers.update(dict.fromkeys(taken, thread))
    try:
        yield
    finally:
        with _returned:
            for key in taken:
                del _borrowers[key]
            _returned.notify_all()


def _in_eval_mode(modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    training = [m for m in modules if getattr(m, "training", False)]  # frozen scripts have none
    # A new wrapper round a model in eval mode is itself in training mode, which changes nothing.
    if any(next(module.children(), None) is None for module in training):
        warn(
            TrainingModeWarning(
                "The model is in training mode. It is run in eval mode for this call and put back "
                "afterwards; call model.eval() first to silence this."
            )
        )
    return _switched_off(training, "training")


def put_in_eval_mode(model: nn.Module) -> None:
    """Do what `eval` does, but call no `train` that an export refuses or a trainer would obey."""
    if not any(getattr(module, "training", False) for module in model.modules()):
        return
    if all(map(_train_sets_the_mode, model.modules())):
        model.eval()
        return
    model.training = False
    for child in model.children():
        put_in_eval_mode(child)


def _train_sets_the_mode(module: nn.Module) -> bool:
    """An override that keeps PyTorch's signature prepares for inference, as by merging weights."""
    return "train" not in vars(module) and [*inspect.signature(module.train).parameters] == ["mode"]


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
