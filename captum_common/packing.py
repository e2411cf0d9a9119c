"""This module packs tables, token ids and tuples into one tensor, and unpacks them for the model.

Every example becomes a single row of numbers, with a *segment* for each of the user's tensors. All
the code that runs a model on altered inputs can then treat these inputs as it treats an image.

A *place* is the smallest thing that is hidden unless the user groups things differently: a column
of a table, a token, a step of a signal, or a cell of an image. A place is *active* in an example if
it differs from the baseline there. Hiding any other, such as padding, would change nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from .arguments import Baselines, Call, Tensors, as_tuple, single, working_dtype
from .axes import Axes, InputAxes, check_axes, in_users_layout
from .batch import Batch, baseline_batch, broadcasts_to, image_batch, refusal_as_images
from .features import GridSize, make_grid

# A model turns each token into an embedding, and this is the width of BERT's and GPT-2's.
_VALUES_PER_TOKEN = 768
# These are the default cells per axis of an image and of a volume, which both get 64 cells.
_CELLS_PER_AXIS = {2: 8, 3: 4}
# The probes of a model hide places in this many groups, as they hide an image in so many cells.
_N_PROBE_CELLS = 64
# A mask keeps a token if its value is at least this.
KEPT_FROM = 0.5

_NO_REFERENCE = (
    "{name} holds integers, which are taken for token ids, and ids have no default baseline. Pass "
    "the id that stands for a hidden token, such as baselines=tokenizer.pad_token_id, or a tensor "
    "of reference ids. If they are measurements, convert them with .float()."
)


@dataclass(frozen=True, eq=False)
class Segment:
    """A segment describes one of the user's tensors.

    Attributes:
        shape: The shape of one example, in the user's layout.
        dtype: The tensor's type.
        axes: Its layout, if it has channels.
        vocabulary: For integers, the distinct values in the inputs and their baselines. The packed
            rows hold indices into it, since a float could not hold a large id exactly.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: Axes = None
    vocabulary: Tensor | None = None

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @property
    def channel_axis(self) -> int | None:
        """Return the axis of one example that holds the channels, or None for a table or ids."""
        if len(self.shape) < 2:
            return None
        return 0 if self.axes is None else self.axes.index("C") - 1

    @property
    def n_channels(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    def places(self, grid_size: GridSize | None) -> Tensor:
        """Return the number of the place that each value belongs to, (length,), on the CPU."""
        if self.channel_axis is None:
            return torch.arange(self.length)
        size = self.shape[: self.channel_axis] + self.shape[self.channel_axis + 1 :]
        if grid_size is not None:
            grid_shape = make_grid(grid_size, size).shape
        else:
            grid_shape = tuple(min(_CELLS_PER_AXIS.get(len(size), each), each) for each in size)
        cells = torch.arange(math.prod(grid_shape)).view(grid_shape)
        for axis, (n_cells, n_values) in enumerate(zip(grid_shape, size, strict=True)):
            cells = cells.index_select(axis, torch.arange(n_values) * n_cells // n_values)
        return cells.unsqueeze(self.channel_axis).expand(self.shape).flatten()

    def restored(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Return this segment's values as the model takes them. `dtype` is the runner's."""
        if self.vocabulary is not None:
            # The examination of a model drives its inputs far out of their range.
            return self.vocabulary[rows.round().long().clamp(0, len(self.vocabulary) - 1)]
        # The runner asks for a type below float32 only if the model's weights need it.
        return rows.to(dtype if dtype.itemsize < torch.float32.itemsize else self.dtype)


@dataclass(frozen=True)
class PackedBatch(Batch):
    """This batch holds every example's tensors side by side, as (B, 1, values)."""

    holds_images: ClassVar[bool] = False

    segments: tuple[Segment, ...]

    @property
    def is_continuous(self) -> bool:
        return all(segment.vocabulary is None for segment in self.segments)

    @property
    def footprint(self) -> Tensor:
        n_values = 0
        for segment in self.segments:
            n_values += segment.length * (1 if segment.vocabulary is None else _VALUES_PER_TOKEN)
        return self.inputs.new_empty(()).expand(len(self), n_values)

    def blend(self, masks: Tensor) -> Tensor:
        """Blend as any batch does, except that a token is kept or hidden whole."""
        if masks.dtype == torch.bool or self.is_continuous:
            return super().blend(masks)
        masks = masks.to(self.baselines)
        is_token = torch.cat(
            [torch.full([each.length], each.vocabulary is not None) for each in self.segments]
        )
        whole_masks = (masks >= KEPT_FROM).to(masks)
        return super().blend(torch.where(is_token.to(self.device), whole_masks, masks))

    def for_model(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        pairs = zip(self.segments, self._split(rows), strict=True)
        return tuple(segment.restored(values, dtype) for segment, values in pairs)

    def as_attribution(self, maps: Tensor) -> Tensors:
        tensors = self._split(maps)
        return tensors if len(tensors) > 1 else tensors[0]

    def places(self, grid_size: GridSize | None = None) -> Tensor:
        """Return the place of each value, (values,), numbered through all the segments."""
        places = []
        n_earlier_places = 0
        for segment in self.segments:
            places.append(n_earlier_places + segment.places(grid_size))
            n_earlier_places = int(places[-1].max()) + 1
        return torch.cat(places)

    def active_groups(self, ids: Tensor, n_groups: int) -> Tensor:
        """Tell for each example which groups differ from its baseline, (B, n_groups).

        `ids` holds the group of each value, as (values,) or (B, values).
        """
        differs = (self.inputs != self.baselines)[:, 0].float()
        counts = differs.new_zeros(len(self), n_groups)
        return counts.scatter_add_(1, ids.to(self.device).expand_as(differs), differs) > 0

    def cell_shape(self, cells_per_axis: int) -> list[int]:
        return [_N_PROBE_CELLS]

    def from_cells(self, cells: Tensor) -> Tensor:
        return cells.to(self.device).take_along_dim(self._cell_of_each_value[:, None], 2)

    def cell_sums(self, values: Tensor, cells_per_axis: int) -> Tensor:
        values = values.flatten(2)
        indices = self._cell_of_each_value[:, None].expand_as(values)
        return values.new_zeros(*values.shape[:2], _N_PROBE_CELLS).scatter_add_(2, indices, values)

    @cached_property
    def _cell_of_each_value(self) -> Tensor:
        """Deal the active places out to the cells in turn, so that padding has no influence."""
        places = self.places()
        is_active = self.active_groups(places, int(places.max()) + 1)
        return (is_active.cumsum(1) % _N_PROBE_CELLS)[:, places.to(self.device)]

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        pieces = rows[:, 0].split([segment.length for segment in self.segments], dim=1)
        # These are copies, since a model may write into one input while autograd needs another.
        return tuple(
            piece.reshape(len(rows), *segment.shape).clone(memory_format=torch.contiguous_format)
            for segment, piece in zip(self.segments, pieces, strict=True)
        )


def any_batch(call: Call, input_axes: InputAxes) -> Batch:
    """Return the batch of a call whose inputs may be images, a table, token ids or a tuple."""
    if refusal_as_images(call.inputs):
        return pack(call.inputs, call.baselines, input_axes)
    return Batch.from_call(call, single(input_axes, "input_axes"))


def pack(inputs: Tensors, baselines: Baselines, input_axes: InputAxes) -> PackedBatch:
    """Check some inputs and their baselines, and pack them."""
    tensors = as_tuple(inputs)
    each_baseline = one_for_each(baselines, "baselines", len(tensors))
    each_axes = one_for_each(input_axes, "input_axes", len(tensors))
    segments = []
    pairs = []
    for number, tensor in enumerate(tensors):
        name = f"inputs[{number}]" if len(tensors) > 1 else "inputs"
        segment, pair = _packed_pair(tensor, each_baseline[number], each_axes[number], name)
        segments.append(segment)
        pairs.append(pair.flatten(2) if pair.ndim > 2 else pair[..., None])

    if len({(len(tensor), tensor.device) for tensor in tensors}) > 1:
        described = ", ".join(f"{len(tensor)} on {tensor.device}" for tensor in tensors)
        raise ValueError(
            f"The tensors of inputs must hold the same examples on one device, but hold "
            f"{described}. Pass what all the examples share in additional_forward_args."
        )
    packed_inputs, packed_baselines = torch.cat(pairs, 2)[:, :, None]
    return PackedBatch(packed_inputs, packed_baselines, None, tuple(segments))


def one_for_each(option: Any, name: str, n_tensors: int) -> Sequence[Any]:
    """Return an option's value for each tensor of the inputs. None stands for all of them."""
    values = (None,) * n_tensors if option is None else as_tuple(option)
    if len(values) != n_tensors:
        raise ValueError(
            f"{name} must be a tuple with an entry for each of the {n_tensors} tensors of inputs, "
            f"but has {len(values)}."
        )
    return values


def _packed_pair(tensor: Any, baseline: Any, axes: Axes, name: str) -> tuple[Segment, Tensor]:
    """Return a tensor's segment, and its values stacked on those of its baseline."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{name} must be a tensor, not {type(tensor).__name__}. Pass whatever is not to be "
            "explained in additional_forward_args."
        )
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise ValueError(f"{name} must be a non-empty batch, not of shape {tuple(tensor.shape)}.")
    tensor = tensor.detach().as_subclass(Tensor)
    shape = tuple(tensor.shape[1:])
    if not tensor.is_floating_point() and tensor.ndim <= 2:
        pair = torch.stack([tensor, _reference_ids(tensor, baseline, name)])
        vocabulary, indices = pair.unique(return_inverse=True)
        return Segment(shape, tensor.dtype, vocabulary=vocabulary), indices.float()

    if tensor.ndim <= 2 and axes is None:
        baselines = _baseline_rows(tensor, baseline, name)
    else:
        axes = check_axes(axes)
        baselines = in_users_layout(baseline_batch(baseline, image_batch(tensor, axes), axes), axes)
    return Segment(shape, tensor.dtype, axes), torch.stack([tensor.to(baselines), baselines])


def _reference_ids(ids: Tensor, baseline: Any, name: str) -> Tensor:
    if baseline is None:
        raise ValueError(_NO_REFERENCE.format(name=name))
    reference = _expanded(baseline, ids, name)
    if (reference != reference.to(ids.dtype)).any():
        raise ValueError(f"{name} holds ids of type {ids.dtype}, so its baseline must be ids too.")
    return reference.to(ids.dtype)


def _baseline_rows(table: Tensor, baseline: Any, name: str) -> Tensor:
    if isinstance(baseline, Real | None):
        baseline = torch.tensor(baseline or 0, dtype=table.dtype)
    # The baseline is rounded as the table is, so that a value which equals it is seen to do so.
    baselines = _expanded(baseline, table, name).to(table.dtype)
    if not (table.isfinite().all() and baselines.isfinite().all()):
        raise ValueError(
            f"{name} or its baseline holds NaN or infinite values. Fill in what is missing, as "
            "for the model's training."
        )
    return baselines.to(working_dtype(table))


def _expanded(baseline: Any, tensor: Tensor, name: str) -> Tensor:
    if not isinstance(baseline, Tensor | Real):
        raise TypeError(f"baselines must be a number or a tensor, not {type(baseline).__name__}.")
    baselines = torch.as_tensor(baseline).detach()
    if not broadcasts_to(baselines, tensor):
        raise ValueError(
            f"baselines of shape {tuple(baselines.shape)} do not fit {name} of shape "
            f"{tuple(tensor.shape)}. Pass a number, one row, or a row for each example."
        )
    return baselines.to(tensor.device).expand_as(tensor)
