"""The bottleneck's mathematics. A gate is a logit: lambda = sigmoid(gate).

Activations and gates are (rows, tokens, channels); a gate that the channels share has one.
"""

import torch
from torch import Tensor
from torch.nn import functional

from captum_common.layers.tokens import TokenMap
from captum_common.maps import along_axes, gaussian_matrix, resize

from .statistics import LayerStatistics

_OPEN = 5.0
_SATURATION = 1e-6


def add_noise(activations: Tensor, gate: Tensor, layer: LayerStatistics, noise: Tensor) -> Tensor:
    """z = lambda * r + (1 - lambda) * (mu + sigma * eta)."""
    return torch.lerp(torch.addcmul(layer.mean, layer.std, noise), activations, gate.sigmoid())


def add_held_noise(
    activations: Tensor, gate: Tensor, layer: LayerStatistics, noise: Tensor
) -> Tensor:
    """The same z. Its gradient leaves out the noise's term, which one sample would only blur."""
    kept = gate.sigmoid()
    return torch.lerp(layer.mean, activations, kept) + (1 - kept.detach()) * layer.std * noise


def standardise(activations: Tensor, layer: LayerStatistics) -> Tensor:
    return (activations - layer.mean) / layer.std


def information(gate: Tensor, squared: Tensor) -> Tensor:
    """KL(z | r against the noise alone) in nats, given the standardised activations' squares."""
    closed = (-gate).sigmoid()
    return functional.softplus(gate) + (closed.square() + gate.sigmoid().square() * squared - 1) / 2


def gate_on(gate: Tensor, own: TokenMap, other: TokenMap) -> Tensor:
    """The gate for a layer on another grid. Extra tokens that have no counterpart stay open."""
    if (own.shape, own.cells) == (other.shape, other.cells):
        return gate
    moved = gate.new_full((len(gate), len(other.cells), 1), _OPEN)
    kept = resize(own.to_image(gate.sigmoid()), other.shape)
    moved[:, other.patches] = kept.flatten(2).mT.logit(_SATURATION)
    if own.n_prefix == other.n_prefix:
        moved[:, : own.n_prefix] = gate[:, : own.n_prefix]
    return moved


def smoothed_gate(gate: Tensor, grid: TokenMap, sigma: float) -> Tensor:
    """A Gaussian mean round each patch token. Extra tokens keep their own gate."""
    matrices = [functional.normalize(gaussian_matrix(n, sigma / n), p=1) for n in grid.shape]
    smooth = gate.clone()
    smooth[:, grid.patches, 0] = along_axes(grid.to_image(gate)[:, 0], matrices).flatten(1)
    return smooth


def blurred(gate: Tensor, grid: TokenMap) -> Tensor:
    """IBA's smoothing of lambda on a CNN: a Gaussian of sigma 1, five wide, reflected."""
    kernel = (-0.5 * torch.arange(-2, 3).to(gate).square()).softmax(0)
    kept = grid.to_image(gate.sigmoid())
    mode = "reflect" if min(grid.shape) > 2 else "replicate"
    windows = functional.pad(kept, (2, 2, 2, 2), mode=mode).unfold(2, 5, 1).unfold(3, 5, 1)
    return (windows * kernel * kernel[:, None]).sum((-1, -2)).flatten(2).mT.logit(_SATURATION)
