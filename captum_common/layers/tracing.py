"""Hooks let us watch a model's forward pass, and so learn what the model is made of.

A trace lists the modules that ran, with the shapes that they returned. It needs no knowledge of the
model's class or library. Every hook in this module lives for one `with` block.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import to_host
from ..seeding import make_generator
from ..storage import leaves_of

# This runs the model on a batch of images. Only the hooks look at what happens.
RunModel = Callable[[Tensor], object]
# This is given a module's output, and returns a tensor to take its place, or None to keep it.
OutputAction = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """A module call records what one module did in a forward pass on a single image.

    Attributes:
        name: The module's path in the model, such as "blocks.3.norm1".
        module: The module itself.
        start: When it first started, on a clock that ticks whenever a module starts or ends.
        end: When it last ended, on the same clock.
        n_calls: How many times it ran.
        shapes: The shapes in its output, if that is a tensor or a tuple of tensors and Nones.
            For any other output, such as a dict, this is empty.
        shape: The shape of its main tensor.
        depends_on_image: Whether its output was different for another image.
    """

    name: str
    module: nn.Module
    start: int
    end: int
    n_calls: int
    shapes: tuple[torch.Size | None, ...]
    shape: torch.Size
    depends_on_image: bool = False

    @property
    def sees_image(self) -> bool:
        """Tell whether the module ran exactly once, and its output depends on the image.

        That excludes a text encoder, for example, and a ReLU that several layers share.
        """
        return self.n_calls == 1 and self.depends_on_image

    @property
    def may_hold_tokens(self) -> bool:
        """Tell whether the module sees the image, and returns a sequence or a feature map."""
        return self.sees_image and len(self.shape) in (3, 4)

    @property
    def attribute_name(self) -> str:
        """Return the last part of the module's path, such as "norm1"."""
        return self.name.split(".")[-1]

    @property
    def depth(self) -> int:
        """Return how deeply the module is nested. A child of the model has the depth 0."""
        return self.name.count(".")

    def contains(self, other: "ModuleCall") -> bool:
        """Tell whether the other module ran inside this one."""
        return self.start < other.start and other.end < self.end


def trace(run: RunModel, names: Mapping[nn.Module, str], shape: Sequence[int]) -> list[ModuleCall]:
    """Return a record of each module that returned a tensor, in the order in which they ended.

    It costs two forward passes, on different images, which show what depends on the image.

    Args:
        run: The function that runs the model.
        names: The modules to watch, with their names.
        shape: The shape of one image, (C, H, W).
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in names):
        raise TypeError("A TorchScript model takes no hooks. Pass the model it was made from.")
    first_image, second_image = probe_images(shape).split(1)
    calls, first_summaries = _watch_pass(run, names, first_image)
    _, second_summaries = _watch_pass(run, names, second_image)

    traced = []
    for call in calls:
        first = first_summaries[call.module]
        # A module that did not run for the second image counts as unchanged.
        second = second_summaries.get(call.module, first)
        has_changed = first.numel() > 0 and not torch.equal(first, second)
        traced.append(replace(call, depends_on_image=has_changed))
    return traced


def named_modules(models: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """Return every module of the models with its name.

    The largest model names its modules first, so a layer that is also listed as a model keeps its
    full path. The names in each further model get a prefix, which keeps them unique.
    """
    names: dict[nn.Module, str] = {}
    for model in sorted(models, key=count_modules, reverse=True):
        # The count of the modules that are named so far differs from model to model.
        prefix = f"{type(model).__name__}#{len(names)}" if names else ""
        for name, module in model.named_modules(prefix=prefix):
            names.setdefault(module, name)
    return names


def count_modules(model: nn.Module) -> int:
    return len(list(model.modules()))


def probe_images(shape: Sequence[int]) -> Tensor:
    """Return two fixed images of noise, so that nothing we learn depends on the user's input."""
    return torch.randn(2, *shape, generator=make_generator(0))


