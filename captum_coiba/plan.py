"""A plan holds what CoIBA and IBA learn about a model, once for each input shape.

It names the layers that get the bottleneck, and the modules before them that can be skipped. No
noise reaches those early modules, so their outputs are the same in every pass of a fit. A `Replay`
records the outputs once, and hands them back in all the later passes.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from captum_common.layers.anatomy import Anatomy
from captum_common.layers.hooks import after, eagerly, forward_replaced, on_outputs, tensors_in
from captum_common.layers.placement import Placement
from captum_common.layers.tokens import Site, TokenMap
from captum_common.layers.tracing import ModuleCall, probe_images
from captum_common.question import Question

# For each module, this gives the axis of its output along which the examples lie.
BatchAxes = Mapping[nn.Module, int]
# Only a module that returns one of these can be replayed.
_PlainOutput = Tensor | tuple[Tensor | None, ...]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A plan says where the bottleneck goes in a model, for inputs of one shape.

    Attributes:
        input_shape: The shape of one image, (C, H, W).
        sites: The layers that get the bottleneck, in the order in which they run.
        entries: The numbers of the sites that no other site feeds. That is the first alone, unless
            the model has parallel branches.
        skippable: The modules whose outputs can be replayed, each with its batch axis.
        image_modules: The modules that the image passes through. The calibrated statistics of the
            noise depend on their weights, and not on others, such as those of CLIP's text tower.
    """

    input_shape: tuple[int, ...]
    sites: Sequence[Site]
    entries: Sequence[int]
    skippable: BatchAxes
    image_modules: Sequence[nn.Module]

    @property
    def token_map(self) -> TokenMap:
        """Return the tokens that the gates belong to, which are those of the finest entry."""
        token_maps = [self.sites[number].tokens for number in self.entries]
        return max(token_maps, key=lambda token_map: len(token_map.patches))

    @property
    def names(self) -> tuple[str, ...]:
        """Return the names of the layers that get the bottleneck."""
        return tuple(site.name for site in self.sites)


def make_plan(anatomy: Anatomy, question: Question, placement: Placement) -> Plan:
    """Choose the layers that the user's `placement` asks for, and find what can be skipped."""
    layers = placement.choose(anatomy)
    nodes = {layer.node for layer in layers}
    entries = [
        number
        for number, layer in enumerate(layers)
        if nodes.isdisjoint(anatomy.wiring.before(layer.node))
    ]
    return Plan(
        input_shape=tuple(question.batch.inputs.shape[1:]),
        sites=anatomy.sites(*layers),
        entries=entries,
        skippable=_skippable_modules(anatomy.calls, layers, question),
        image_modules=[call.module for call in anatomy.calls if call.sees_image],
    )


class Replay:
    """A replay records some modules' outputs, and later returns them without running them."""

    def __init__(self, batch_axes: BatchAxes) -> None:
        self._batch_axes = batch_axes
        self._outputs: dict[nn.Module, _PlainOutput] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the modules' outputs in the pass that is made inside this context."""
        with ExitStack() as stack, eagerly():
            for module in self._batch_axes:
                # The output is recorded before the user's hooks change it. They run again on what
                # is replayed, and would otherwise be applied twice.
                stack.enter_context(after(module, self._record, prepend=True))
            yield

    @contextmanager
    def playing(self, rows: Tensor) -> Iterator[None]:
        """Skip the modules in the pass inside this context, and use their recorded outputs.

        `rows` says, for each row of that pass, which row of the recorded batch it repeats.
        """
        with ExitStack() as stack, eagerly():
            for module in self._outputs:
                stack.enter_context(forward_replaced(module, partial(self._play, module, rows)))
            yield

    def _record(self, module: nn.Module, _inputs: object, output: _PlainOutput) -> None:
        # The output is copied, since the model may go on to overwrite it.
        self._outputs[module] = _map_tensors(Tensor.clone, output)

    def _play(
        self, module: nn.Module, rows: Tensor, /, *_args: object, **_kwargs: object
    ) -> _PlainOutput:
        """Stand in for a module's `forward`, whose arguments are ignored."""

        def select_rows(tensor: Tensor) -> Tensor:
            return tensor.index_select(self._batch_axes[module], rows.to(tensor.device))

        return _map_tensors(select_rows, self._outputs[module])


def _skippable_modules(
    calls: Sequence[ModuleCall], layers: Sequence[ModuleCall], question: Question
) -> BatchAxes:
    """Return the outermost modules that finish before the bottleneck's first layer starts.

    If a trial shows that replaying them would change the model's output, none are returned.
    """
    first_start = min(layer.start for layer in layers)
    early_calls: dict[ModuleCall, int] = {}
    for call in calls:
        axis = _batch_axis(call)
        if call.end < first_start and call.sees_image and axis is not None:
            early_calls[call] = axis

    batch_axes = {}
    for call, axis in early_calls.items():
        is_nested = any(outer is not call and outer.contains(call) for outer in early_calls)
        if not is_nested:
            batch_axes[call.module] = axis

    if batch_axes and _replay_is_exact(batch_axes, layers[-1].module, question):
        return batch_axes
    return {}


def _batch_axis(call: ModuleCall) -> int | None:
    """Return the axis along which a module's outputs hold the examples, or None if none is clear.

    The call was traced on a single image, so that axis has length 1 in every output. It is axis 0,
    or axis 1 in a model whose layout is (tokens, batch, channels).
    """
    shapes = [shape for shape in call.shapes if shape is not None]
    if not shapes:
        return None
    for axis in (0, 1):
        if all(len(shape) > axis and shape[axis] == 1 for shape in shapes):
            return axis
    return None


def _replay_is_exact(batch_axes: BatchAxes, last_layer: nn.Module, question: Question) -> bool:
    """Tell whether the model gives the same outputs when these modules are replayed."""
    image, other_image = probe_images(question.batch.inputs.shape[1:]).split(1)
    replay = Replay(batch_axes)

    def outputs_for(images: Tensor) -> list[Tensor]:
        layer_outputs: list[Tensor] = []
        hooks = {last_layer: lambda output: layer_outputs.append(output.float().clone())}
        with on_outputs(hooks):
            model_output = question.runner.run_other(images)
        return layer_outputs + tensors_in(model_output)

    with replay.recording():
        expected = outputs_for(image)
    # A module may store something that later modules read, which a replay would not refresh. A pass
    # on another image makes any such state stale, so that the comparison below fails.
    outputs_for(other_image)
    try:
        with replay.playing(torch.tensor([0])):
            replayed = outputs_for(image)
        torch.testing.assert_close(replayed, expected)
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError):
        _log.info("The early modules cannot be skipped, and run in every pass.", exc_info=True)
        return False
    return True


def _map_tensors(function: Callable[[Tensor], Tensor], output: _PlainOutput) -> _PlainOutput:
    """Apply a function to each tensor in a module's output."""
    if isinstance(output, tuple):
        return tuple(None if part is None else function(part) for part in output)
    return function(output)
