"""This module takes the bottleneck's noise from the example itself, if there is no calibration.

The model is run on one copy of the example in which small blocks of pixels are shuffled. That copy
has the example's colours and units, but none of its shapes. The noise of each channel gets that
channel's mean and spread over the copy's tokens.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.layers.hooks import on_outputs
from captum_common.layers.tokens import Site
from captum_common.question import Question
from captum_common.score.readings import Reading
from captum_common.seeding import make_generator

from .plan import Plan
from .statistics import LOWEST_STD, LayerStatistics

# A block is at most so many pixels wide, and smaller if the image would have too few blocks.
_LARGEST_BLOCK = 4
_FEWEST_BLOCKS_PER_AXIS = 16
# No channel's spread is under this share of the layer's mean spread. The copy leaves many channels
# silent, and each of them would make a spike in the map.
_LOWEST_SPREAD = 0.5


class ShuffledCopy(NamedTuple):
    """This holds what the model made of the examples' shuffled copies.

    Attributes:
        layers: The statistics of each of the plan's layers, (examples, 1, channels).
        reading: The model's answer for the target.
    """

    layers: list[LayerStatistics]
    reading: Reading


def run_shuffled_copy(question: Question, plan: Plan) -> ShuffledCopy:
    """Make one pass. The question must have read its clean inputs."""
    batch = question.batch
    statistics: dict[str, LayerStatistics] = {}

    def measure(site: Site, output: Tensor) -> None:
        patches = site.to_image(output).to(batch.dtype).flatten(2).mT
        std, mean = torch.std_mean(patches, dim=1, correction=0, keepdim=True)
        layer = LayerStatistics(mean, std.clamp(min=LOWEST_STD), torch.ones_like(mean).bool())
        statistics[site.name] = layer.with_lowest_spread(_LOWEST_SPREAD)

    with on_outputs({site.module: partial(measure, site) for site in plan.sites}):
        model_pass = question.runner.run(shuffled(batch.inputs), batch.examples)
    return ShuffledCopy([statistics[name] for name in plan.names], question.read(model_pass))


def shuffled(images: Tensor) -> Tensor:
    """Return the images with their blocks in another order, which is the same in every call."""
    height, width = images.shape[2:]
    side = min(max(min(height, width) // _FEWEST_BLOCKS_PER_AXIS, 1), _LARGEST_BLOCK)
    grid_size = (math.ceil(height / side), math.ceil(width / side))
    order = torch.randperm(math.prod(grid_size), generator=make_generator(0)).view(grid_size)

    rows = torch.arange(height)[:, None]
    columns = torch.arange(width)
    block_rows, block_columns = torch.unravel_index(order[rows // side, columns // side], grid_size)
    # A block that the image's edge cuts short is filled up with its last pixels.
    source_rows = (side * block_rows + rows % side).clamp(max=height - 1)
    source_columns = (side * block_columns + columns % side).clamp(max=width - 1)
    return images[:, :, source_rows.to(images.device), source_columns.to(images.device)]
