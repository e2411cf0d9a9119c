"""Measuring which part of the image each of a layer's tokens answers to.

A faint noise n is added to a probe image, and then n * y and n * x, where y and x run from -1 to 1
across the image. A token that reads one place answers the second and the third as it does the
first, times that place's y and x. So four passes locate every token of every layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..seeding import make_generator, seeded_globally
from .hooks import on_outputs

Run = Callable[[Tensor], Any]
_STRENGTH = 0.05  # small enough for a linear answer, and large enough for bfloat16
_PRODUCTS = (Tensor.matmul, Tensor.__matmul__, torch.matmul, Tensor.bmm, torch.bmm, torch.einsum)
_ATTENTIONS = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)


class Answer(NamedTuple):
    """For each token."""

    places: Tensor  # (tokens, 2): y and x in [-1, 1]
    weights: Tensor  # 1 for an answer of the usual strength, and 0 for none


class _KeysAndValuesHeld(TorchFunctionMode):
    """Every later pass gets the first one's keys and values, so that a token's answer comes from
    its own place alone. A class token or a detector's query then gives no answer at all."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[Tensor] = []

    def __enter__(self) -> Any:
        self._count = 0
        return super().__enter__()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func in _PRODUCTS or func in _ATTENTIONS:
            varying = [i for i, arg in enumerate(args) if _is_activation(arg)]
            for index in varying[1:3]:
                args[index] = self._hold(args[index])
            kwargs |= {
                name: self._hold(kwargs[name]) for name in ("key", "value") if name in kwargs
            }
        return func(*args, **kwargs)

    def _hold(self, tensor: Tensor) -> Tensor:
        if self._count == len(self._held):
            self._held.append(tensor.clone())
        held, self._count = self._held[self._count], self._count + 1
        return held if held.shape == tensor.shape else tensor


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and not any(
        isinstance(tensor, nn.Parameter) for tensor in (value, value._base)
    )


def outputs_of(run: Run, modules: Sequence[nn.Module], images: Tensor, seed: int) -> list[Tensor]:
    """On the host. A model that draws random numbers draws the same for the same seed."""
    seen = dict.fromkeys(modules, torch.zeros(()))

    def keep(module: nn.Module, output: Tensor) -> None:
        seen[module] = output.to("cpu", torch.float32, copy=True)

    with seeded_globally(seed), on_outputs({module: partial(keep, module) for module in modules}):
        run(images)
    return [seen[module] for module in modules]


def measure_answers(
    run: Run, modules: Sequence[nn.Module], shape: Sequence[int], seed: int
) -> list[dict[int, Answer]]:
    """For each module, by the axis that may hold its channels: 1, or the last, -1."""
    image, noise = torch.randn(2, 1, *shape, generator=make_generator(seed))
    mode = _KeysAndValuesHeld()

    def outputs(change: Tensor | float) -> list[Tensor]:
        with mode:
            return outputs_of(run, modules, image + _STRENGTH * noise * change, seed)

    ramps = centres(shape[1:]).T.unflatten(1, tuple(shape[1:]))
    passes = [outputs(change) for change in (0.0, 1.0, *ramps)]
    return [
        {axis: _answer(torch.stack(rest) - clean, axis) for axis in (1, -1)}
        if all(other.shape == clean.shape for other in rest)
        else {}
        for clean, *rest in zip(*passes, strict=True)
    ]


def _answer(changes: Tensor, channel_axis: int) -> Answer:
    products = torch.stack([(changes[0].double() * one).sum(channel_axis) for one in changes])
    energy, along = products.nan_to_num(0.0, 0.0, 0.0).flatten(1).split((1, 2))
    usual = energy[energy > 1e-8 * energy.max()].median()
    weights = (energy[0] / usual).nan_to_num(0.0).clamp(max=1)
    return Answer((along / energy).nan_to_num(0.0).clamp(-1, 1).T, weights * (weights > 1e-6))


def centres(shape: Sequence[int]) -> Tensor:
    """(cells, 2): the y and x of a grid's cells, in reading order."""
    return torch.cartesian_prod(*((2 * torch.arange(n) + 1) / n - 1 for n in shape))
