"""This module holds the formulas of the attention methods. `explainers.py` cites their papers.

Each formula takes a `Question`, which holds the model, one image and its target. It returns the
image's map on the token grid, (h, w), and uses the blocks from `first_block` to the last.

In the docstrings, A is a block's attention, (heads, tokens, tokens), and G is the gradient of the
target's score with respect to A. That score is the model's own output for the target, usually a
logit, which the code calls `native`. `*` multiplies element by element, `@` is the matrix product,
and relu sets the negative entries to 0.

Most of the methods give each block a mixing matrix M, (tokens, tokens), which says how much each
token draws on every other. The "rollout" of these matrices, (I + M_last) @ ... @ (I + M_first),
follows that mixing through all the blocks. The identity I stands for the residual connection.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captum_common.layers.explainer import gradients_of
from captum_common.layers.hooks import (
    after,
    before,
    eagerly,
    forward_replaced,
    main_tensor,
    on_outputs,
    tensors_in,
)
from captum_common.layers.placement import UnsupportedModelError
from captum_common.layers.tokens import TokenMap
from captum_common.question import Question

from ..balanced import Balanced, TorchFunction
from .passes import AttentionPass, Transformer, recording_attention, run_pass
from .relevance import propagating_relevance

BeyondForm = Literal["head", "token"]

# A divisor that may be zero is clamped to at least this value.
_SMALLEST_DIVISOR = 1e-30


def attention_rollout(question: Question, transformer: Transformer, first_block: int) -> Tensor:
    """Return the rollout of M = mean_heads(A), with each row of I + M scaled to a sum of 1."""
    last_block = transformer.last_block
    # This method ignores the class. It needs the last block's gradient only for `_read_map`, which
    # finds from it the tokens that the model's head reads.
    clean = run_pass(question, transformer, last_block)
    blocks = range(first_block, last_block + 1)
    mixing = (clean.attention(block)[0].mean(0) for block in blocks)
    rollout = _rollout(mixing, normalise_rows=True)
    return _read_map(rollout, clean.gradients()[last_block], transformer.token_map)


def generic_attention(question: Question, transformer: Transformer, first_block: int) -> Tensor:
    """Return the rollout of M = mean_heads(relu(G * A))."""
    clean = run_pass(question, transformer, first_block)
    gradients = clean.gradients()
    mixing = (_positive_mean(gradients[block] * clean.attention(block))[0] for block in gradients)
    return _read_map(_rollout(mixing), gradients[transformer.last_block], transformer.token_map)


def chefer_lrp(question: Question, transformer: Transformer, first_block: int) -> Tensor:
    """Return the rollout of M = mean_heads(relu(G * R)), where R is the relevance of A."""
    gradients = run_pass(question, transformer, first_block).gradients()
    # Under these rules the backward pass carries relevance, so `gradients()` returns R.
    rules = propagating_relevance(down_to=transformer.blocks[first_block])
    relevances = run_pass(question, transformer, first_block, gradient_rules=rules).gradients()
    # If the model has a single logit, the score of class 0 is minus that logit. The backward pass
    # then starts from a relevance of -1 instead of the method's +1, which `sign` corrects.
    score_is_negated = question.score.is_binary and question.targets[0] == 0
    sign = -1 if score_is_negated else 1
    mixing = (_positive_mean(sign * gradients[block] * relevances[block])[0] for block in gradients)
    return _read_map(_rollout(mixing), gradients[transformer.last_block], transformer.token_map)


def iterated_integrated_attributions(
    question: Question, transformer: Transformer, first_block: int, n_points: int
) -> Tensor:
    """Return the rollout of M = mean_heads(relu(G * A)), averaged over two nested paths.

    One path scales the image from 0 to 1, and the other scales the last block's attention
    likewise. Each has `n_points` points. Each row of I + M is scaled to a sum of 1.
    """
    last_block = transformer.last_block
    last_gradient = run_pass(question, transformer, last_block).gradients()[last_block]
    n_blocks = last_block + 1 - first_block
    n_tokens = len(transformer.token_map.cells)
    mixing_sums = last_gradient.new_zeros(n_blocks, n_tokens, n_tokens)

    path = torch.linspace(0, 1, n_points, dtype=torch.float64)
    pairs = torch.cartesian_prod(path, path)
    for chunk in pairs.split(question.runner.chunks.size):
        scaled = run_pass(
            question,
            transformer,
            first_block,
            image_scales=chunk[:, 0],
            last_attention_scales=chunk[:, 1],
        )
        for block, gradient in scaled.gradients().items():
            mixing = _positive_mean(gradient * scaled.attention(block))
            mixing_sums[block - first_block] += mixing.sum(0)

    rollout = _rollout(mixing_sums / len(pairs), normalise_rows=True)
    return _read_map(rollout, last_gradient, transformer.token_map)


def beyond_intuition(
    question: Question, transformer: Transformer, first_block: int, form: BeyondForm, n_points: int
) -> Tensor:
    """Return W * (the rollout of the attention, weighted by head or by token).

    W = mean_heads(relu(G)) for the last block, where G is first averaged over `n_points` images on
    the path from zero to the clean image.
    """
    last_block = transformer.last_block
    blocks = range(first_block, last_block + 1)
    if form == "head":
        clean = run_pass(question, transformer, first_block)
        gradients = clean.gradients()
        mixing = [
            _weighted_by_head(clean.attention(block)[0], gradients[block][0]) for block in blocks
        ]
    else:
        clean = run_pass(question, transformer, last_block)
        gradients = clean.gradients()
        mixing = [_weighted_by_token(clean, block, transformer.token_map) for block in blocks]

    # The path ends in the clean image, whose gradient is at hand already.
    gradient_sum = gradients[last_block].clone()
    earlier_points = torch.linspace(0, 1, n_points, dtype=torch.float64)[:-1]
    for scales in earlier_points.split(question.runner.chunks.size):
        scaled = run_pass(question, transformer, last_block, image_scales=scales)
        gradient_sum += scaled.gradients()[last_block].sum(0)
    weights = _positive_mean(gradient_sum / n_points)[0]

    # `_rollout` leaves out the identity, so W * I is added here.
    weighted_rollout = weights * _rollout(mixing) + torch.diag(weights.diagonal())
    return _read_map(weighted_rollout, gradients[last_block], transformer.token_map)


def legrad(question: Question, transformer: Transformer, first_block: int) -> Tensor:
    """Return the sum over the blocks of relu(G), averaged over the heads and the queries.

    Here G is the gradient of the block's own score, which is the target's score when the model's
    head is given that block's output.
    """
    clean = run_pass(question, transformer, first_block)
    block_maps = []
    for block in range(first_block, len(transformer.blocks)):
        with torch.enable_grad():
            score, attention = _block_score(question, transformer, clean, block)
        (gradient,) = gradients_of(score, [attention])
        by_query = _positive_mean(gradient.to(question.batch.dtype))[0]
        block_maps.append(by_query.mean(0))
    return _on_grid(torch.stack(block_maps).sum(0), transformer.token_map)


def full_grad_plus(question: Question, transformer: Transformer, first_block: int) -> Tensor:
    """Return the sum of each block's input and biases, each times its balanced gradient.

    The products are summed over the channels, which leaves one contribution for each token.
    """
    collector = _TermCollector()
    with torch.enable_grad():
        with ExitStack() as stack, eagerly():
            for block in transformer.blocks[first_block:]:
                stack.enter_context(before(block, collector.enter_block))
                stack.enter_context(after(block, collector.leave_block))
            leaf = question.batch.inputs.clone().requires_grad_()
            # The model may overwrite its input, which autograd forbids for a leaf.
            image = leaf.clone()
            with collector:
                model_pass = question.runner.run(image)
        score = question.read(model_pass).native.sum()

    gradients = gradients_of(score, [term.tokens for term in collector.terms])
    contributions = []
    for term, gradient in zip(collector.terms, gradients, strict=True):
        by_channel = gradient.to(question.batch.dtype) * term.factor
        contributions.append(by_channel.sum(-1).flatten())
    return _on_grid(torch.stack(contributions).sum(0), transformer.token_map)


def _positive_mean(per_head: Tensor) -> Tensor:
    """Return mean_heads(relu(.)) of a tensor of shape (rows, heads, tokens, tokens)."""
    return per_head.clamp(min=0).mean(1)


def _rollout(mixing: Iterable[Tensor], *, normalise_rows: bool = False) -> Tensor:
    """Return (I + M_last) @ ... @ (I + M_first) - I, for the mixing matrices M.

    The identity is left out because it would add the same amount to every patch of a map, and
    would round small values away. With `normalise_rows`, each row of I + M is scaled to a sum of 1.
    """
    product = None
    for matrix in mixing:
        if normalise_rows:
            # This is (I + M) / (1 + row_sums) - I.
            row_sums = matrix.sum(1)
            matrix = (matrix - torch.diag(row_sums)) / (1 + row_sums[:, None])
        # The second case is (I + M) @ (I + product) - I, multiplied out.
        product = matrix if product is None else matrix + product + matrix @ product
    assert product is not None, "there is at least one block"
    return product


def _read_map(rollout: Tensor, last_gradient: Tensor, token_map: TokenMap) -> Tensor:
    """Return the map, (h, w), from the rollout's rows for the tokens that the model's head reads.

    The map is the class token's row, the mean of the patches' rows, or the sum of both. The last
    block's G, (1, heads, queries, keys), shows which: it is zero for a query that is not read.
    """
    is_read = last_gradient.abs().sum((0, 1, 3)) > 0
    reads_patches = is_read[token_map.patches].any()
    from_patches = torch.where(reads_patches, rollout[token_map.patches].mean(0), 0)

    is_read_class_token = is_read.clone()
    is_read_class_token[token_map.patches] = False
    # If the head reads several tokens that are not patches, only the first counts. If it reads
    # none, the slice is empty and its sum is zero.
    from_class_token = rollout[is_read_class_token][:1].sum(0)
    return _on_grid(from_patches + from_class_token, token_map)


def _on_grid(token_values: Tensor, token_map: TokenMap) -> Tensor:
    """Lay the patches' values out as (h, w), and drop those of the other tokens."""
    return token_values[token_map.patches].view(token_map.shape)


