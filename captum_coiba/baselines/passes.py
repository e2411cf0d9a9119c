"""One image in a plain vision transformer: passes that give attention, and its gradients.

The one way in which attention matrices are reached.

Hooks say which block is running, and a torch function mode watches the operations inside it. So
no module is replaced or reconfigured, and it does not matter which library wrote the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from captum_common.arguments import working_dtype
from captum_common.layers.explainer import gradients_of
from captum_common.layers.placement import (
    Anatomy,
    UnsupportedModelError,
    is_attention,
    transformer_blocks,
)
from captum_common.layers.tokens import TokenMap
from captum_common.layers.tracing import ModuleCall, eagerly, tensors_in
from captum_common.question import Question

from ..balanced import UNFUSED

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


class Transformer(NamedTuple):
    blocks: tuple[nn.Module, ...]
    tokens: TokenMap
    pooler: nn.Module | None = None  # an attention after the last block


def blocks_in(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    if blocks := transformer_blocks(calls):
        return blocks
    raise UnsupportedModelError("it has no transformer blocks")


def find_transformer(anatomy: Anatomy) -> Transformer:
    blocks = blocks_in(anatomy.calls)
    if len({block.shape for block in blocks}) > 1:
        raise UnsupportedModelError("its tokens change from block to block, as in Swin")
    later = (call for call in anatomy.calls if call.sees_image and call.start > blocks[-1].end)
    pooler = min(filter(is_attention, later), key=lambda call: call.start, default=None)
    modules, tokens = tuple(block.module for block in blocks), anatomy.sites(blocks[0])[0].tokens
    return Transformer(modules, tokens, pooler.module if pooler else None)


@dataclass(frozen=True)
class AttentionPass:
    """A forward pass. Attention can be differentiated from the block `first` on."""

    seen: list[BlockRecord]
    attentions: list[Tensor]  # still in the graph
    score: Tensor  # the target's, summed over the rows
    first: int

    def attention(self, block: int) -> Tensor:
        """(rows, heads, tokens, tokens)."""
        return _plain(self.attentions[block])

    def gradients(self) -> dict[int, Tensor]:
        """Of the score, by the blocks' numbers."""
        found = gradients_of(self.score, self.attentions[self.first :])
        return {self.first + offset: _plain(gradient) for offset, gradient in enumerate(found)}


def watch(
    question: Question,
    transformer: Transformer,
    first: int,
    brightness: Tensor | None = None,
    alter_last: Callable[[Tensor], Tensor] | None = None,
    rules: AbstractContextManager[Any] | None = None,
) -> AttentionPass:
    """A pass on the image, or on one copy of it for each factor in `brightness`."""
    last = len(transformer.blocks) - 1
    images = question.batch.inputs.clone()
    if brightness is not None:
        images = images * brightness.to(images).view(-1, 1, 1, 1)

    def alter(block: int, attention: Tensor) -> Tensor:
        if block == last and alter_last is not None:
            attention = alter_last(attention)
        return attention.requires_grad_() if block >= first else attention

    with torch.enable_grad():
        with rules or nullcontext(), tapping(transformer.blocks, alter) as by_number:
            done = question.runner.run(images)
        score = question.read(done).native.sum()
    seen = [by_number[block] for block in range(last + 1)]
    n_tokens = len(transformer.tokens.cells)
    attentions = [block.attention for block in seen if block.attention is not None]
    shapes = {(len(attention), *attention.shape[2:]) for attention in attentions}
    if len(attentions) < len(seen) or shapes != {(len(images), n_tokens, n_tokens)}:
        raise UnsupportedModelError(
            "its attention is not one softmax over all the tokens in every block"
        )
    return AttentionPass(seen, attentions, score, first)


def read_out(matrix: Tensor, last_gradient: Tensor, grid: TokenMap) -> Tensor:
    """(h, w): the class token's row, the mean of the patches' rows, or their sum.

    Which it is depends on what the head reads, and only those rows have a gradient in the last
    block.
    """
    read = last_gradient.abs().sum((0, 1, 3)) > 0
    row = matrix[grid.patches].mean(0) * read[grid.patches].any()
    read[grid.patches] = False
    row = row + matrix[read][:1].sum(0)
    return row[grid.patches].view(grid.shape)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().to(working_dtype(tensor))
