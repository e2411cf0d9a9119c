"""Finding the tensor of scores in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

NO_HEAD = (
    "The model returns features, not class scores. Add a classifier head: load it with its "
    "classes (timm's num_classes, transformers' AutoModelForImageClassification), or wrap it as "
    "lambda x: head(model(x))."
)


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
    if not scores.is_floating_point():
        raise TypeError(f"The model returned {scores.dtype}. It must return scores, not labels.")
    if scores.shape[2:].numel() == 1:
        scores = scores.reshape(n_rows, -1)
    return scores


def unwrap(raw: Any) -> Tensor:
    """The scores in whatever the model returned."""
    if isinstance(raw, Tensor):
        return raw
    if isinstance(raw, np.ndarray):
        return torch.from_numpy(raw.copy())
    logits = raw.get("logits") if isinstance(raw, Mapping) else getattr(raw, "logits", None)
    if logits is not None:
        return unwrap(logits)
    if hasattr(raw, "last_hidden_state"):
        raise ValueError(NO_HEAD)
    # (logits, aux); but a list of vectors is more likely one row per image
    ranks = (1, 2) if isinstance(raw, tuple) else (2,)
    if isinstance(raw, tuple | list) and raw and getattr(raw[0], "ndim", 0) in ranks:
        return unwrap(raw[0])
    keys = list(raw) if isinstance(raw, Mapping) else []
    raise TypeError(
        f"Cannot tell the class scores in the model's output, a {type(raw).__name__}"
        f"{f' with the keys {keys}' if keys else ''}. Pick them out with a wrapper, such as "
        f"lambda x: model(x)[{keys[0] if keys else 0!r}]."
    )
