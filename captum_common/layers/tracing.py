"""This module watches a model's forward pass, and so learns what the model is made of.

A trace lists the modules that ran, with the shapes that they returned, and says which of them feed
which. It needs no knowledge of the model's class or library.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checks import to_host
from ..seeding import make_generator
from .hooks import eagerly, main_tensor, with_main_tensor
from .wiring import IMAGE, Follower, Node, Wiring

# This runs the model on a batch of images, and returns the outputs that could be explained.
RunModel = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """A module call records what one module did in a forward pass on a single image.

    If the module ran several times, this is the last of its runs that depend on the image.

    Attributes:
        name: The module's path in the model, such as "blocks.3.norm1".
        module: The module itself.
        turn: How many times the module had run before.
        start: When it started, on a clock that ticks whenever a module starts or ends.
        end: When it ended, on the same clock.
        shapes: The shapes in its output, if that is a tensor or a tuple of tensors and Nones.
            For any other output, such as a dict, this is empty.
        shape: The shape of its main tensor.
        n_image_runs: How many of the module's runs had another output for another image.
    """

    name: str
    module: nn.Module
    turn: int
    start: int
    end: int
    shapes: tuple[torch.Size | None, ...]
    shape: torch.Size
    n_image_runs: int = 0

    @property
    def node(self) -> Node:
        return Node(self.module, self.turn)

    @property
    def sees_image(self) -> bool:
        """Tell whether exactly one run of the module depends on the image.

        That excludes a text encoder, for example, and a ReLU that several layers share.
        """
        return self.n_image_runs == 1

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


class Trace(NamedTuple):
    """A trace is what two forward passes have shown of a model.

    Attributes:
        calls: A record of each module that returned a tensor, in the order in which they ended.
        wiring: Which modules feed which.
        image_turns: For each module that also runs on something else, its turn with the image.
        output_change: How far apart the model's outputs for the two `probe_images` lie.
    """

    calls: list[ModuleCall]
    wiring: Wiring
    image_turns: Mapping[nn.Module, int]
    output_change: float


class _WatchedPass(NamedTuple):
    """This holds each run of a module in one pass, with a summary of its output on the CPU."""

    runs: list[ModuleCall]
    summaries: dict[Node, Tensor]
    parents: dict[Node, frozenset[Node]]
    output: Tensor


def trace(run: RunModel, names: Mapping[nn.Module, str], shape: Sequence[int]) -> Trace:
    """Return the trace of a model.

    It costs two forward passes, on different images, which show what depends on the image.

    Args:
        run: The function that runs the model.
        names: The modules to watch, with their names.
        shape: The shape of one image, (C, H, W).
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in names):
        raise TypeError("A TorchScript model takes no hooks. Pass the model it was made from.")
    first_image, second_image = probe_images(shape).split(1)
    first = _watch_pass(run, names, first_image)
    second = _watch_pass(run, names, second_image)

    runs_by_module = defaultdict(list)
    image_runs_by_module = defaultdict(list)
    for call in first.runs:
        runs_by_module[call.module].append(call)
        summary = first.summaries[call.node]
        # A module that did not run for the second image counts as unchanged.
        if not torch.equal(summary, second.summaries.get(call.node, summary)):
            image_runs_by_module[call.module].append(call)
            if not first.parents[call.node]:
                # The image has come by a way that cannot be followed, such as through numpy.
                first.parents[call.node] = frozenset([IMAGE])

    calls = []
    image_turns = {}
    for module, runs in runs_by_module.items():
        image_runs = image_runs_by_module[module]
        call = replace((image_runs or runs)[-1], n_image_runs=len(image_runs))
        calls.append(call)
        if call.sees_image and len(runs) > 1:
            image_turns[module] = call.turn
    calls.sort(key=lambda call: call.end)
    return Trace(calls, Wiring(first.parents), image_turns, distance(first.output, second.output))


def distance(first: Tensor, second: Tensor) -> float:
    """Return how far apart two outputs of a model lie. Values that are not finite do not count."""
    differences = first.float() - second.float()
    return float(differences.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0).norm())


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


def _watch_pass(run: RunModel, names: Mapping[nn.Module, str], image: Tensor) -> _WatchedPass:
    """Run the model once, and record every run of a module that returns real numbers."""
    clock = itertools.count()
    start_times: dict[nn.Module, list[int]] = {module: [] for module in names}
    runs: list[ModuleCall] = []
    summaries: dict[Node, Tensor] = {}
    follower = Follower(image)

    def record_start(module: nn.Module, _inputs: object) -> None:
        start_times[module].append(next(clock))

    def record_end(module: nn.Module, _inputs: object, output: object) -> Any:
        tensor = main_tensor(output)
        if tensor is None or not tensor.is_floating_point() or tensor.ndim < 2:
            return None
        call = ModuleCall(
            name=names[module],
            module=module,
            turn=len(start_times[module]) - 1,
            start=start_times[module][-1],
            end=next(clock),
            shapes=_shapes_in(output),
            shape=tensor.shape,
        )
        if call.node in summaries:
            # The module has called itself, and its inner run has been recorded.
            return None
        runs.append(call)
        summaries[call.node] = _summary_of(tensor.detach())
        return with_main_tensor(output, follower.passed_through(call.node, tensor))

    with ExitStack() as stack, eagerly(), follower:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(record_start))
            stack.enter_context(module.register_forward_hook(record_end))
        output = run(image)
    follower.note_output(output)
    output_on_cpu, *summaries_on_cpu = to_host(output.detach(), *summaries.values())
    by_node = dict(zip(summaries, summaries_on_cpu, strict=True))
    return _WatchedPass(runs, by_node, follower.parents, output_on_cpu)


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
