"""This module expresses that neighbouring features tend to be alike, as a Gaussian process.

The guided sampler uses it to draw smooth noise, and the regression uses it as its prior. It treats
every place alike, and never sees a pixel. Features without coordinates have no neighbours, so their
noise and their effects are independent.

The covariance of two points is a product of one Gaussian per axis. All the work can therefore be
done with one small matrix per axis.

A *length* is the distance over which values are alike. It is in cells of the user's grid, except
that `_eigenvectors` and `_covariance_root` take it as a share of the axis. A *scale* is a length
with a variance, and a *mode* is a basis function along one axis.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from captum_common.features import Axis, Features
from captum_common.maps import along_axes, gaussian_matrix, resizing_matrix, smoothed

from .presets import Scales

# This bounds the number of basis functions of one scale, and so the regression's time and memory.
_MOST_MODES = 1024


def smooth_noise(white_noise: Tensor, features: Features, length: float) -> Tensor:
    """Turn independent normal values, (..., features), into ones that are alike over `length`."""
    axes = features.coordinates
    if axes is None:
        return white_noise
    roots = [_covariance_root(axis.n_points, length / axis.n_cells) for axis in axes]
    return along_axes(_on_axes(white_noise, axes), roots).view(white_noise.shape)


def local_means(vectors: Tensor, features: Features, length: float) -> Tensor:
    """Replace each value of the vectors, (..., features), by the mean within about `length`."""
    axes = features.coordinates
    if axes is None:
        return vectors
    lengths = [length / axis.n_cells for axis in axes]
    return smoothed(_on_axes(vectors, axes)[:, None], lengths).view(vectors.shape)


class Basis:
    """A basis writes a map of effects as a weighted sum of smooth functions.

    If the weights, or *coefficients*, are independent with a variance of 1, the effects follow the
    Gaussian process. A ridge regression on the coefficients is therefore a regression with that
    prior. Each scale adds its own functions. Without coordinates, each feature is one function.
    """

    def __init__(self, features: Features, scales: Scales) -> None:
        self.features = features
        axes = features.coordinates
        # For each scale, this holds one matrix per axis, of the shape (points, modes).
        self._modes_by_scale: list[list[Tensor]] = []
        if axes is not None:
            self._modes_by_scale = [_modes(axes, length, variance) for length, variance in scales]

    def project(self, masks: Tensor, features: Features) -> Tensor:
        """Return how much of each basis function the masks keep, (..., functions).

        The masks, (..., features), may be on a coarser grid than the basis.
        """
        axes = features.coordinates
        if axes is None:
            return masks
        shaped_masks = _on_axes(masks, axes)
        projections = []
        for modes in self._modes_by_scale:
            matrices = [
                axis_modes.T @ resizing_matrix(axis.n_points, len(axis_modes))
                for axis_modes, axis in zip(modes, axes, strict=True)
            ]
            projections.append(along_axes(shaped_masks, matrices).flatten(1))
        return torch.cat(projections, 1).view(*masks.shape[:-1], -1)

    def effects(self, coefficients: Tensor) -> Tensor:
        """Return the effect of each feature, (..., features), for coefficients (..., functions)."""
        if not self._modes_by_scale:
            return coefficients
        fields = []
        start = 0
        for modes in self._modes_by_scale:
            n_modes_per_axis = [axis_modes.shape[1] for axis_modes in modes]
            stop = start + math.prod(n_modes_per_axis)
            scale_coefficients = coefficients[..., start:stop].reshape(-1, *n_modes_per_axis)
            fields.append(along_axes(scale_coefficients, modes))
            start = stop
        return torch.stack(fields).sum(0).view(*coefficients.shape[:-1], -1)


def _on_axes(vectors: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Reshape vectors, (..., features), to (n, *points per axis)."""
    return vectors.reshape(-1, *[axis.n_points for axis in axes])


def _modes(axes: Sequence[Axis], length: float, variance: float) -> list[Tensor]:
    """Return the basis functions of one scale, as a matrix of (points, modes) for each axis.

    They are the covariance's strongest eigenvectors. Those that are left out have under 1% of the
    strongest one's variance. If there would be more than `_MOST_MODES` combinations of modes, the
    length is increased, since a smoother process needs fewer.
    """
    n_needed = [min(math.ceil(axis.n_cells / length) + 1, axis.n_points) for axis in axes]
    affordable_share = min((_MOST_MODES / math.prod(n_needed)) ** (1 / len(axes)), 1)
    # The axes' variances multiply, so each of n axes gets the n-th root of `variance`. The
    # amplitude is the square root of that.
    amplitude = variance ** (0.5 / len(axes))
    modes = []
    for axis, n_modes in zip(axes, n_needed, strict=True):
        eigenvectors = _eigenvectors(axis.n_points, length / axis.n_cells / affordable_share)
        strongest = eigenvectors[:, -math.ceil(n_modes * affordable_share) :]
        # Normalising each row gives every point the same variance, despite the omitted modes.
        modes.append(strongest / strongest.norm(dim=1, keepdim=True) * amplitude)
    return modes


@lru_cache(maxsize=64)
def _eigenvectors(n_points: int, length: float) -> Tensor:
    """Return the covariance's eigenvectors as columns, each times the root of its eigenvalue.

    They are in rising order, and the result times its transpose is the covariance.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(gaussian_matrix(n_points, length))
    return eigenvectors * eigenvalues.clamp(min=0).sqrt()


def _covariance_root(n_points: int, length: float) -> Tensor:
    """Return the symmetric square root of the covariance.

    Unlike the eigenvectors, whose signs are arbitrary, it is the same on every machine.
    """
    scaled_vectors = _eigenvectors(n_points, length)
    unit_vectors = scaled_vectors / scaled_vectors.norm(dim=0).clamp(min=1e-30)
    return unit_vectors @ scaled_vectors.T
