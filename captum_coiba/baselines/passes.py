"""This module runs a plain vision transformer, and gives its attention matrices and gradients.

Hooks say which block is running, and a torch function mode watches the operations inside it. No
module is replaced or reconfigured, so it does not matter which library wrote the model.

An attention matrix has the shape (rows, heads, tokens, tokens), and is taken after its softmax.
Blocks are numbered from 0.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from captum_common.arguments import working_dtype
from captum_common.layers.anatomy import Anatomy
from captum_common.layers.explainer import gradients_of
from captum_common.layers.hooks import after, before, eagerly, tensors_in
from captum_common.layers.placement import UnsupportedModelError, is_attention, transformer_blocks
from captum_common.layers.tokens import TokenMap
from captum_common.layers.tracing import ModuleCall
from captum_common.question import Question

from ..balanced import UNFUSED, TorchFunction

# Such a function takes a block's number and its attention. The model goes on with what it returns.
AlterAttention = Callable[[int, Tensor], Tensor]

_SOFTMAX_FUNCTIONS = (Tensor.softmax, torch.softmax, functional.softmax)
_MATMUL_FUNCTIONS = (Tensor.matmul, Tensor.__matmul__, torch.matmul)


class Transformer(NamedTuple):
    """This holds the parts of a vision transformer that the attention methods need.

    Attributes:
        blocks: The blocks, in the order in which they run.
        token_map: Where the tokens lie in the image, which is the same in every block.
        pooler: The attention that pools the tokens after the last block, if the model has one.
    """

    blocks: tuple[nn.Module, ...]
    token_map: TokenMap
    pooler: nn.Module | None = None

    @property
    def last_block(self) -> int:
        """Return the number of the last block."""
        return len(self.blocks) - 1


@dataclass
class BlockRecord:
    """This records what one block did in one forward pass. It is filled in as the block runs.

    Attributes:
        input_tokens: The block's input, before any normalisation.
        attention: Its attention matrix.
        values: What the attention was multiplied by, (rows, heads, tokens, channels of a head).
        projection: The weight of the linear layer that follows that product.
        output: Whatever the block returned.
    """

    input_tokens: Tensor
    attention: Tensor | None = None
    values: Tensor | None = None
    projection: Tensor | None = None
    output: Any = None


@dataclass(frozen=True)
class AttentionPass:
    """This holds a forward pass, whose score can be differentiated with respect to the attention.

    Attributes:
        records: What each block did.
        attentions: Each block's attention, still in autograd's graph.
        score: The target's score on the model's own scale, summed over the rows.
        first_block: The first block whose attention has a gradient.
    """

    records: list[BlockRecord]
    attentions: list[Tensor]
    score: Tensor
    first_block: int

    def attention(self, block: int) -> Tensor:
        """Return a block's attention, detached and in float32 or better."""
        return _detached(self.attentions[block])

    def gradients(self) -> dict[int, Tensor]:
        """Return the score's gradient with respect to each block's attention, by block number.

        This frees the graph, so it can be called only once.
        """
        gradients = gradients_of(self.score, self.attentions[self.first_block :])
        numbered = enumerate(gradients, start=self.first_block)
        return {block: _detached(gradient) for block, gradient in numbered}


def find_transformer(anatomy: Anatomy) -> Transformer:
    """Find a model's blocks and its pooler, or refuse it if it is no plain vision transformer."""
    blocks = find_blocks(anatomy.calls)
    if len({block.shape for block in blocks}) > 1:
        raise UnsupportedModelError("its tokens change from block to block, as in Swin")
    later_attentions = [
        call
        for call in anatomy.calls
        if call.sees_image and call.start > blocks[-1].end and is_attention(call)
    ]
    pooler = min(later_attentions, key=lambda call: call.start, default=None)
    anatomy.check_cut(blocks[:1])
    (site_of_first_block,) = anatomy.sites(blocks[0])
    return Transformer(
        blocks=tuple(block.module for block in blocks),
        token_map=site_of_first_block.tokens,
        pooler=None if pooler is None else pooler.module,
    )


