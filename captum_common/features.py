"""Features are the things that can be hidden from a model: the cells of a grid, or groups.

`items.py` has the features of tables, texts and tuples.

Samplers, estimators and metrics work on vectors with one value per feature, where 1 keeps a feature
and 0 hides it. `Features` alone knows what such a vector means for the input. A new kind of input
therefore needs a new subclass here, and no change to any of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import Tensors
from .axes import channels_first
from .batch import Batch, broadcasts_to
from .checks import check_integer
from .maps import over_channels, resize

GridSize = int | Sequence[int]
# These two limits bound the memory of a refined grid, and of a compact map of groups.
_MOST_POINTS = 16_384
_MOST_COMPACT_VALUES = 65_536
# Up to this many frames, a default grid gives each frame cells of its own.
_MOST_FRAMES = 32


class Axis(NamedTuple):
    """An axis has `n_points` features along it, which span `n_cells` cells of the user's grid.

    The two numbers differ only on a refined grid: 7 cells with 4 points each give 28 features.
    """

    n_points: int
    n_cells: int


class Features(ABC):
    """Features divide an input into things that can be hidden.

    Values take three forms here. A *vector* has one value per feature, (n, count). A *full map* has
    the input's size, (n, 1 or C, *size). A *compact map* is a small stand-in for a full map, with
    about the same mean and range. For a grid it is the cells themselves. For groups it is each
    group's value, repeated in proportion to the group's area.
    """

    @property
    @abstractmethod
    def count(self) -> int:
        """Return the number of features."""

    @property
    def coordinates(self) -> tuple[Axis, ...] | None:
        """Return the axes on which the features lie, or None if no feature has neighbours."""
        return None

    @abstractmethod
    def compact_maps(self, vectors: Tensor) -> Tensor:
        """Turn vectors into compact maps."""

    @abstractmethod
    def full_maps(self, compact_maps: Tensor) -> Tensor:
        """Turn compact maps into full maps."""

    def render(self, vectors: Tensor) -> Tensor:
        """Turn vectors into full maps."""
        return self.full_maps(self.compact_maps(vectors))

    def apply(self, masks: Tensor, batch: Batch) -> Tensor:
        """Return the model's inputs under these vectors. The batch has a row for each, or one."""
        return batch.blend(self.render(masks))

    def attribution(self, full_maps: Tensor, batch: Batch) -> Tensors:
        """Return one full map per example in the shape and the layout of the user's inputs."""
        return batch.as_attribution(over_channels(full_maps, batch.inputs))

    def contributions(self, full_maps: Tensor, batch: Batch) -> Tensors:
        """Do as `attribution` does, for effects, which items share out over their values."""
        return self.attribution(full_maps, batch)

    def areas(self, full_maps: Tensor) -> Tensor:
        """Return the share of the input that each mask keeps."""
        return full_maps.flatten(1).mean(1)

    def refined(self, points_per_cell: int) -> "Features":
        """Return features that divide each of these further, or these if they are indivisible."""
        return self

    def coarsened(self, share: float) -> "Features":
        """Return `share` times as many features along each axis. Without axes, nothing changes."""
        return self

    def resampled(self, vectors: Tensor, onto: "Features") -> Tensor:
        """Resample vectors from these features onto a finer or a coarser version of them."""
        return vectors


@dataclass(frozen=True)
class Grid(Features):
    """A grid has regular cells, whose values are interpolated linearly to the input's size.

    Attributes:
        shape: The number of features along each spatial axis.
        size: The lengths of the input's spatial axes.
        refines: The shape of the user's grid, if this one was made from it by `refined`.
    """

    shape: tuple[int, ...]
    size: tuple[int, ...]
    refines: tuple[int, ...] | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def coordinates(self) -> tuple[Axis, ...]:
        cells_per_axis = self.refines or self.shape
        return tuple(map(Axis, self.shape, cells_per_axis))

    def compact_maps(self, vectors: Tensor) -> Tensor:
        """Return maps of the grid's own shape. Interpolation is linear, so it can wait."""
        return vectors.reshape(-1, 1, *self.shape)

    def full_maps(self, compact_maps: Tensor) -> Tensor:
        return resize(compact_maps, self.size)

    def refined(self, points_per_cell: int) -> "Grid":
        """Return a finer grid, though never one with more than one point per pixel."""
        if self.refines is not None:
            return self
        affordable_per_cell = int((_MOST_POINTS / self.count) ** (1 / len(self.shape)))
        points_per_cell = min(points_per_cell, max(affordable_per_cell, 1))
        shape = []
        for n_cells, n_pixels in zip(self.shape, self.size, strict=True):
            # An axis with a single cell is one that the user does not want to be divided.
            n_points = 1 if n_cells == 1 else n_cells * points_per_cell
            shape.append(min(n_points, n_pixels))
        return Grid(tuple(shape), self.size, refines=self.shape)

    def coarsened(self, share: float) -> "Grid":
        """Return a coarser grid, in which an axis that was divided keeps two cells or more."""
        shape = tuple(max(round(n_cells * share), min(n_cells, 2)) for n_cells in self.shape)
        return Grid(shape, self.size)

    def resampled(self, vectors: Tensor, onto: Features) -> Tensor:
        assert onto.coordinates is not None, "a grid is only resampled onto another grid"
        shape = [axis.n_points for axis in onto.coordinates]
        return resize(self.compact_maps(vectors), shape).flatten(1)


