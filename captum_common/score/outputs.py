"""Finding the tensor of scores in whatever a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments import working_dtype

NO_HEAD = (
    "The model returns features, not class scores. Add a classifier head: load it with its "
    "classes (timm's num_classes, transformers' AutoModelForImageClassification), or wrap it as "
    "lambda x: head(model(x)). Or explain captum_faithful.Similarity(model, references)."
)
NOT_FINITE = (
    "The model returned NaN or infinite scores. Check its weights and the preprocessing, try "
    "float32, or pass baselines that it can handle."
)
_ELEMENTS_NAMED = 6
_BOXES = "The model returns boxes. Explain captum_faithful.Detections(model, image)."


def flat_columns(
    raw: Any, n_rows: int, shape: tuple[int, ...], lowest: float = -torch.inf
) -> Tensor:
    """(n_rows, columns), in float32 or better. `lowest` stands in for anything below it."""
    scores = score_rows(raw, n_rows)
    if scores.shape[1:] != shape:
        raise ValueError(
            f"The model returned scores of shape {tuple(scores.shape[1:])} per example after "
            f"{shape}. If a tensor in additional_forward_args is shared by all examples "
            "(text features, say), close over it instead: lambda x: model(x, text)."
        )
    return scores.flatten(1).to(working_dtype(scores)).clamp(min=lowest)


def score_rows(raw: Any, n_rows: int) -> Tensor:
    scores = unwrap(raw)
    if scores.ndim == 0 and n_rows == 1:  # the model called squeeze() on a single logit
        scores = scores[None]
    if scores.ndim == 1 and n_rows == 1:
        scores = scores[None]
    if scores.ndim == 0 or len(scores) != n_rows:
        raise ValueError(
            f"The model returned shape {tuple(scores.shape)} for a batch of {n_rows}. It must "
            "return one row per image; if it takes one image at a time, pass internal_batch_size=1."
        )
    if scores.is_quantized or scores.dtype in (torch.int8, torch.uint8):
        raise TypeError(
            f"The model returned {scores.dtype}. Dequantise its scores in a wrapper: "
            "model(x).dequantize(), or scale * (model(x).float() - zero_point)."
        )
    if not scores.is_floating_point():
        raise TypeError(f"The model returned {scores.dtype}. It must return scores, not labels.")
    if scores.shape[2:].numel() == 1:
        scores = scores.reshape(n_rows, -1)
    return scores


def field_of(raw: Any, name: str) -> Any:
    """Of a dict or an object; None if there is none."""
    return raw.get(name) if isinstance(raw, Mapping) else getattr(raw, name, None)


def unwrap(raw: Any) -> Tensor:
    """The scores in whatever the model returned."""
    if isinstance(raw, Tensor):
        return raw.as_subclass(Tensor) if type(raw) is not Tensor else raw
    if isinstance(raw, np.ndarray):
        return torch.from_numpy(raw.copy())
    first = raw[0] if isinstance(raw, list | tuple) and raw else raw
    if isinstance(first, Mapping) and ("boxes" in first or "pred_boxes" in first):
        raise ValueError(_BOXES)
    if (logits := field_of(raw, "logits")) is not None:
        return unwrap(logits)
    if hasattr(raw, "last_hidden_state"):
        raise ValueError(NO_HEAD)
    if isinstance(raw, tuple | list):
        return _only_candidate(raw)
    raise _unclear(raw, raw if isinstance(raw, Mapping) else {})


def _only_candidate(elements: Sequence[Any]) -> Tensor:
    """Return the one element that could be the scores. Position says nothing about which it is."""
    candidates = [*filter(_could_be_scores, elements)]
    # A list of vectors may hold one row per image.
    are_rows = isinstance(elements, list) and any(getattr(e, "ndim", 0) == 1 for e in elements)
    if len(candidates) == 1 and not are_rows:
        return unwrap(candidates[0])
    raise _unclear(elements, dict(enumerate(elements)))


def _unclear(raw: Any, elements: Mapping[Any, Any]) -> TypeError:
    """Offer every element that could be the scores, with its shape, and favour none."""
    offers = [
        f"lambda x: model(x)[{key!r}] for the {_described(element)}"
        for key, element in elements.items()
        if _could_be_scores(element)
    ]
    wrappers = ", or ".join(offers[:_ELEMENTS_NAMED]) or "lambda x: model(x)[...]"
    message = (
        f"Cannot tell the class scores in the model's output, a {type(raw).__name__}. Pick out the "
        f"part with one value for each class, with a wrapper in place of the model: {wrappers}."
    )
    if "out" in elements:
        message += " For a segmenter, use captum_faithful.Region(model, mask)."
    return TypeError(message)


def _described(element: Any) -> str:
    return f"shape {tuple(element.shape)}" if hasattr(element, "shape") else type(element).__name__


def _could_be_scores(element: Any) -> bool:
    """Tell scores from a loss, from labels, and from feature maps or attention maps."""
    if isinstance(element, Mapping | tuple | list):
        parts = element.values() if isinstance(element, Mapping) else element
        return any(map(_could_be_scores, parts))
    if isinstance(element, np.ndarray):
        return element.dtype.kind == "f" and 1 <= element.ndim <= 3
    if not (isinstance(element, Tensor) and element.is_floating_point() and element.ndim):
        return False
    return element.ndim <= 3 or element.shape[2:].numel() == 1
