"""FullGrad+: what each block's input and each of its biases contribute, token by token."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from captum_common.forward import Forward
from captum_common.layers.gradients import gradients_of
from captum_common.layers.hooks import eagerly, tensors_in

from ..balanced import Balanced
from .passes import Transformer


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


def full_grad_plus(forward: Forward, transformer: Transformer, first: int) -> Tensor:
    mode, grid = _Terms(), transformer.tokens
    with torch.enable_grad():
        with ExitStack() as stack, eagerly():
            for block in transformer.blocks[first:]:
                stack.enter_context(
                    block.register_forward_pre_hook(mode.enter_block, with_kwargs=True)
                )
                stack.enter_context(block.register_forward_hook(mode.leave_block))
            images = forward.images.clone().requires_grad_().clone()
            with mode:
                done = forward.run(images)
        score = forward.read(done).native.sum()
    tensors, factors = zip(*mode.terms, strict=True)
    pairs = zip(gradients_of(score, tensors), factors, strict=True)
    shares = [(gradient.to(forward.dtype) * factor).sum(-1).flatten() for gradient, factor in pairs]
    return torch.stack(shares).sum(0)[grid.patches].view(grid.shape)
