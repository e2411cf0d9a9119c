"""What a model's output means. Softmax, sigmoid and log-odds are taken of it here and nowhere else.

Everything above this module sees only `Reading`s.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .arguments import working_dtype
from .checks import check_choice
from .notices import warn
from .outputs import score_rows, unwrap

Output = Literal["auto", "logits", "probabilities", "sigmoid"] | Callable[[Any], Any]

_NORMS = {"l1": 1.0, "l2": 2.0, "l4": 4.0, "linf": torch.inf}
DISTANCES = (*_NORMS, "dice", "target")
_LOWEST_LOGIT = -1e4  # stands in for the -inf of a masked class
_LOWEST_PROBABILITY = 1e-30
BLANK_TOLERANCE = 0.02
BLANK_PASSES = (
    "The bare baseline gets about the same confidence as the input, so every mask passes and dis "
    "says nothing. Try other baselines, or another target."
)


class Reading(NamedTuple):
    """What the model made of the target in some images. All the tensors have one shape."""

    log_odds: Tensor  # of the confidence; unlike that, they do not saturate
    distance: Tensor  # of the whole output from the clean image's
    native: Tensor  # on the model's own scale, for the methods that are defined on logits
    predicted: Tensor  # whether the target is what the model predicts

    @property
    def value(self) -> Tensor:
        """The confidence."""
        return self.log_odds.sigmoid()

    @property
    def log_value(self) -> Tensor:
        """Exact where the value underflows."""
        return logsigmoid(self.log_odds)

    @property
    def shortfall(self) -> Tensor:
        """1 - value, exact where the value rounds to 1."""
        return (-self.log_odds).sigmoid()

    def map(self, function: Callable[[Tensor], Tensor]) -> "Reading":
        return Reading(*map(function, self))

    def at(self, *index: Any) -> "Reading":
        return self.map(lambda part: part[index])

    def on_host(self) -> "Reading":
        """On the CPU, in float64."""
        return self.map(
            lambda part: part.cpu().double() if part.is_floating_point() else part.cpu()
        )


class Reader(NamedTuple):
    """A score that is bound to a batch: it turns a model's columns into readings."""

    score: "Classes"
    targets: Tensor  # (B,), or (B, k) for several per example
    distance: str
    clean: Tensor  # (B, classes), the log-odds of the clean images

    def __call__(self, columns: Tensor, examples: Tensor) -> Reading:
        """For rows that are altered copies of these examples. Gradients flow through."""
        log_odds, targets = self.score.log_odds(columns), self.targets[examples]
        chosen = targets.reshape(len(targets), -1)
        confidences = log_odds.detach().sigmoid(), self.clean[examples].sigmoid()
        apart = distance(self.distance, *confidences, chosen)
        own = log_odds.gather(1, chosen)
        predicted = log_odds.argmax(1, True) == chosen if self.score.exclusive else own > 0
        reading = Reading(own, apart[:, None].expand_as(own), columns.gather(1, chosen), predicted)
        return reading.map(lambda part: part.reshape(targets.shape))


@dataclass(frozen=True)
class Classes:
    """The score of a classifier: how its output is read, decided once on the clean input."""

    extract: Callable[[Any], Any]
    probabilities: bool  # or else logits
    exclusive: bool  # whether the classes compete, or each has a confidence of its own
    shape: tuple[int, ...]  # of one example's scores

    @property
    def class_shape(self) -> tuple[int, ...]:
        return (2,) if self.shape == (1,) else self.shape

    def bind(self, clean: Tensor, targets: Tensor, distance: str | None = None) -> Reader:
        """To the columns of a batch's clean images, and the classes to explain."""
        # Classes that do not compete have nothing to do with one another's confidence.
        distance = distance or ("l4" if self.exclusive else "target")
        return Reader(self, targets, distance, self.log_odds(clean.detach()))

    def columns(self, raw: Any, n_rows: int) -> Tensor:
        """(n_rows, classes), on the model's own scale, in float32 or better."""
        scores = score_rows(self.extract(raw), n_rows)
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
        scores = scores.clamp(min=_LOWEST_LOGIT)
        if self.shape == (1,):
            return torch.cat([1 - scores if self.probabilities else -scores, scores], dim=1)
        return scores

    def log_odds(self, columns: Tensor) -> Tensor:
        if self.probabilities:
            return _log_odds_of(columns)
        return _against_the_rest(columns) if self.exclusive and self.shape != (1,) else columns

    def restricted(self, raw: Any, kept: Tensor) -> Tensor:
        """The output of a model that knew only the classes where `kept` is true."""
        scores = unwrap(raw)
        if not self.probabilities:
            return scores + (~kept).to(scores) * _LOWEST_LOGIT
        scores = scores * kept
        return scores / scores.sum(1, keepdim=True) if self.exclusive else scores


def check_output(output: Any) -> Output:
    if not callable(output):
        check_choice("output", output, ("auto", "logits", "probabilities", "sigmoid"))
    return output


def choose_score(output: Output, raw: Any, n_rows: int) -> Classes:
    """Settle what `output` means for a model that returned `raw` on the clean input."""
    extract = output if callable(output) else _unchanged
    scores = score_rows(extract(raw), n_rows)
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
        return Classes(extract, probabilities=True, exclusive=distributions, shape=shape)
    return Classes(extract, probabilities=False, exclusive=output != "sigmoid", shape=shape)


def _unchanged(raw: Any) -> Any:
    return raw


def distance(name: str, masked: Tensor, clean: Tensor, targets: Tensor) -> Tensor:
    """(rows,) for confidences of shape (rows, classes) and targets of shape (rows, k)."""
    if name == "target":
        return (masked - clean).gather(1, targets).abs().amax(1)
    if name == "dice":  # 1 - 2 p.q / (p.p + q.q), in a form that is exactly 0 for p = q
        total = (masked.square() + clean.square()).sum(1).clamp(min=torch.finfo(clean.dtype).tiny)
        return (masked - clean).square().sum(1) / total
    return torch.linalg.vector_norm(masked - clean, _NORMS[name], dim=1)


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
