"""Cells turn a vector of values, one per cell, into a mask over the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from captum_common.arguments import Axes
from captum_common.checks import check_integer
from captum_common.maps import resize

GridSize = int | Sequence[int]
_MOST_CELLS = 2048  # the regression needs memory in their square
_MOST_PLACES = 1 << 16
_MOST_FRAMES = 32


class Cells(Protocol):
    def render(self, values: Tensor) -> Tensor:
        """(n, cells) -> (n, 1 or C, *size)."""


@dataclass(frozen=True)
class Grid:
    """Cells on a regular grid, upsampled linearly."""

    shape: tuple[int, ...]
    size: tuple[int, ...]  # of the image
    refines: tuple[int, ...] | None = None  # for a lattice, the shape of the grid that it refines

    @property
    def n_cells(self) -> int:
        return math.prod(self.shape)

    def render(self, values: Tensor) -> Tensor:
        """(n, cells) -> (n, 1, *size)."""
        return resize(self.as_maps(values), self.size)

    def as_maps(self, values: Tensor) -> Tensor:
        """(n, cells) -> (n, 1, *shape). Upsampling is linear, so it can wait."""
        return values.reshape(-1, 1, *self.shape)

    def at_full_size(self, maps: Tensor) -> Tensor:
        return resize(maps, self.size)

    @property
    def points_and_cells(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.refines or self.shape, strict=True))


@dataclass(frozen=True)
class Segments:
    """Cells of any shape, from Captum's `feature_mask`."""

    ids: Tensor  # (1 or C, *size), numbered from 0 without gaps
    n_cells: int
    repeats: Tensor  # (cells,), on the host: in proportion to their areas

    def render(self, values: Tensor) -> Tensor:
        """(n, cells) -> (n, 1 or C, *size)."""
        return values[:, self.ids.to(values.device)]

    def as_maps(self, values: Tensor) -> Tensor:
        """(n, cells) -> (n, 1, places). Their statistics are a map's, at a fraction of its size."""
        return values[:, None, torch.repeat_interleave(self.repeats)]

    def at_full_size(self, maps: Tensor) -> Tensor:
        places = maps.flatten(1).expand(-1, int(self.repeats.numpy().sum()))
        return self.render(places[:, self.repeats.cumsum(0) - 1])


def make_grid(grid_size: GridSize, size: Sequence[int]) -> Grid:
    """A grid of so many cells per axis, but never more than one per pixel."""
    counts = tuple(grid_size) if isinstance(grid_size, Sequence) else (grid_size,) * len(size)
    if len(counts) != len(size):
        raise ValueError(f"grid_size {grid_size} needs one number, or one per axis of {size}.")
    shape = (min(check_integer("grid_size", c), n) for c, n in zip(counts, size, strict=True))
    grid = Grid(tuple(shape), tuple(size))
    if grid.n_cells < 2:
        raise ValueError(
            f"grid_size {grid_size} on an image of size {size} leaves one cell, and nothing to "
            "compare. Use a finer grid or a larger image."
        )
    return grid


def coarse_to_fine(last: Grid | Segments, n_stages: int, coarsest: float) -> list[Grid | Segments]:
    """MHE-pro's grids, evenly spaced from `coarsest` times the last one's cells per axis."""
    if isinstance(last, Segments):
        return [last] * n_stages
    shares = torch.linspace(1, coarsest, n_stages).flip(0).tolist()
    shapes = [tuple(max(round(n * share), min(n, 2)) for n in last.shape) for share in shares]
    return [Grid(shape, last.size) for shape in shapes]


def choose_grid(
    given: GridSize | None, default: GridSize, size: Sequence[int], axes: Axes = None
) -> Grid:
    """A default grid is meant for images: a volume gets about as many cells in all."""
    if given is not None or not isinstance(default, int):
        return make_grid(default if given is None else given, tuple(size))
    counts = [round(default ** (2 / len(size)))] * len(size)
    if axes in ("BTCHW", "BTHWC"):
        # Whole images in a row may be a bag of tiles, whose neighbours have nothing in common.
        counts[0] = size[0]
        if size[0] > _MOST_FRAMES:
            raise ValueError(
                f"{size[0]} frames are too many for a cell each. For a video, pass "
                "grid_size=(8, 4, 4). For a bag of tiles, pass feature_mask="
                f"torch.arange({size[0]}).view(1, -1, 1, 1, 1)."
            )
    return make_grid(counts, tuple(size))


def make_segments(ids: Any, images: Tensor) -> list[Segments]:
    """For all the examples alike, or for each."""
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise TypeError("feature_mask must be a tensor of integer group ids.")
    shape = (1,) * (images.ndim - ids.ndim) + tuple(ids.shape)
    sizes = zip(shape, images.shape, strict=False)
    if len(shape) != images.ndim or any(own not in (1, other) for own, other in sizes):
        raise ValueError(
            f"feature_mask of shape {tuple(ids.shape)} does not broadcast to inputs of shape "
            f"{tuple(images.shape)}. Pass (1, 1, H, W) for all examples, or (B, 1, H, W)."
        )
    segments = []
    for one in ids.reshape(shape).expand(*shape[:2], *images.shape[2:]):
        groups, numbered, areas = one.unique(return_inverse=True, return_counts=True)
        if len(groups) < 2:
            raise ValueError("feature_mask holds one group only. Give it at least two.")
        repeats = (areas.cpu() * min(_MOST_PLACES / one.numel(), 1)).ceil().long()
        segments.append(Segments(numbered, len(groups), repeats))
    return segments


def choose_cells(
    grid_size: GridSize | None, default: GridSize, feature_mask: Any, images: Tensor, axes: Axes
) -> Sequence[Grid | Segments]:
    cells: Sequence[Grid | Segments]
    if feature_mask is None:
        cells = [choose_grid(grid_size, default, images.shape[2:], axes)]
    elif grid_size is None:
        cells = make_segments(feature_mask, images)
    else:
        raise ValueError("feature_mask takes the place of the grid: leave grid_size out.")
    if (n_cells := max(one.n_cells for one in cells)) > _MOST_CELLS:
        raise ValueError(
            f"{n_cells} cells are too many to sample; the limit is {_MOST_CELLS}. Use a "
            "coarser grid_size, or a feature_mask with fewer groups."
        )
    return cells


def linear_weights(positions: Tensor, n_cells: int) -> Tensor:
    """(..., cells): each cell's share in linear interpolation at positions measured in cells."""
    cells = torch.arange(n_cells, device=positions.device)
    return (1 - (positions[..., None] - cells).abs()).clamp(min=0)