@dataclass(frozen=True)
class Groups(Features):
    """Groups have any shape, and come from Captum's `feature_mask`.

    Attributes:
        ids: The group of each place, (1 or C, *size), numbered from 0 without gaps.
        repeats: How often each group appears in a compact map, on the CPU. The numbers are in
            proportion to the groups' areas.
    """

    ids: Tensor
    repeats: Tensor

    @property
    def count(self) -> int:
        return len(self.repeats)

    def render(self, vectors: Tensor) -> Tensor:
        # Autograd keeps the indices, which it cannot do if they were made in inference mode.
        return vectors[:, self.ids.to(vectors.device, copy=vectors.requires_grad)]

    def compact_maps(self, vectors: Tensor) -> Tensor:
        """Return maps with one spatial axis, along which each group's value is repeated."""
        return vectors[:, None, torch.repeat_interleave(self.repeats)]

    def full_maps(self, compact_maps: Tensor) -> Tensor:
        # A constant map may come as a single value, so it is expanded first.
        length = int(self.repeats.numpy().sum())
        repeated_values = compact_maps.flatten(1).expand(-1, length)
        last_of_each_group = self.repeats.cumsum(0) - 1
        return self.render(repeated_values[:, last_of_each_group])


def pixels_of(batch: Batch) -> Features:
    """Return the finest features of a batch: one for each place, across all the channels."""
    return Grid(batch.size, batch.size)


def choose_features(
    batch: Batch, grid_size: GridSize | None, default_size: GridSize, feature_mask: Tensor | None
) -> Sequence[Features]:
    """Return the features that a user's arguments ask for: one set for all, or one each."""
    if feature_mask is None:
        return [choose_grid(batch, grid_size, default_size)]
    if grid_size is not None:
        raise ValueError("feature_mask takes the place of the grid: leave grid_size out.")
    return make_groups(feature_mask, batch)


def choose_grid(batch: Batch, grid_size: GridSize | None, default_size: GridSize) -> Grid:
    """Return the grid that the user asked for, or else the default one.

    A default that is one number is meant for the two axes of an image. Inputs with another number
    of axes get about as many cells in all.
    """
    if grid_size is not None:
        return make_grid(grid_size, batch.size)
    if not isinstance(default_size, int):
        return make_grid(default_size, batch.size)

    n_axes = len(batch.size)
    cells_per_axis = [round(default_size ** (2 / n_axes))] * n_axes
    if batch.axes in ("BTCHW", "BTHWC"):
        # The T axis may hold unrelated tiles and not a video, so no cell spans two of its frames.
        n_frames = batch.size[0]
        if n_frames > _MOST_FRAMES:
            raise ValueError(
                f"{n_frames} frames are too many for a cell each. For a video, pass "
                "grid_size=(8, 4, 4). For a bag of tiles, pass feature_mask="
                f"torch.arange({n_frames}).view(1, -1, 1, 1, 1)."
            )
        cells_per_axis[0] = n_frames
    return make_grid(cells_per_axis, batch.size)


def make_grid(grid_size: GridSize, size: tuple[int, ...]) -> Grid:
    """Return a grid of so many cells per axis, but never of more than one per pixel."""
    cells_per_axis = grid_size if isinstance(grid_size, Sequence) else [grid_size] * len(size)
    if len(cells_per_axis) != len(size):
        raise ValueError(f"grid_size {grid_size} needs one number, or one per axis of {size}.")
    shape = tuple(
        min(check_integer("grid_size", n_cells), n_pixels)
        for n_cells, n_pixels in zip(cells_per_axis, size, strict=True)
    )
    grid = Grid(shape, size)
    if grid.count < 2:
        raise ValueError(
            f"grid_size {grid_size} on an image of size {size} leaves one cell, and nothing to "
            "compare. Use a finer grid or a larger image."
        )
    return grid


def make_groups(feature_mask: Tensor, batch: Batch) -> list[Groups]:
    """Return the groups of a `feature_mask`: one set for all the examples, or one for each."""
    if not isinstance(feature_mask, Tensor) or feature_mask.is_floating_point():
        raise TypeError("feature_mask must be a tensor of integer group ids.")
    ids = channels_first(feature_mask, batch.axes)
    if not broadcasts_to(ids, batch.inputs):
        raise ValueError(
            f"feature_mask of shape {tuple(ids.shape)} does not broadcast to inputs of shape "
            f"{tuple(batch.inputs.shape)}. Pass (1, 1, H, W) for all examples, or (B, 1, H, W)."
        )
    missing_axes = (None,) * (batch.inputs.ndim - ids.ndim)
    ids = ids[missing_axes].expand(-1, -1, *batch.size)
    return [_numbered_groups(example_ids) for example_ids in ids]


def _numbered_groups(ids: Tensor) -> Groups:
    """Return the groups of one example, whatever numbers the user gave them."""
    distinct_ids, renumbered_ids, areas = ids.unique(return_inverse=True, return_counts=True)
    if len(distinct_ids) < 2:
        raise ValueError("feature_mask holds one group only. Give it at least two.")
    shrinkage = min(_MOST_COMPACT_VALUES / ids.numel(), 1)
    repeats = (areas.cpu() * shrinkage).ceil().long()
    return Groups(renumbered_ids, repeats)
