"""Items are the features of a table, a text or a tuple. Unlike a grid's, they have no neighbours.

An item is one active place of a `PackedBatch` (see `packing.py`), or a group of `feature_mask` that
differs from the baseline. So each example has its own items, and padding is never among them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .arguments import FeatureMask, Tensors, as_tuple
from .batch import Batch, broadcasts_to
from .features import Features, GridSize
from .maps import Sign, soft_map
from .packing import PackedBatch, Segment, one_for_each


@dataclass(frozen=True, eq=False)
class Items(Features):
    """These are the items of one example, or of several that have the same.

    A compact map is simply the vector, as (n, 1, count).

    Attributes:
        ids: The item of each packed value, (values,). It is `n_items` for a value in no item.
        n_items: The number of items.
        shares: The share of its item's effect that each packed value is credited with, (values,).
    """

    ids: Tensor
    n_items: int
    shares: Tensor

    @property
    def count(self) -> int:
        return self.n_items

    def compact_maps(self, vectors: Tensor) -> Tensor:
        return vectors[:, None]

    def full_maps(self, compact_maps: Tensor) -> Tensor:
        # A constant map may come as a single value, so it is expanded first.
        vectors = compact_maps.flatten(1).expand(-1, self.count)
        # Autograd keeps the indices, which it cannot do if they were made in inference mode.
        ids = self.ids.to(vectors.device, copy=vectors.requires_grad)
        return pad(vectors, (0, 1)).index_select(1, ids)[:, None]

    def contributions(self, full_maps: Tensor, batch: Batch) -> Tensors:
        return self.attribution(full_maps * self.shares.to(full_maps), batch)

    def areas(self, full_maps: Tensor) -> Tensor:
        ids = self.ids.to(full_maps.device).expand(len(full_maps), -1)
        vectors = full_maps.new_zeros(len(full_maps), self.count + 1)
        return vectors.scatter(1, ids, full_maps[:, 0])[:, :-1].mean(1)


def make_items(
    batch: PackedBatch, grid_size: GridSize | None, feature_mask: FeatureMask
) -> list[Items]:
    """Return the items of each example. Neighbours with the same items get the same object."""
    masks = one_for_each(feature_mask, "feature_mask", len(batch.segments))
    pairs = list(zip(batch.segments, masks, strict=True))
    has_grid = any(segment.channel_axis is not None and mask is None for segment, mask in pairs)
    if grid_size is not None and not has_grid:
        raise ValueError(
            "grid_size divides images and signals into cells, and has nothing to divide here. "
            "Leave it out, and join columns or tokens with feature_mask."
        )

    groups, n_groups = _groups(batch, grid_size, masks)
    is_active = batch.active_groups(groups, n_groups).cpu()
    # An example that equals its baseline gets one empty item, and later a `NoSignalWarning`.
    counts = is_active.sum(1, keepdim=True).clamp(min=1)
    item_of_group = torch.where(is_active, is_active.cumsum(1) - 1, counts)
    shares = torch.cat([_shares(segment, grid_size, mask) for segment, mask in pairs])

    items: list[Items] = []
    for ids, count in zip(item_of_group.take_along_dim(groups, 1), counts, strict=True):
        is_like_previous = items and count == items[-1].count and ids.equal(items[-1].ids)
        items.append(items[-1] if is_like_previous else Items(ids, int(count), shares))
    return items


class Places:
    """This reads any method's attributions for a packed batch, as one value per place.

    Attributes:
        features: All the places, whether they are active or not.
        is_active: For each example, whether each place is active, (B, places).
        is_mask: For each example, whether its attributions are a mask such as MHE's, (B,).
        values: The sum of the attributions in each place, (B, places). A mask is not summed, since
            it holds a place's value in each of its entries. A place that is not active repeats an
            active one, so that it leaves the range of the values as it is.
    """

    def __init__(self, batch: PackedBatch, attributions: Any) -> None:
        ids = batch.places()
        self.features = Items(ids, int(ids.max()) + 1, shares=torch.ones(()))
        self.is_active = batch.active_groups(ids, self.features.count)
        self._batch = batch

        tensors = one_for_each(as_tuple(attributions), "attributions", len(batch.segments))
        # An entry is a packed value's attributions, of which a token has one per embedding channel.
        totals, lowest, highest = torch.cat(list(map(self._packed, batch.segments, tensors)), 2)
        if not totals.isfinite().all():
            raise ValueError(
                "attributions hold NaN or infinite values. Check the method behind them."
            )

        low = self._reduced(lowest, "amin")
        high = self._reduced(highest, "amax")
        self.is_mask = (low == high).all(1) & (low.amin(1) >= 0) & (high.amax(1) == 1)
        values = torch.where(self.is_mask[:, None], high, self._reduced(totals, "sum"))
        first_active = self.is_active.float().argmax(1, keepdim=True)
        self.values = torch.where(self.is_active, values, values.gather(1, first_active))

    def _packed(self, segment: Segment, attribution: Any) -> Tensor:
        """Return the sum, the minimum and the maximum of each value's entry, (3, B, length)."""
        batch = self._batch
        tensor = torch.as_tensor(attribution).detach().to(batch.dtype).to(batch.device)
        shape = (len(batch), *segment.shape)
        is_of_embeddings = segment.vocabulary is not None and tensor.shape[:-1] == shape
        if tensor.shape != shape and not is_of_embeddings:
            raise ValueError(
                f"attributions must have the inputs' shape {shape}, not {tuple(tensor.shape)}."
            )
        entries = tensor.reshape(len(batch), segment.length, -1)
        return torch.stack([entries.sum(2), entries.amin(2), entries.amax(2)])

    def _reduced(self, values: Tensor, reduction: str) -> Tensor:
        ids = self.features.ids.to(values.device).expand_as(values)
        empty = values.new_zeros(self.is_active.shape)
        return empty.scatter_reduce(1, ids, values, reduction, include_self=False)