def spatial_convolutions(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Return the convolutions that treat their input as the grid of the whole image.

    A 1x1 convolution is left out, since it works on tokens in any order. So is a convolution whose
    batch has grown, since it sees the image cut into windows.
    """
    convolutions = []
    for call in calls:
        mixes_neighbours = isinstance(call.module, nn.Conv2d) and min(call.module.kernel_size) > 1
        is_one_image = call.shape[0] == 1
        if call.sees_image and mixes_neighbours and is_one_image:
            convolutions.append(call)
    return convolutions


def stage_candidates(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Return the modules that may end a stage, in the order in which they ended.

    A stage is a part of the model that works at one resolution. An output's shape can be a stage's
    if it has the grid of some convolution, or if a child of a Sequential or a ModuleList returns
    it. An attention matrix meets neither condition. For each such shape, the candidate is the
    outermost module that returns it.
    """
    layers = [call for call in calls if call.may_hold_tokens]
    convolved_grids = {call.shape[2:] for call in spatial_convolutions(calls)}
    stage_shapes = set()
    for layer in layers:
        is_list_item = layer.attribute_name.isdigit()
        if is_list_item or layer.shape[2:] in convolved_grids:
            stage_shapes.add(layer.shape)

    candidates = []
    for shape in stage_shapes:
        candidates.append(outermost([layer for layer in layers if layer.shape == shape]))
    return sorted(candidates, key=lambda call: call.end)


def outermost(calls: Sequence[ModuleCall]) -> ModuleCall:
    """Return the least deeply nested of the calls. If there are several, return the last."""
    return max(calls, key=lambda call: (-call.depth, call.end))


def main_tensor(output: object) -> Tensor | None:
    """Return a module's output, or its first element if it is a tuple, or None for no tensor."""
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


def tensors_in(output: object) -> list[Tensor]:
    """Return all the tensors in nested tuples, lists and mappings."""
    return [value for value in leaves_of(output) if isinstance(value, Tensor)]


@contextmanager
def on_outputs(actions: Mapping[nn.Module, OutputAction]) -> Iterator[None]:
    """Call each module's action on the main tensor of its output, until the block ends.

    If the action returns a tensor, the model carries on with that tensor instead.
    """
    with ExitStack() as stack:
        stack.enter_context(eagerly())
        for module, action in actions.items():
            stack.enter_context(module.register_forward_hook(partial(_apply_action, action)))
        yield


def eagerly() -> AbstractContextManager[Any]:
    """Return a context in which compiled models run as plain Python.

    A compiled model would skip any hook that was added after its first call.
    """
    # Nothing can have been compiled before dynamo is imported, and importing it takes seconds.
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Run a function in the place of the module's `forward`. The module's hooks still fire."""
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


def _apply_action(action: OutputAction, _module: nn.Module, _inputs: object, output: Any) -> Any:
    """Act as a forward hook: return the output with a new main tensor, or None to keep it."""
    tensor = main_tensor(output)
    if tensor is None:
        return None
    replacement = action(tensor)
    if replacement is None:
        return None
    if isinstance(output, Tensor):
        return replacement
    parts = [replacement, *output[1:]]
    is_named_tuple = hasattr(output, "_make")
    return output._make(parts) if is_named_tuple else type(output)(parts)


def _watch_pass(
    run: RunModel, names: Mapping[nn.Module, str], image: Tensor
) -> tuple[list[ModuleCall], dict[nn.Module, Tensor]]:
    """Run the model once. Return its calls, and a summary of each module's output on the CPU."""
    clock = itertools.count()
    start_times: dict[nn.Module, list[int]] = {module: [] for module in names}
    calls: dict[nn.Module, ModuleCall] = {}
    summaries: dict[nn.Module, Tensor] = {}

    def record_start(module: nn.Module, _inputs: object) -> None:
        start_times[module].append(next(clock))

    def record_end(module: nn.Module, _inputs: object, output: object) -> None:
        tensor = main_tensor(output)
        if tensor is None or not tensor.is_floating_point() or tensor.ndim < 2:
            return
        summaries[module] = _summary_of(tensor)
        calls[module] = ModuleCall(
            name=names[module],
            module=module,
            start=start_times[module][0],
            end=next(clock),
            n_calls=len(start_times[module]),
            shapes=_shapes_in(output),
            shape=tensor.shape,
        )

    with ExitStack() as stack, eagerly():
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(record_start))
            stack.enter_context(module.register_forward_hook(record_end))
        run(image)
    summaries_on_cpu = to_host(*summaries.values())
    return list(calls.values()), dict(zip(summaries, summaries_on_cpu, strict=True))


def _summary_of(output: Tensor) -> Tensor:
    """Reduce the last axis to one number, so that outputs can be compared without being kept."""
    # A plain sum would not do, because it is the same for every output of a LayerNorm. The absolute
    # value makes the sum non-linear, and the shift keeps it from ignoring the signs.
    return (output.float() + 1).abs().sum(-1)


def _shapes_in(output: object) -> tuple[torch.Size | None, ...]:
    """Return the shapes in a tensor or in a plain tuple of tensors and Nones, or else nothing."""
    parts = output if type(output) is tuple else (output,)
    if not all(part is None or isinstance(part, Tensor) for part in parts):
        return ()
    return tuple(None if part is None else part.shape for part in parts)
