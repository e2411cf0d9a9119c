"""This module makes the *fills* that hide an input's parts, if the user has given no baselines.

No single fill can hide everything. If pixels run from 0 to 1, a baseline of zero is black, and so
cannot hide a black mark. So the baseline takes turns with flat random colours. They come from the
input's own range of values, and need no knowledge of its normalisation.

A blur of the input is not among the fills. It hides edges and leaves flat regions as they are, so
the map would show the photo's edges even for a model that reads every place alike.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from captum_common.batch import Batch
from captum_common.seeding import uniform

from .metropolis import Generators


def fills_in_turn(batch: Batch, generators: Generators) -> Iterator[Tensor]:
    """Yield fills of the inputs' shape for ever. Every other one is `batch.baselines`."""
    while True:
        shares = uniform(generators, batch.inputs.shape[1])
        # Each colour is followed by its opposite, so that a few of them already average to grey.
        for colour_shares in (shares, 1 - shares):
            yield batch.baselines
            yield flat_colours(batch, colour_shares)


def flat_colours(batch: Batch, shares: Tensor) -> Tensor:
    """Return images of one colour each, from within the range of each example and its baseline.

    `shares`, (B, C), says how far each channel lies from its lowest value towards its highest.
    """
    inputs = batch.inputs.to(batch.dtype).flatten(2)
    low, high = torch.cat([inputs, batch.baselines.flatten(2)], 2).aminmax(dim=2)
    colours = torch.lerp(low, high, shares.to(low.dtype).to(low.device))
    return colours.view(*colours.shape, *[1] * len(batch.size)).expand_as(batch.inputs)
