"""The one way in which attention matrices are reached.

Hooks say which block is running, and a torch function mode watches the operations inside it. So
no module is replaced or reconfigured, and it does not matter which library wrote the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from captum_common.layers.anatomy import UnsupportedModelError
from captum_common.layers.hooks import eagerly, tensors_in

from ..unfused import UNFUSED

# (the block's number, its attention) -> the attention that the model goes on with
Alter = Callable[[int, Tensor], Tensor]

_SOFTMAX = (Tensor.softmax, torch.softmax, functional.softmax)
_PRODUCT = (Tensor.matmul, Tensor.__matmul__, torch.matmul)


@dataclass
class BlockRecord:
    """What one block did in one forward pass."""

    entering: Tensor  # the tokens, before any normalisation
    attention: Tensor | None = None  # (rows, heads, tokens, tokens), after the softmax
    values: Tensor | None = None  # (rows, heads, tokens, channels of a head)
    projection: Tensor | None = None  # the weight of the linear layer that follows
    output: Any = None


class _Tap(TorchFunctionMode):
    def __init__(self, alter: Alter) -> None:
        super().__init__()
        self.seen: dict[int, BlockRecord] = {}
        self._alter = alter
        self._running: int | None = None

    def enter_block(self, number: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.seen[number], self._running = BlockRecord(tensors_in([args, kwargs])[0]), number

    def leave_block(self, number: int, _: nn.Module, __: Any, output: Any) -> None:
        self.seen[number].output, self._running = output, None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._running is None:
            return func(*args, **kwargs)
        if func in UNFUSED:
            with self:  # a mode is off inside its own handler
                return UNFUSED[func](*args, **kwargs)
        result, seen = func(*args, **kwargs), self.seen[self._running]
        if func in _SOFTMAX and result.ndim > 3:
            if seen.attention is not None:
                raise UnsupportedModelError("its blocks have more than one attention each")
            result = seen.attention = self._alter(self._running, result)
        elif func in _PRODUCT and seen.attention is not None and seen.values is None:
            seen.values = args[1]
        elif func is functional.linear and seen.values is not None and seen.projection is None:
            seen.projection = args[1] if len(args) > 1 else kwargs["weight"]
        return result


@contextmanager
def tapping(blocks: Sequence[nn.Module], alter: Alter) -> Iterator[dict[int, BlockRecord]]:
    """For one forward pass. The dict fills, by the blocks' numbers, as the model runs."""
    tap = _Tap(alter)
    with ExitStack() as stack, eagerly():
        for number, block in enumerate(blocks):
            before, after = partial(tap.enter_block, number), partial(tap.leave_block, number)
            stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(after))
        with tap:
            yield tap.seen
