"""Hooks that live for one `with` block."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def main_tensor(output: Any) -> Tensor | None:
    """A module's output, or the first element of the tuple that it returned."""
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


def tensors_in(output: Any) -> list[Tensor]:
    """All the tensors in nested tuples, lists and dicts."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list):
        return [tensor for part in output for tensor in tensors_in(part)]
    return [output] if isinstance(output, Tensor) else []


@contextmanager
def on_outputs(actions: Mapping[nn.Module, Callable[[Tensor], Tensor | None]]) -> Iterator[None]:
    """Call each module's action on its main tensor. A tensor that it returns takes that place."""
    with ExitStack() as stack:
        stack.enter_context(eagerly())
        for module, action in actions.items():
            stack.enter_context(module.register_forward_hook(partial(_act, action)))
        yield


def _act(action: Callable[[Tensor], Tensor | None], _: nn.Module, __: Any, output: Any) -> Any:
    tensor = main_tensor(output)
    altered = None if tensor is None else action(tensor)
    if altered is None or isinstance(output, Tensor):
        return altered
    parts = [altered, *output[1:]]
    return output._make(parts) if hasattr(output, "_make") else type(output)(parts)


def eagerly() -> AbstractContextManager[Any]:
    """A compiled model skips hooks that were added after its first call, unless it runs eagerly."""
    # Nothing can have been compiled before dynamo is imported, and importing it takes seconds.
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


@contextmanager
def forward_replaced(module: nn.Module, forward: Any) -> Iterator[None]:
    """Run a function in place of the module's own work. Its hooks still fire."""
    own = vars(module).get("forward")  # libraries that offload weights put one there
    try:
        vars(module)["forward"] = forward
        yield
    finally:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own
