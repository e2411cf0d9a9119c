"""From whatever a model returns to the log-odds of every class.

Log-odds are the one currency of this library: `sigmoid` gives the confidence, `logsigmoid` its
logarithm, and unlike probabilities they do not saturate.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .arguments import working_dtype
from .checks import check_choice
from .notices import warn

Output = Literal["auto", "logits", "probabilities", "sigmoid"] | Callable[[Any], Any]

LOWEST_LOGIT = -1e4  # stands in for the -inf of a masked class
_LOWEST_PROBABILITY = 1e-30
NO_HEAD = (
    "The model returns features, not class scores. Add a classifier head: load it with its "
    "classes (timm's num_classes, transformers' AutoModelForImageClassification), or wrap it as "
    "lambda x: head(model(x))."
)


def check_output(output: Any) -> Output:
    if not callable(output):
        check_choice("output", output, ("auto", "logits", "probabilities", "sigmoid"))
    checked: Output = output
    return checked


@dataclass(frozen=True)
class OutputReader:
    """How to read one model's output, decided once on the clean input."""

    extract: Callable[[Any], Any]
    probabilities: bool  # or else logits
    exclusive: bool  # whether the classes compete, or each has a confidence of its own
    shape: tuple[int, ...]  # of one example's scores

    @property
    def class_shape(self) -> tuple[int, ...]:
        return (2,) if self.shape == (1,) else self.shape

    def log_odds(self, raw: Any, n_rows: int) -> Tensor:
        """(n_rows, classes), in float32 or better. Gradients flow through."""
        scores = self.scores(raw, n_rows)
        if self.probabilities:
            return _log_odds_of(scores)
        return _against_the_rest(scores) if self.exclusive and self.shape != (1,) else scores

    def scores(self, raw: Any, n_rows: int) -> Tensor:
        """The same columns on the model's own scale, for methods that are defined on logits."""
        scores = _scores(self.extract(raw), n_rows)
        if scores.shape[1:] != self.shape:
            raise ValueError(
                f"The model returned scores of shape {tuple(scores.shape[1:])} per example after "
                f"{self.shape}. If a tensor in additional_forward_args is shared by all examples "
                "(text features, say), close over it instead: lambda x: model(x, text)."
            )
        scores = scores.flatten(1).to(working_dtype(scores))
        if not (scores < torch.inf).all():
            raise ValueError(
                "The model returned NaN or infinite scores. Check its weights and the "
                "preprocessing, try float32, or pass baselines that it can handle."
            )
        scores = scores.clamp(min=LOWEST_LOGIT)
        if self.shape == (1,):
            return torch.cat([1 - scores if self.probabilities else -scores, scores], dim=1)
        return scores


def choose_reader(output: Output, raw: Any, n_rows: int) -> OutputReader:
    """Settle what `output` means for a model that returned `raw` on the clean input."""
    extract = output if callable(output) else _unchanged
    scores = _scores(extract(raw), n_rows)
    shape = tuple(scores.shape[1:])
    if len(shape) > 1 and output in ("auto", "logits"):
        raise ValueError(
            f"The model returns shape {tuple(scores.shape)}, not (batch, classes). For a "
            "segmentation model, pool over the region to explain: lambda x: model(x)[:, :, "
            "region].mean(-1), with a boolean (H, W) region. For a backbone, add a classifier head."
        )
    in_unit_range = bool(((scores >= 0) & (scores <= 1)).all())
    slack = max(1e-3, 2 * torch.finfo(scores.dtype).eps)
    totals = scores.flatten(1).float().sum(1)
    distributions = in_unit_range and shape != (1,) and bool(((totals - 1).abs() < slack).all())
    if output == "auto" and in_unit_range and not distributions:
        warn(
            "The model's outputs all lie in [0, 1], but are not distributions, so they are read "
            "as logits. Pass output='probabilities' if they are confidences, or output='logits'."
        )
    if callable(output) or output == "probabilities" or (output == "auto" and distributions):
        return OutputReader(extract, probabilities=True, exclusive=distributions, shape=shape)
    return OutputReader(extract, probabilities=False, exclusive=output != "sigmoid", shape=shape)


def _unchanged(raw: Any) -> Any:
    return raw


def _scores(raw: Any, n_rows: int) -> Tensor:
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


def _log_odds_of(probabilities: Tensor) -> Tensor:
    if not ((probabilities > -1e-3) & (probabilities < 1.01)).all():
        raise ValueError(
            "The model's outputs are read as confidences, but lie outside [0, 1]. Pass "
            "output='logits' or output='sigmoid' (--scores, for a command) if they are logits."
        )
    log_p = probabilities.clamp(min=_LOWEST_PROBABILITY).log()
    alone = log_p - (1 - probabilities).clamp(min=torch.finfo(log_p.dtype).eps / 2).log()
    # Where a row sums to 1, the other columns still know a 1 - p that has rounded to zero.
    sums_to_one = (probabilities.sum(1, keepdim=True) - 1).abs() < 1e-5
    return torch.where(sums_to_one, _against_the_rest(log_p), alone)


def _against_the_rest(logits: Tensor) -> Tensor:
    """log(p / (1 - p)) of a softmax, exact even where p rounds to 1."""
    is_top = torch.zeros_like(logits, dtype=torch.bool).scatter(1, logits.argmax(1, True), True)
    others = logits.masked_fill(is_top, -torch.inf)
    log_p = others - logits.logsumexp(1, keepdim=True)  # at most log(1/2), so log1p is safe
    top = logits - others.logsumexp(1, keepdim=True)
    return torch.where(is_top, top, log_p - torch.log1p(-log_p.exp()))
