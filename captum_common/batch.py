"""A batch holds the user's inputs and baselines, checked and with their channels first.

This module is for images, volumes and signals. `packing.py` makes a batch of any other inputs.
"""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from .arguments import Baselines, Call, Inputs, Tensors, single, working_dtype
from .axes import Axes, channels_first, check_axes, check_channels_first, in_users_layout
from .maps import cell_sums, resize

_NEEDS_IMAGES = (
    "This needs one batch of images, (B, C, H, W), and was given {what}. MHE explains other "
    "inputs, and dis, pnn, deletion, insertion and relevance_gain score its result. Call {call}."
)
_CALL_FOR_TABLES = "captum_mhe.MHE(model, signed=True).attribute(rows)"
_CALL_FOR_TOKENS = (
    "captum_mhe.MHE(model).attribute(ids, baselines=pad_id), or captum_mhe.LayerMHE(model, "
    "embeddings).attribute(ids, reference_ids)"
)
_CALL_FOR_TUPLES = (
    "captum_mhe.MHE(model).attribute((first, second), baselines=(a, b)). Or explain the first "
    "tensor alone, with attribute(image, additional_forward_args=(other, ...))"
)


@dataclass(frozen=True)
class Batch:
    """A batch pairs each example with the baseline that replaces its hidden parts.

    Attributes:
        inputs: The examples, (B, C, *size).
        baselines: Their baselines, which broadcast to the same shape.
        axes: The layout in which the user gave them, and in which the model takes them.
    """

    # Images have pixels with neighbours, and can be blurred or filled with a colour.
    holds_images: ClassVar[bool] = True

    inputs: Tensor
    baselines: Tensor
    axes: Axes

    @classmethod
    def from_call(cls, call: Call, input_axes: Axes) -> "Batch":
        """Check the inputs and the baselines of a call, and bring their channels first."""
        axes = check_axes(input_axes)
        inputs = image_batch(call.inputs, axes)
        return cls(inputs, baseline_batch(call.baselines, inputs, axes), axes)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def examples(self) -> Tensor:
        """Return the numbers of the examples, from 0 to B - 1, on the CPU."""
        return torch.arange(len(self))

    @property
    def size(self) -> tuple[int, ...]:
        """Return the lengths of the spatial axes."""
        return tuple(self.inputs.shape[2:])

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    @property
    def dtype(self) -> torch.dtype:
        """Return the type of the masks and the maps, which is float32 or better."""
        return working_dtype(self.inputs)

    @property
    def is_continuous(self) -> bool:
        """Tell whether every part of the inputs can be blended, and so may have a gradient."""
        return True

    @property
    def footprint(self) -> Tensor:
        """Return a tensor like the inputs, by whose size the model's need for memory is judged."""
        return self.inputs

    def select(self, rows: slice | Tensor) -> "Batch":
        """Return the batch of some of the examples."""
        return replace(self, inputs=self.inputs[rows], baselines=self.baselines[rows])

    def for_rows(self, examples: Tensor) -> "Batch":
        """Return the inputs and baselines for a pass whose row i is a copy of `examples[i]`.

        If all the rows are of one example, the result has a single row, which broadcasts to them.
        """
        distinct = set(examples.tolist())
        if len(distinct) > 1:
            return self.select(examples)
        # This is the usual case, and a slice saves copying the example.
        example = distinct.pop()
        return self.select(slice(example, example + 1))

    def with_baselines(self, baselines: Tensor) -> "Batch":
        """Return the same inputs, with something else in the place of their hidden parts."""
        return replace(self, baselines=baselines)

    def blend(self, masks: Tensor) -> Tensor:
        """Return baseline + mask * (input - baseline), for masks of shape (n, 1 or C, *size).

        Boolean masks choose between the two, with no rounding.
        """
        if masks.dtype == torch.bool:
            return torch.where(masks.to(self.device), self.inputs, self.baselines)
        return torch.addcmul(self.baselines, masks.to(self.baselines), self.inputs - self.baselines)

    def in_users_layout(self, tensor: Tensor) -> Tensor:
        """Return a channels-first tensor in the layout that the user and the model have."""
        return in_users_layout(tensor, self.axes)

    def for_model(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Return altered inputs as the model's first arguments, in the type that it needs."""
        return (self.in_users_layout(rows.to(dtype)),)

    def as_inputs(self, rows: Tensor) -> Tensors:
        """Return altered inputs in the form in which the user gave the clean ones."""
        tensors = self.for_model(rows, self.inputs.dtype)
        return tensors if len(tensors) > 1 else tensors[0]

    def as_attribution(self, maps: Tensor) -> Tensors:
        """Return maps of the shape of `inputs` in the shape of the user's own inputs."""
        return self.in_users_layout(maps)

    def cell_shape(self, cells_per_axis: int) -> list[int]:
        """Return the shape of a coarse grid, on which a probe of the model draws its masks."""
        return [cells_per_axis] * len(self.size)

    def from_cells(self, cells: Tensor) -> Tensor:
        """Turn values on such a grid, (n, 1, *shape), into masks for `blend`."""
        return resize(cells, self.size)

    def cell_sums(self, values: Tensor, cells_per_axis: int) -> Tensor:
        """Sum values of shape (B, n, C, *size) within the cells of such a grid, (B, n, cells)."""
        cells = cell_sums(values.flatten(0, 1), cells_per_axis).sum(1)
        return cells.reshape(*values.shape[:2], -1)


def like_inputs(attribution: Tensors, inputs: Inputs) -> Inputs:
    """Return the attribution in a tuple if the inputs came in one, as Captum's wrappers expect."""
    needs_tuple = isinstance(inputs, tuple) and isinstance(attribution, Tensor)
    return cast(Inputs, (attribution,) if needs_tuple else attribution)


def refusal_as_images(inputs: Any) -> str | None:
    """Return a message for a table, token ids or several tensors, and None for anything else."""
    if isinstance(inputs, tuple) and len(inputs) > 1:
        return _NEEDS_IMAGES.format(what=f"a tuple of {len(inputs)}", call=_CALL_FOR_TUPLES)
    tensor = single(inputs, "inputs")
    if not isinstance(tensor, Tensor) or tensor.ndim != 2:
        return None
    shape = tuple(tensor.shape)
    if tensor.is_floating_point():
        return _NEEDS_IMAGES.format(what=f"a table of shape {shape}", call=_CALL_FOR_TABLES)
    return _NEEDS_IMAGES.format(what=f"token ids of shape {shape}", call=_CALL_FOR_TOKENS)


def image_batch(inputs: Any, axes: Axes = None) -> Tensor:
    """Check the inputs, and return them as one plain, detached, channels-first tensor."""
    if refusal := refusal_as_images(inputs):
        raise ValueError(refusal)
    images = single(inputs, "inputs")
    if not isinstance(images, Tensor):
        raise TypeError(
            f"inputs must be a tensor, not {type(images).__name__}. Pass the preprocessed batch "
            "that the model takes, such as (B, C, H, W). Several tensors go in a tuple."
        )
    if axes is not None and images.ndim != len(axes):
        raise ValueError(
            f"input_axes={axes!r} names {len(axes)} axes, but inputs have the shape "
            f"{tuple(images.shape)}. Name every axis, the batch first."
        )
    if images.ndim not in (3, 4, 5) or images.numel() == 0:
        raise ValueError(
            "inputs must be a non-empty batch of images (B, C, H, W) or volumes (B, C, D, H, W), "
            f"not of shape {tuple(images.shape)}. For MHE, one row of a table or one sentence "
            "needs a batch axis: inputs.unsqueeze(0)."
        )
    if axes is None:
        check_channels_first(tuple(images.shape))
    if not images.is_floating_point():
        raise TypeError(
            f"inputs must be floating point, not {images.dtype}. Convert and normalise them as "
            "the model expects, starting with inputs.float() / 255."
        )
    if not images.isfinite().all():
        raise ValueError("inputs hold NaN or infinite values. Check the preprocessing.")
    return channels_first(images.detach().as_subclass(Tensor), axes)


def baseline_batch(baselines: Baselines, images: Tensor, axes: Axes = None) -> Tensor:
    """Check the baselines, and return them as a view of the images' shape. None means zero."""
    value = single(baselines, "baselines")
    if value is None:
        value = 0.0
    if not isinstance(value, Tensor | Real):
        raise TypeError(f"baselines must be a number or a tensor, not {type(value).__name__}.")

    baseline = torch.as_tensor(value, dtype=working_dtype(images)).detach()
    if isinstance(value, Tensor):
        baseline = channels_first(baseline, axes)
        is_finite = bool(baseline.isfinite().all())
    else:
        is_finite = math.isfinite(value)
    if not is_finite:
        raise ValueError("baselines hold NaN or infinite values.")

    # A bare (C,) would silently broadcast along the width whenever the two sizes agree.
    is_bare_vector = baseline.ndim == 1 and len(baseline) > 1
    if is_bare_vector or not broadcasts_to(baseline, images):
        raise ValueError(
            f"baselines of shape {tuple(baseline.shape)} do not fit inputs of shape "
            f"{tuple(images.shape)}. Pass a number, one example, or one colour as (1, C, 1, 1)."
        )
    return baseline.to(images.device).expand(images.shape)


def broadcasts_to(tensor: Tensor, inputs: Tensor) -> bool:
    """Tell whether the tensor can be expanded to the shape of the inputs."""
    if tensor.ndim > inputs.ndim:
        return False
    aligned_lengths = zip(reversed(tensor.shape), reversed(inputs.shape), strict=False)
    return all(length in (1, full_length) for length, full_length in aligned_lengths)
