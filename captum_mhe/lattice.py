"""The fine lattice on which the fast presets draw masks and estimate effects.

Everything here is the same at every place of the image, and none of it sees a pixel.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from captum_common.maps import along_axes, gaussian_matrix, resizing_matrix

from .cells import Cells, Grid, Segments

Scales = Sequence[tuple[float, float]]  # (a length in cells, its share of the variance)
_POINTS_PER_CELL, _MOST_POINTS = 4, 16384
_MOST_MODES = 1024  # per scale


def lattice_of(cells: Grid | Segments) -> Grid | Segments:
    """Four points per cell and axis, where the image has as many pixels."""
    if isinstance(cells, Segments) or cells.refines:
        return cells
    most = int((_MOST_POINTS / cells.n_cells) ** (1 / len(cells.shape)))
    pairs = zip(cells.shape, cells.size, strict=True)
    shape = tuple(min(n * min(_POINTS_PER_CELL, most) if n > 1 else 1, size) for n, size in pairs)
    return Grid(shape, cells.size, refines=cells.shape)


def smooth_noise(white: Tensor, lattice: Grid | Segments, length: float) -> Tensor:
    """Independent normal values, (..., points), become ones that are alike over `length` cells."""
    if isinstance(lattice, Segments):
        return white
    roots = [_root(n, length / cells) for n, cells in lattice.points_and_cells]
    return along_axes(white.reshape(-1, *lattice.shape), roots).view(white.shape)


class Basis:
    """A Gaussian process as features: coefficients of unit variance give effects of that prior.

    The effects are a sum of smooth fields, one per scale. Segments have independent ones.
    """

    def __init__(self, lattice: Grid | Segments, scales: Scales) -> None:
        self.lattice = lattice
        self._modes: list[list[Tensor]] = []
        if isinstance(lattice, Grid):
            self._modes = [_modes_of(lattice, *scale) for scale in scales]

    def features(self, cells: Cells, masks: Tensor) -> Tensor:
        """(..., cells) -> (..., features): how much of each basis function a mask keeps."""
        if not isinstance(cells, Grid):
            return masks
        parts, planes = [], masks.reshape(-1, *cells.shape)
        for modes in self._modes:
            pairs = zip(modes, cells.shape, strict=True)
            matrices = [own.T @ resizing_matrix(n, len(own)) for own, n in pairs]
            parts.append(along_axes(planes, matrices).flatten(1))
        return torch.cat(parts, 1).view(*masks.shape[:-1], -1)

    def effects(self, coefficients: Tensor) -> Tensor:
        """(..., features) -> (..., points)."""
        if not self._modes:
            return coefficients
        shapes = [[own.shape[1] for own in modes] for modes in self._modes]
        parts = coefficients.split([math.prod(shape) for shape in shapes], -1)
        fields = [
            along_axes(part.reshape(-1, *shape), modes)
            for part, shape, modes in zip(parts, shapes, self._modes, strict=True)
        ]
        return torch.stack(fields).sum(0).view(*coefficients.shape[:-1], -1)


def _modes_of(lattice: Grid, length: float, variance: float) -> list[Tensor]:
    """Per axis, (points, modes). Those left out have under 1% of the first's variance."""
    wanted = [min(math.ceil(cells / length) + 1, n) for n, cells in lattice.points_and_cells]
    cut = min((_MOST_MODES / math.prod(wanted)) ** (1 / len(wanted)), 1)
    modes = []
    for (n, cells), count in zip(lattice.points_and_cells, wanted, strict=True):
        kept = _eigenfunctions(n, length / cells / cut)[:, -math.ceil(count * cut) :]
        # Every place gets the same variance, though the last modes are missing.
        modes.append(kept / kept.norm(dim=1, keepdim=True) * variance ** (0.5 / len(wanted)))
    return modes


@lru_cache(maxsize=64)
def _eigenfunctions(n_points: int, length: float) -> Tensor:
    """(points, points), by rising variance. Times its transpose, it is the covariance."""
    variances, vectors = torch.linalg.eigh(gaussian_matrix(n_points, length))
    return vectors * variances.clamp(min=0).sqrt()


def _root(n_points: int, length: float) -> Tensor:
    """The symmetric root of the covariance, which is the same on every machine."""
    scaled = _eigenfunctions(n_points, length)
    return (scaled / scaled.norm(dim=0).clamp(min=1e-30)) @ scaled.T
