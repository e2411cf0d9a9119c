"""The attention methods' formulas. Each gives one image's map on the token grid, (h, w).

FullGrad+: what each block's input and each of its biases contribute, token by token.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from captum_common.layers.explainer import gradients_of
from captum_common.layers.placement import UnsupportedModelError
from captum_common.layers.tracing import (
    eagerly,
    forward_replaced,
    main_tensor,
    on_outputs,
    tensors_in,
)
from captum_common.question import Question

from ..balanced import Balanced
from .passes import AttentionPass, Transformer, read_out, tapping, watch
from .relevance import relevance_down_to


def rollout(question: Question, transformer: Transformer, first: int) -> Tensor:
    last = len(transformer.blocks) - 1
    clean = watch(question, transformer, last)
    mixing = (clean.attention(block)[0].mean(0) for block in range(first, last + 1))
    return read_out(_chained(mixing, normalise=True), clean.gradients()[last], transformer.tokens)


def generic(question: Question, transformer: Transformer, first: int) -> Tensor:
    clean = watch(question, transformer, first)
    gradients = clean.gradients()
    mixing = (_positive_mean(g * clean.attention(block))[0] for block, g in gradients.items())
    return read_out(_chained(mixing), gradients[max(gradients)], transformer.tokens)


def chefer_lrp(question: Question, transformer: Transformer, first: int) -> Tensor:
    gradients = watch(question, transformer, first).gradients()
    rules = relevance_down_to(transformer.blocks[first])
    relevances = watch(question, transformer, first, rules=rules).gradients()
    # The class 1 - p of a single logit is its negative, but relevance starts at 1 regardless.
    sign = -1 if question.score.is_binary and question.targets[0] == 0 else 1
    mixing = (_positive_mean(sign * g * relevances[block])[0] for block, g in gradients.items())
    return read_out(_chained(mixing), gradients[max(gradients)], transformer.tokens)


def iia(question: Question, transformer: Transformer, first: int, n_points: int) -> Tensor:
    last = len(transformer.blocks) - 1
    last_gradient = watch(question, transformer, last).gradients()[last]
    points = torch.linspace(0, 1, n_points, dtype=torch.float64)
    total = last_gradient.new_zeros(last + 1 - first, *last_gradient.shape[2:])
    for pairs in torch.cartesian_prod(points, points).split(question.runner.chunks.size):
        watched = watch(
            question, transformer, first, pairs[:, 0], partial(_scaled_leaf, pairs[:, 1])
        )
        for block, gradient in watched.gradients().items():
            total[block - first] += _positive_mean(gradient * watched.attention(block)).sum(0)
    return read_out(
        _chained(total / n_points**2, normalise=True), last_gradient, transformer.tokens
    )


def beyond(
    question: Question, transformer: Transformer, first: int, form: str, n_points: int
) -> Tensor:
    last = len(transformer.blocks) - 1
    clean = watch(question, transformer, first if form == "head" else last)
    gradients = clean.gradients()
    if form == "head":
        mixing = [_by_head(clean.attention(b)[0], g[0]) for b, g in gradients.items()]
    else:
        mixing = [_by_token(clean, block, transformer) for block in range(first, last + 1)]
    total = gradients[last].clone()  # the path's last point is the clean image
    path = torch.linspace(0, 1, n_points, dtype=torch.float64)[:-1]
    for brightness in path.split(question.runner.chunks.size):
        total += watch(question, transformer, last, brightness).gradients()[last].sum(0)
    weights = _positive_mean(total / n_points)[0]
    weighted = weights * _chained(mixing) + weights.diagonal().diag()
    return read_out(weighted, gradients[last], transformer.tokens)


def legrad(question: Question, transformer: Transformer, first: int) -> Tensor:
    clean, grid = watch(question, transformer, first), transformer.tokens
    columns = []
    for seen, attention in zip(clean.seen[first:], clean.attentions[first:], strict=True):
        leaving = main_tensor(seen.output)
        assert leaving is not None, "a block is a module that returns tokens"
        with torch.enable_grad():
            if transformer.pooler is None:
                # With the mean in every token's place, any pooling hands on just that.
                tokens = grid.to_tokens(leaving)
                mean = grid.from_tokens(tokens.mean(1, keepdim=True).expand_as(tokens))
                score = _score_of(mean, question, transformer, clean)
            else:
                with tapping([transformer.pooler], lambda _, own: own.requires_grad_()) as pooling:
                    score = _score_of(leaving.detach(), question, transformer, clean)
                attention = _over_all_tokens(pooling[0].attention, len(grid.cells))
        (gradient,) = gradients_of(score, [attention])
        columns.append(_positive_mean(gradient.to(question.batch.dtype))[0].mean(0))
    return torch.stack(columns).sum(0)[grid.patches].view(grid.shape)


def _over_all_tokens(attention: Tensor | None, n_tokens: int) -> Tensor:
    if attention is None or attention.shape[-1] != n_tokens:
        raise UnsupportedModelError("its pooler is not one softmax over all the tokens")
    return attention


def _score_of(
    tokens: Tensor, question: Question, transformer: Transformer, clean: AttentionPass
) -> Tensor:
    """Had the last block returned these. No block need run again."""
    with ExitStack() as stack:
        for block, seen in zip(transformer.blocks, clean.seen, strict=True):
            stack.enter_context(forward_replaced(block, lambda *_, _seen=seen, **__: _seen.output))
        stack.enter_context(on_outputs({transformer.blocks[-1]: lambda _: tokens}))
        return question.read(question.runner.run(question.batch.inputs.clone())).native.sum()


def _positive_mean(per_head: Tensor) -> Tensor:
    return per_head.clamp(min=0).mean(1)


def _chained(matrices: Iterable[Tensor], normalise: bool = False) -> Tensor:
    """(I + M_last) ... (I + M_first) - I. The identity stands for the residual connection.

    In a read-out it would only add the same to every patch, and round small values away.
    """
    product = None
    for step in matrices:
        if normalise:  # the rows of I + M, scaled to a sum of 1
            sums = step.sum(1)
            step = (step - sums.diag()) / (1 + sums[:, None])
        product = step if product is None else step + product + step @ product
    assert product is not None, "there is at least one block"
    return product


def _scaled_leaf(factors: Tensor, attention: Tensor) -> Tensor:
    return attention.detach() * factors.to(attention).view(-1, 1, 1, 1)


def _by_head(attention: Tensor, gradient: Tensor) -> Tensor:
    importance = (attention.mT @ gradient).abs().mean((1, 2), keepdim=True)
    return (importance * attention).sum(0) / importance.sum().clamp(min=1e-30)


def _by_token(clean: AttentionPass, block: int, transformer: Transformer) -> Tensor:
    seen, attention = clean.seen[block], clean.attention(block)[0]
    if seen.values is None or seen.projection is None:
        raise UnsupportedModelError(
            "its attention is not followed by values and a linear projection"
        )
    values = seen.values[0].transpose(0, 1).flatten(1).to(attention)
    written = (values @ seen.projection.to(attention).T).norm(dim=1)
    present = transformer.tokens.to_tokens(seen.entering)[0].to(attention).norm(dim=1)
    return attention.mean(0) * torch.where(present > 0, written / present, 0)


class _Terms(Balanced):
    """Collects tensors of the graph, each with what its gradient is to be multiplied by."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[tuple[Tensor, Tensor]] = []
        self._stream: list[int] | None = None  # the sizes of the running block's token axes

    def enter_block(self, _: Any, args: Any, kwargs: Any) -> None:
        tokens = tensors_in([args, kwargs])[0]
        self.terms.append((tokens, tokens.detach().clone()))
        self._stream = sorted(tokens.shape[:-1])

    def leave_block(self, *_: Any) -> None:
        self._stream = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func in (functional.linear, functional.layer_norm) and result.requires_grad:
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            if bias is not None and sorted(result.shape[:-1]) == self._stream:
                self.terms.append((result, bias))
                return result.clone()  # the model may go on to overwrite it
        return result


def full_grad_plus(question: Question, transformer: Transformer, first: int) -> Tensor:
    mode, grid = _Terms(), transformer.tokens
    with torch.enable_grad():
        with ExitStack() as stack, eagerly():
            for block in transformer.blocks[first:]:
                stack.enter_context(
                    block.register_forward_pre_hook(mode.enter_block, with_kwargs=True)
                )
                stack.enter_context(block.register_forward_hook(mode.leave_block))
            images = question.batch.inputs.clone().requires_grad_().clone()
            with mode:
                done = question.runner.run(images)
        score = question.read(done).native.sum()
    tensors, factors = zip(*mode.terms, strict=True)
    pairs = zip(gradients_of(score, tensors), factors, strict=True)
    shares = [
        (gradient.to(question.batch.dtype) * factor).sum(-1).flatten() for gradient, factor in pairs
    ]
    return torch.stack(shares).sum(0)[grid.patches].view(grid.shape)
