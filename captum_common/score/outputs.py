"""This module finds the tensor of scores in whatever a model returns, or says why it cannot."""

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
_BOXES = "The model returns boxes. Explain captum_faithful.Detections(model, image)."
# An error offers at most this many of an output's elements as the possible scores.
_MOST_OFFERS = 6


def flat_columns(
    raw: Any, n_rows: int, shape: tuple[int, ...], lowest: float = -torch.inf
) -> Tensor:
    """Return the scores as (n_rows, columns), in float32 or better, and no lower than `lowest`.

    `shape` is the shape of one example's scores in the first pass. Any other shape is refused.
    """
    scores = score_rows(raw, n_rows)
    if scores.shape[1:] != shape:
        raise ValueError(
            f"The model returned scores of shape {tuple(scores.shape[1:])} per example after "
            f"{shape}. If a tensor in additional_forward_args is shared by all examples "
            "(text features, say), close over it instead: lambda x: model(x, text)."
        )
    return scores.flatten(1).to(working_dtype(scores)).clamp(min=lowest)


def score_rows(raw: Any, n_rows: int) -> Tensor:
    """Return the scores with one row per input, or refuse an output that has no such rows."""
    scores = unwrap(raw)
    if n_rows == 1:
        # A model that ends in squeeze() loses the batch axis when it is given a single input.
        scores = torch.atleast_2d(scores)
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
        # This covers (n,) for a single score, and (n, classes, 1, 1) from a convolutional head.
        scores = scores.reshape(n_rows, -1)
    return scores


def field_of(raw: Any, name: str) -> Any:
    """Return a dict's entry or an object's attribute of this name, or None if it has none."""
    return raw.get(name) if isinstance(raw, Mapping) else getattr(raw, name, None)


def unwrap(raw: Any) -> Tensor:
    """Return the scores in a model's raw output, as a plain tensor."""
    if isinstance(raw, Tensor):
        return raw if type(raw) is Tensor else raw.as_subclass(Tensor)
    if isinstance(raw, np.ndarray):
        return torch.from_numpy(raw.copy())
    if _holds_boxes(raw):
        raise ValueError(_BOXES)
    logits = field_of(raw, "logits")
    if logits is not None:
        return unwrap(logits)
    if hasattr(raw, "last_hidden_state"):
        raise ValueError(NO_HEAD)
    if isinstance(raw, tuple | list):
        return _only_candidate(raw)
    raise _unclear_output_error(raw, raw if isinstance(raw, Mapping) else {})


def _holds_boxes(raw: Any) -> bool:
    """Tell whether this is a detector's output: a dict with boxes, or one such dict per image."""
    if isinstance(raw, list | tuple) and raw:
        raw = raw[0]
    return isinstance(raw, Mapping) and ("boxes" in raw or "pred_boxes" in raw)


def _only_candidate(elements: Sequence[Any]) -> Tensor:
    """Return the one element that could be the scores, wherever it stands, or raise an error."""
    candidates = [element for element in elements if _could_be_scores(element)]
    # A list of vectors may hold one row per image, and then no single element is the scores.
    has_vectors = any(getattr(element, "ndim", 0) == 1 for element in elements)
    may_be_rows = isinstance(elements, list) and has_vectors
    if len(candidates) == 1 and not may_be_rows:
        return unwrap(candidates[0])
    raise _unclear_output_error(elements, dict(enumerate(elements)))


def _unclear_output_error(raw: Any, elements: Mapping[Any, Any]) -> TypeError:
    """Return an error that offers every element that could be the scores, and favours none."""
    offers = [
        f"lambda x: model(x)[{key!r}] for the {_described(element)}"
        for key, element in elements.items()
        if _could_be_scores(element)
    ]
    wrappers = ", or ".join(offers[:_MOST_OFFERS]) or "lambda x: model(x)[...]"
    message = (
        f"Cannot tell the class scores in the model's output, a {type(raw).__name__}. Pick out the "
        f"part with one value for each class, with a wrapper in place of the model: {wrappers}."
    )
    if "out" in elements:  # This is the key under which torchvision's segmenters answer.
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
    if not isinstance(element, Tensor) or not element.is_floating_point():
        return False
    is_pooled_map = element.ndim > 3 and element.shape[2:].numel() == 1
    return 1 <= element.ndim <= 3 or is_pooled_map