def _weighted_by_head(attention: Tensor, gradient: Tensor) -> Tensor:
    """Return a mean of A over the heads, in which each head has the weight mean(|A^T @ G|)."""
    importance = (attention.mT @ gradient).abs().mean((1, 2), keepdim=True)
    return (importance * attention).sum(0) / importance.sum().clamp(min=_SMALLEST_DIVISOR)


def _weighted_by_token(clean: AttentionPass, block: int, token_map: TokenMap) -> Tensor:
    """Return mean_heads(A), with each token's column scaled by how much that token passes on.

    The scale is the norm of the token's value after the output projection, divided by the norm of
    the token at the block's input.
    """
    record = clean.records[block]
    attention = clean.attention(block)[0]
    if record.values is None or record.projection is None:
        raise UnsupportedModelError(
            "its attention is not followed by values and a linear projection"
        )
    # The heads are joined, which gives the shape (tokens, channels).
    values = record.values[0].transpose(0, 1).flatten(1).to(attention)
    output_lengths = (values @ record.projection.to(attention).T).norm(dim=1)
    input_lengths = token_map.to_tokens(record.input_tokens)[0].to(attention).norm(dim=1)
    return attention.mean(0) * torch.where(input_lengths > 0, output_lengths / input_lengths, 0)


def _block_score(
    question: Question, transformer: Transformer, clean: AttentionPass, block: int
) -> tuple[Tensor, Tensor]:
    """Return LeGrad's score for a block, and the attention by which to differentiate it.

    That is the block's own attention, or the pooler's if the model pools by attention.
    """
    token_map = transformer.token_map
    output = main_tensor(clean.records[block].output)
    assert output is not None, "a block is a module that returns tokens"

    if transformer.pooler is None:
        # LeGrad gives the head the mean of the tokens. Every token is replaced by that mean, so
        # the head gets it whether the model takes the class token or averages the patches.
        tokens = token_map.to_tokens(output)
        means = token_map.from_tokens(tokens.mean(1, keepdim=True).expand_as(tokens))
        return _head_score(question, transformer, clean, means), clean.attentions[block]

    def with_gradient(_block: int, attention: Tensor) -> Tensor:
        return attention.requires_grad_()

    with recording_attention([transformer.pooler], with_gradient) as records:
        score = _head_score(question, transformer, clean, output.detach())
    attention = records[0].attention
    if attention is None or attention.shape[-1] != len(token_map.cells):
        raise UnsupportedModelError("its pooler is not one softmax over all the tokens")
    return score, attention


