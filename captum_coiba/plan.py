"""Everything that is learnt about a model once per input shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from captum_common.forward import Forward
from captum_common.layers.anatomy import Anatomy, Site
from captum_common.layers.placement import Placement

from .replay import BatchAxes, skippable_modules


@dataclass(frozen=True)
class Plan:
    input_shape: tuple[int, ...]
    sites: Sequence[Site]
    skippable: BatchAxes
    image_modules: Sequence[nn.Module]  # not a text tower's, whose weights do not matter here

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites)


def make_plan(anatomy: Anatomy, forward: Forward, placement: Placement) -> Plan:
    layers = placement.choose(anatomy)
    return Plan(
        tuple(forward.images.shape[1:]),
        anatomy.sites(*layers),
        skippable_modules(anatomy.calls, layers, forward),
        [call.module for call in anatomy.calls if call.sees_image],
    )