def _groups(batch: PackedBatch, grid_size: GridSize | None, masks: Any) -> tuple[Tensor, int]:
    """Return the group of each value, (1 or B, values), and the number of groups.

    As in Captum, an id stands for the same group in every tensor's mask. A tensor without a mask
    gets groups of its own, one for each place.
    """
    given_ids = {
        number: _mask_ids(mask, segment, len(batch))
        for number, (segment, mask) in enumerate(zip(batch.segments, masks, strict=True))
        if mask is not None
    }
    first_free_id = max((int(ids.max()) + 1 for ids in given_ids.values()), default=0)
    places = first_free_id + batch.places(grid_size)
    places_by_segment = places[None].split([segment.length for segment in batch.segments], dim=1)
    ids = [given_ids.get(number, own) for number, own in enumerate(places_by_segment)]
    n_rows = max(map(len, ids))
    all_ids = torch.cat([each.expand(n_rows, -1) for each in ids], 1)
    distinct_ids, groups = all_ids.unique(return_inverse=True)
    return groups, len(distinct_ids)


def _mask_ids(mask: Any, segment: Segment, n_examples: int) -> Tensor:
    """Check one tensor's `feature_mask`, and return it as (1 or B, length), on the CPU."""
    if not isinstance(mask, Tensor) or mask.is_floating_point():
        raise TypeError("feature_mask must be a tensor of integer group ids.")
    shape = (n_examples, *segment.shape)
    mask = mask.cpu().long()
    if segment.axes == "BTC" and mask.ndim == 2:
        # The mask has the shape of the token ids, and holds for all of a token's channels.
        mask = mask[..., None]
    if not broadcasts_to(mask, torch.empty(shape, device="meta")):
        raise ValueError(
            f"feature_mask of shape {tuple(mask.shape)} does not broadcast to the shape {shape}. "
            "Pass one row for all the examples, or a row for each."
        )
    n_rows = len(mask) if mask.ndim == len(shape) else 1
    return mask.expand(n_rows, *segment.shape).reshape(n_rows, -1)


def _shares(segment: Segment, grid_size: GridSize | None, mask: Tensor | None) -> Tensor:
    """Return the share of its item's effect that each value gets, (length,).

    The values of a place add up to its effect, as Integrated Gradients' would. A group of
    `feature_mask` repeats its effect at each of its positions, as in Captum's other methods.
    """
    if mask is not None:
        return torch.full([segment.length], 1 / segment.n_channels, dtype=torch.float64)
    places = segment.places(grid_size)
    return 1 / places.bincount()[places].double()


def scaled_to_peak(values: Tensor) -> Tensor:
    """Divide values, (..., items), by the largest in size, so that zero stays zero."""
    peaks = values.abs().amax(-1, keepdim=True)
    return values / peaks.clamp(min=torch.finfo(values.dtype).tiny)


def soft_vectors(values: Tensor, sign: Sign) -> Tensor:
    """Do as `soft_map` does, except that the weakest item is not hidden just for being weakest."""
    if sign == "positive":
        return scaled_to_peak(values.relu())
    if sign == "absolute":
        return scaled_to_peak(values.abs())
    return soft_map(values, sign)
