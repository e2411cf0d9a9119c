"""Watching two forward passes, to learn what a model is made of without knowing its name.

Hooks that live for one `with` block.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import to_host
from ..seeding import make_generator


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


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """What one module did in a forward pass on a single image."""

    name: str
    module: nn.Module
    start: int  # on a clock that ticks whenever a module starts or ends
    end: int
    n_calls: int
    shapes: tuple[torch.Size | None, ...]  # of what it returned; empty if not plain tensors
    shape: torch.Size  # of its main tensor
    varies: Tensor  # shape[:-1], boolean: where the output depends on the image

    def contains(self, other: "ModuleCall") -> bool:
        return self.start < other.start and other.end < self.end

    @property
    def sees_image(self) -> bool:
        """Whether it ran once and on the image, unlike a text tower or a shared activation."""
        return self.n_calls == 1 and bool(self.varies.numpy().any())


def named_modules(models: Sequence[nn.Module]) -> dict[nn.Module, str]:
    names: dict[nn.Module, str] = {}
    # The largest first, so that a layer goes by its path in the model that holds it.
    for model in sorted(models, key=lambda model: -len(list(model.modules()))):
        root = f"{type(model).__name__}#{len(names)}" if names else ""
        for name, module in model.named_modules(prefix=root):
            names.setdefault(module, name)
    return names


def probe_images(shape: Sequence[int]) -> Tensor:
    """Two fixed noise images, so that nothing we learn depends on the user's input."""
    return torch.randn(2, *shape, generator=make_generator(0))


def trace(
    run: Callable[[Tensor], Any], names: Mapping[nn.Module, str], shape: Sequence[int]
) -> list[ModuleCall]:
    """The modules that returned a tensor, in the order in which they finished."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in names):
        raise TypeError("A TorchScript model takes no hooks. Pass the model it was made from.")
    first, second = (_watch(run, names, image[None]) for image in probe_images(shape))
    calls = []
    for module, (start, end, n_calls, shapes, size, digest) in first.items():
        other = second[module][-1] if module in second else digest
        varies = digest != other if digest.shape == other.shape else torch.ones_like(digest).bool()
        calls.append(ModuleCall(names[module], module, start, end, n_calls, shapes, size, varies))
    return calls


_Seen = tuple[int, int, int, tuple[torch.Size | None, ...], torch.Size, Tensor]


def _watch(
    run: Callable[[Tensor], Any], names: Mapping[nn.Module, str], image: Tensor
) -> dict[nn.Module, _Seen]:
    clock: Iterator[int] = count()
    starts: dict[nn.Module, list[int]] = {module: [] for module in names}
    seen: dict[nn.Module, _Seen] = {}

    def before(module: nn.Module, _: Any) -> None:
        starts[module].append(next(clock))

    def after(module: nn.Module, _: Any, output: Any) -> None:
        tensor = main_tensor(output)
        if tensor is not None and tensor.is_floating_point() and tensor.ndim >= 2:
            times = starts[module][0], next(clock), len(starts[module])
            # Not a sum, which is the same for every output of a LayerNorm.
            digest = (tensor.float() + 1).abs().sum(-1)
            seen[module] = (*times, _plain_shapes(output), tensor.shape, digest)

    with ExitStack() as stack, eagerly():
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(before))
            stack.enter_context(module.register_forward_hook(after))
        run(image)
    digests = zip(seen.items(), to_host(*(own[-1] for own in seen.values())), strict=True)
    return {module: (*own[:-1], digest) for (module, own), digest in digests}


def _plain_shapes(output: Any) -> tuple[torch.Size | None, ...]:
    parts = output if type(output) is tuple else (output,)
    if not all(part is None or isinstance(part, Tensor) for part in parts):
        return ()
    return tuple(None if part is None else part.shape for part in parts)
