"""This module lets a method watch and alter a model's layers, each for one `with` block.

A model may run one encoder on two images, of which only one is explained. Its run on the other is
a *bystander*, and no hook of this module fires there. `skipping_bystanders` says which runs those
are.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..storage import leaves_of

# This is given a module's output, and returns a tensor to take its place, or None to keep it.
OutputAction = Callable[[Tensor], Tensor | None]
Function = Callable[..., Any]

# These are the modules whose present run is a bystander.
_bystanders: ContextVar[frozenset[nn.Module]] = ContextVar("bystanders", default=frozenset())


def skipping_bystanders(function: Function, image_turns: Mapping[nn.Module, int]) -> Function:
    """Return a wrapper of a forward pass, in which only one run of each of these modules counts.

    `image_turns` gives the number of that run, counted from 0.
    """
    if not image_turns:
        return function

    def forward(*arguments: Any) -> Any:
        n_runs: Counter[nn.Module] = Counter()

        def note_run(module: nn.Module, _inputs: object) -> None:
            if n_runs[module] == image_turns[module]:
                _bystanders.set(_bystanders.get() - {module})
            else:
                _bystanders.set(_bystanders.get() | {module})
            n_runs[module] += 1

        with ExitStack() as stack, eagerly():
            stack.callback(_bystanders.reset, _bystanders.set(frozenset()))
            for module in image_turns:
                stack.enter_context(module.register_forward_pre_hook(note_run, prepend=True))
            return function(*arguments)

    return forward


def before(module: nn.Module, hook: Function) -> RemovableHandle:
    """Call `hook(module, args, kwargs)` before the module runs on the image."""
    return module.register_forward_pre_hook(partial(_unless_bystander, hook), with_kwargs=True)


def after(module: nn.Module, hook: Function, *, prepend: bool = False) -> RemovableHandle:
    """Call `hook(module, args, output)` after the module has run on the image."""
    return module.register_forward_hook(partial(_unless_bystander, hook), prepend=prepend)


@contextmanager
def on_outputs(actions: Mapping[nn.Module, OutputAction]) -> Iterator[None]:
    """Call each module's action on the main tensor of its output, until the block ends.

    If the action returns a tensor, the model carries on with that tensor instead.
    """
    with ExitStack() as stack:
        stack.enter_context(eagerly())
        for module, action in actions.items():
            stack.enter_context(after(module, partial(_apply_action, action)))
        yield


@contextmanager
def forward_replaced(module: nn.Module, replacement: Function) -> Iterator[None]:
    """Run a function in the place of the module's `forward`. The module's hooks still fire."""
    original = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        function = original if module in _bystanders.get() else replacement
        return function(*args, **kwargs)

    attributes = vars(module)
    # Libraries that offload weights set a `forward` on the instance, which must be put back.
    previous_forward = attributes.get("forward")
    try:
        attributes["forward"] = forward
        yield
    finally:
        attributes.pop("forward", None)
        if previous_forward is not None:
            attributes["forward"] = previous_forward


def eagerly() -> AbstractContextManager[Any]:
    """Return a context in which compiled models run as plain Python.

    A compiled model would skip any hook that was added after its first call.
    """
    # Nothing can have been compiled before dynamo is imported, and importing it takes seconds.
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def main_tensor(output: object) -> Tensor | None:
    """Return a module's output, or its first element if it is a tuple, or None for no tensor."""
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


def with_main_tensor(output: Any, tensor: Tensor) -> Any:
    """Return a module's output with another main tensor."""
    if isinstance(output, Tensor):
        return tensor
    parts = [tensor, *output[1:]]
    is_named_tuple = hasattr(output, "_make")
    return output._make(parts) if is_named_tuple else type(output)(parts)


def tensors_in(output: object) -> list[Tensor]:
    """Return all the tensors in nested tuples, lists and mappings."""
    return [value for value in leaves_of(output) if isinstance(value, Tensor)]


def _unless_bystander(hook: Function, module: nn.Module, *arguments: Any) -> Any:
    if module in _bystanders.get():
        return None
    return hook(module, *arguments)


def _apply_action(action: OutputAction, _module: nn.Module, _inputs: object, output: Any) -> Any:
    """Act as a forward hook: return the output with a new main tensor, or None to keep it."""
    tensor = main_tensor(output)
    if tensor is None:
        return None
    replacement = action(tensor)
    if replacement is None:
        return None
    return with_main_tensor(output, replacement)
