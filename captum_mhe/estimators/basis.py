"""The prior of the regression, as a basis: effects are smooth, and lie where there is detail."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from captum_common.maps import along_axes

from ..cells import Cells, Grid, Segments, ShiftedGrid

_POINTS_PER_CELL = 4
_MODES_PER_CELL = 1.75  # the Gaussian prior leaves almost no variance to finer ones
_MOST_MODES = 1024
_CELLS_AT_ONCE = 128
_FLAT_WEIGHT = 0.2  # what a region without any detail keeps, against an average region's 1.2


class SmoothBasis:
    """The leading eigenfunctions of a Gaussian-process prior, on a lattice finer than the grid."""

    def __init__(self, grid: Grid, contrast: Tensor, length_scale: float) -> None:
        """`contrast` is the image less its baseline, (C, *size); `length_scale` is in cells."""
        pairs = zip(grid.shape, grid.size, strict=True)
        self.size = tuple(min(_POINTS_PER_CELL * cells, pixels) for cells, pixels in pairs)
        per_cell = min(_MODES_PER_CELL, (_MOST_MODES / grid.n_cells) ** (1 / len(grid.shape)))
        self._modes = [
            _gaussian_modes(points, length_scale / cells, math.ceil(per_cell * cells))
            for points, cells in zip(self.size, grid.shape, strict=True)
        ]
        self._contrast = contrast

    def cell_features(self, layout: Any, chain: int) -> Tensor:
        """(cells, features): how much of each basis function a cell uncovers."""
        if isinstance(layout, ShiftedGrid):
            layout = replace(layout, grid=replace(layout.grid, size=self.size))
        elif isinstance(layout, Grid):
            layout = replace(layout, size=self.size)
        features = []
        for cells in torch.eye(layout.n_cells, dtype=torch.float64).split(_CELLS_AT_ONCE):
            masks = layout.render(cells, torch.full((len(cells),), chain))[:, 0]
            features.append(along_axes(masks * self._detail, [modes.T for modes in self._modes]))
        return torch.cat(features).flatten(1)

    def paint(self, coefficients: Tensor) -> Tensor:
        """(n, features) -> (n, 1, *lattice)."""
        values = coefficients.view(-1, *(modes.shape[1] for modes in self._modes))
        return (along_axes(values, self._modes) * self._detail)[:, None]

    @cached_property
    def _detail(self) -> Tensor:
        """The prior's standard deviation, from the image's own deviation round each point."""
        pool: Any = functional.adaptive_avg_pool2d
        if len(self.size) == 3:
            pool = functional.adaptive_avg_pool3d
        values = self._contrast.cpu().double()
        squares = pool(values.square(), self.size).mean(0)
        detail = (squares - pool(values, self.size).square().mean(0)).clamp(min=0).sqrt()
        rounding = 1e-4 * squares.mean().sqrt() + 1e-300
        return (detail / (detail.mean() + rounding) + _FLAT_WEIGHT).sqrt()


class SegmentBasis:
    """One independent effect per segment."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments

    def cell_features(self, layout: Cells, chain: int) -> Tensor:
        return torch.eye(self._segments.n_cells, dtype=torch.float64)

    def paint(self, coefficients: Tensor) -> Tensor:
        return self._segments.render(coefficients)


Basis = SmoothBasis | SegmentBasis


def _gaussian_modes(n_points: int, length_scale: float, n_modes: int) -> Tensor:
    """(points, modes), whose product with its own transpose is nearly the prior's covariance."""
    points = (torch.arange(n_points, dtype=torch.float64) + 0.5) / n_points
    covariance = (-0.5 * ((points[:, None] - points) / length_scale).square()).exp()
    variances, vectors = torch.linalg.eigh(covariance)
    return (vectors * variances.clamp(min=0).sqrt())[:, -n_modes:]
