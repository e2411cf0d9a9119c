"""Skipping the modules before the first bottleneck, whose outputs never change.

Everything that is learnt about a model once per input shape.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from captum_common.layers.placement import Anatomy, Placement, Site
from captum_common.layers.tracing import (
    ModuleCall,
    eagerly,
    forward_replaced,
    on_outputs,
    probe_images,
    tensors_in,
)
from captum_common.question import Question

BatchAxes = Mapping[nn.Module, int]
_log = logging.getLogger(__name__)


class Replay:
    """Records some modules' outputs on clean images, and later returns them without the work."""

    def __init__(self, batch_axes: BatchAxes) -> None:
        self._batch_axes = batch_axes
        self._outputs: dict[nn.Module, Any] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def keep(module: nn.Module, _: Any, output: Any) -> None:
            # Copied, since the model may go on to overwrite it.
            self._outputs[module] = _each_tensor(output, Tensor.clone)

        with ExitStack() as stack, eagerly():
            for module in self._batch_axes:
                # Ahead of the user's own hooks, which will run again on what is replayed.
                stack.enter_context(module.register_forward_hook(keep, prepend=True))
            yield

    @contextmanager
    def playing(self, rows: Tensor) -> Iterator[None]:
        """For a batch that is made of these rows of the recorded one."""
        with ExitStack() as stack, eagerly():
            for module in self._outputs:
                stack.enter_context(forward_replaced(module, partial(self._play, module, rows)))
            yield

    def _play(self, module: nn.Module, rows: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        axis = self._batch_axes[module]
        return _each_tensor(
            self._outputs[module], lambda t: t.index_select(axis, rows.to(t.device))
        )


def skippable_modules(
    calls: Sequence[ModuleCall], layers: Sequence[ModuleCall], question: Question
) -> BatchAxes:
    """The outermost modules that end before the first layer starts, if a trial shows it safe."""
    start = min(layer.start for layer in layers)
    early = [c for c in calls if c.end < start and c.sees_image and _batch_axis(c) is not None]
    outermost = [call for call in early if not any(other.contains(call) for other in early)]
    batch_axes = {call.module: _batch_axis(call) or 0 for call in outermost}
    return batch_axes if batch_axes and _changes_nothing(batch_axes, layers, question) else {}


def _batch_axis(call: ModuleCall) -> int | None:
    shapes = [shape for shape in call.shapes if shape is not None]
    for axis in (0, 1):
        if shapes and all(shape[axis : axis + 1] == (1,) for shape in shapes):
            return axis
    return None


def _changes_nothing(
    batch_axes: BatchAxes, layers: Sequence[ModuleCall], question: Question
) -> bool:
    """Replay after a pass on another image, which exposes a module that keeps state."""
    wanted, other = probe_images(question.batch.inputs.shape[1:]).split(1)
    replay = Replay(batch_axes)

    def outputs(images: Tensor) -> list[Tensor]:
        seen: list[Tensor] = []
        with on_outputs({layers[-1].module: lambda output: seen.append(output.float().clone())}):
            raw = question.runner.run_other(images)
        return [*seen, *tensors_in(raw)]

    with replay.recording():
        expected = outputs(wanted)
    outputs(other)
    try:
        with replay.playing(torch.tensor([0])):
            replayed = outputs(wanted)
        torch.testing.assert_close(replayed, expected)
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError):
        _log.info("The early modules cannot be skipped, and run in every pass.", exc_info=True)
        return False
    return True


def _each_tensor(output: Any, function: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if part is None else function(part) for part in output)
    return function(output)


@dataclass(frozen=True)
class Plan:
    input_shape: tuple[int, ...]
    sites: Sequence[Site]
    skippable: BatchAxes
    image_modules: Sequence[nn.Module]  # not a text tower's, whose weights do not matter here

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites)


def make_plan(anatomy: Anatomy, question: Question, placement: Placement) -> Plan:
    layers = placement.choose(anatomy)
    return Plan(
        tuple(question.batch.inputs.shape[1:]),
        anatomy.sites(*layers),
        skippable_modules(anatomy.calls, layers, question),
        [call.module for call in anatomy.calls if call.sees_image],
    )