def _head_score(
    question: Question, transformer: Transformer, clean: AttentionPass, tokens: Tensor
) -> Tensor:
    """Return the score that the model would give if its last block returned these tokens.

    The blocks are not run in this pass. Each returns its recorded output from the clean pass.
    """
    with ExitStack() as stack:
        for block, record in zip(transformer.blocks, clean.records, strict=True):
            stack.enter_context(forward_replaced(block, _returning(record.output)))
        stack.enter_context(on_outputs({transformer.blocks[-1]: _returning(tokens)}))
        model_pass = question.runner.run(question.batch.inputs.clone())
        return question.read(model_pass).native.sum()


def _returning(value: Any) -> Callable[..., Any]:
    """Return a function that ignores its arguments and returns this value."""
    return lambda *_args, **_kwargs: value


class _Term(NamedTuple):
    """A term of FullGrad+ is `factor` times the gradient with respect to `tokens`."""

    tokens: Tensor
    factor: Tensor


class _TermCollector(Balanced):
    """This balances the gradient, and collects the terms of FullGrad+ as the model runs.

    For a block's input, `tokens` and `factor` are both that input. For a bias, `factor` is the bias
    and `tokens` is the output of the layer that added it. The gradient with respect to that output
    is the bias's gradient, before it is summed over the tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[_Term] = []
        # These are the batch and token lengths of the running block's input, or None between the
        # blocks. They tell a result with one vector per token from any other.
        self._token_axes: list[int] | None = None

    def enter_block(self, _module: nn.Module, args: object, kwargs: object) -> None:
        tokens = tensors_in([args, kwargs])[0]
        self.terms.append(_Term(tokens, factor=tokens.detach().clone()))
        self._token_axes = _lengths_before_channels(tokens)

    def leave_block(self, _module: nn.Module, _args: object, _output: object) -> None:
        self._token_axes = None

    def __torch_function__(
        self,
        function: TorchFunction,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        result = super().__torch_function__(function, types, args, kwargs)
        if function not in (functional.linear, functional.layer_norm) or not result.requires_grad:
            return result
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        has_vector_per_token = _lengths_before_channels(result) == self._token_axes
        if bias is None or not has_vector_per_token:
            return result
        self.terms.append(_Term(result, factor=bias))
        # The model gets a copy, since it may go on to overwrite it.
        return result.clone()


def _lengths_before_channels(tokens: Tensor) -> list[int]:
    """Return the lengths of all axes but the last, sorted, since a model may swap those axes."""
    return sorted(tokens.shape[:-1])
