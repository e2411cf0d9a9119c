"""Everything that is learnt about a model once per input shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from captum_common.findings import to_host
from captum_common.forward import Forward
from captum_common.layers.anatomy import Anatomy, Site
from captum_common.layers.placement import Placement

from .replay import BatchAxes, skippable_modules

_SAMPLES_PER_TENSOR = 8


@dataclass(frozen=True)
class Plan:
    input_shape: tuple[int, ...]
    sites: Sequence[Site]
    skippable: BatchAxes
    image_modules: Sequence[nn.Module]  # not a text tower's, whose weights do not matter here

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites)

    def fingerprint(self) -> Tensor:
        """A few values of every weight tensor.

        Cheap enough to take on every call, and unlike a hash it survives a cast to half precision.
        """
        samples = []
        for module in self.image_modules:
            for parameter in module.parameters(recurse=False):
                values = parameter.detach().flatten()
                stride = max(len(values) // _SAMPLES_PER_TENSOR, 1)
                samples.append(values[::stride][:_SAMPLES_PER_TENSOR].float())
        return torch.cat([torch.zeros(0), *to_host(*samples)])


def make_plan(anatomy: Anatomy, forward: Forward, placement: Placement) -> Plan:
    layers = placement.choose(anatomy)
    return Plan(
        tuple(forward.images.shape[1:]),
        anatomy.sites(*layers),
        skippable_modules(anatomy.calls, layers, forward),
        [call.module for call in anatomy.calls if call.sees_image],
    )
