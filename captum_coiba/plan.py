"""Everything that is learnt about a model once per input shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from captum_common.classifier import Classifier
from captum_common.tokens import TokenGrid, TokenHints, find_grid
from captum_common.tracing import named_modules, trace

from .placement import Placement
from .replay import BatchAxes, skippable_modules

_SAMPLES_PER_TENSOR = 8


class Site(NamedTuple):
    name: str
    module: nn.Module
    grid: TokenGrid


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
        samples = [torch.zeros(0)]
        for module in self.image_modules:
            for parameter in module.parameters(recurse=False):
                values = parameter.detach().flatten()
                stride = max(len(values) // _SAMPLES_PER_TENSOR, 1)
                samples.append(values[::stride][:_SAMPLES_PER_TENSOR].float().cpu())
        return torch.cat(samples)


def make_plan(model: Classifier, placement: Placement, hints: TokenHints) -> Plan:
    input_shape = tuple(model.images.shape[1:])
    names = named_modules(model.models)
    calls = trace(model.run_other, names, input_shape)
    layers = placement.choose(calls, names)
    sites = []
    for layer in layers:
        # grid_size describes the first layer; a later stage has a grid of its own.
        own_hints = hints if layer.shape == layers[0].shape else replace(hints, grid_size=None)
        grid = find_grid(layer, calls, input_shape[1:], own_hints)
        sites.append(Site(layer.name, layer.module, grid))
    image_modules = [call.module for call in calls if call.sees_image]
    return Plan(input_shape, sites, skippable_modules(calls, layers, model), image_modules)