def find_blocks(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Return a model's transformer blocks, or refuse it if it has none."""
    blocks = transformer_blocks(calls)
    if not blocks:
        raise UnsupportedModelError("it has no transformer blocks")
    return blocks


def run_pass(
    question: Question,
    transformer: Transformer,
    first_block: int,
    *,
    image_scales: Tensor | None = None,
    last_attention_scales: Tensor | None = None,
    gradient_rules: AbstractContextManager[None] | None = None,
) -> AttentionPass:
    """Run the model on one image, or on scaled copies of it, and record its attention.

    Args:
        question: The model, the image and its target.
        transformer: The parts of the model.
        first_block: The first block whose attention needs a gradient.
        image_scales: The pass has a row for each of these factors, with the image times the factor.
        last_attention_scales: The last block's attention in each row is multiplied by one of these
            factors. That attention is detached first, so no gradient flows back through it.
        gradient_rules: A context in which to run the model, and which changes its backward pass.
    """
    images = question.batch.inputs.clone()
    if image_scales is not None:
        images = _scale_rows(images, image_scales)
    if gradient_rules is None:
        gradient_rules = nullcontext()

    def alter(block: int, attention: Tensor) -> Tensor:
        if block == transformer.last_block and last_attention_scales is not None:
            attention = _scale_rows(attention.detach(), last_attention_scales)
        if block >= first_block:
            attention.requires_grad_()
        return attention

    with torch.enable_grad():
        with gradient_rules, recording_attention(transformer.blocks, alter) as record_of_block:
            model_pass = question.runner.run(images)
        # `native` is the target's output on the model's own scale, which is usually a logit.
        score = question.read(model_pass).native.sum()

    records = [record_of_block[block] for block in range(len(transformer.blocks))]
    n_tokens = len(transformer.token_map.cells)
    attentions = [_checked_attention(record, len(images), n_tokens) for record in records]
    return AttentionPass(records, attentions, score, first_block)


@contextmanager
def recording_attention(
    blocks: Sequence[nn.Module], alter: AlterAttention
) -> Iterator[dict[int, BlockRecord]]:
    """Yield a dict that gets each block's record, by its number, during one forward pass."""
    recorder = _AttentionRecorder(alter)
    with ExitStack() as stack, eagerly():
        for number, block in enumerate(blocks):
            stack.enter_context(before(block, partial(recorder.enter_block, number)))
            stack.enter_context(after(block, partial(recorder.leave_block, number)))
        with recorder:
            yield recorder.records


class _AttentionRecorder(TorchFunctionMode):
    """This recognises a block's attention by its operations, and fills in the block's record.

    The attention is the result of a softmax with four axes or more. The next matrix product
    multiplies it by the values, and the next linear layer after that is the output projection.
    """

    def __init__(self, alter: AlterAttention) -> None:
        super().__init__()
        self.records: dict[int, BlockRecord] = {}
        self._alter = alter
        self._running_block: int | None = None

    def enter_block(self, number: int, _module: nn.Module, args: object, kwargs: object) -> None:
        self.records[number] = BlockRecord(input_tokens=tensors_in([args, kwargs])[0])
        self._running_block = number

    def leave_block(self, number: int, _module: nn.Module, _args: object, output: object) -> None:
        self.records[number].output = output
        self._running_block = None

    def __torch_function__(
        self,
        function: TorchFunction,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if self._running_block is None:
            return function(*args, **kwargs)
        if function in UNFUSED:
            # A mode is off inside its own handler, so it is entered again to see the softmax.
            with self:
                return UNFUSED[function](*args, **kwargs)

        result = function(*args, **kwargs)
        record = self.records[self._running_block]
        if function in _SOFTMAX_FUNCTIONS and result.ndim > 3:
            if record.attention is not None:
                raise UnsupportedModelError("its blocks have more than one attention each")
            record.attention = self._alter(self._running_block, result)
            return record.attention

        awaits_values = record.attention is not None and record.values is None
        awaits_projection = record.values is not None and record.projection is None
        if awaits_values and function in _MATMUL_FUNCTIONS:
            record.values = args[1]
        elif awaits_projection and function is functional.linear:
            record.projection = args[1] if len(args) > 1 else kwargs["weight"]
        return result


def _checked_attention(record: BlockRecord, n_rows: int, n_tokens: int) -> Tensor:
    """Return a block's attention, or refuse the model if that does not link all the tokens."""
    attention = record.attention
    if attention is None or len(attention) != n_rows or attention.shape[2:] != (n_tokens, n_tokens):
        raise UnsupportedModelError(
            "its attention is not one softmax over all the tokens in every block"
        )
    return attention


def _scale_rows(tensor: Tensor, factors: Tensor) -> Tensor:
    """Multiply a tensor with four axes by one factor for each row."""
    return tensor * factors.to(tensor).view(-1, 1, 1, 1)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().to(working_dtype(tensor))
