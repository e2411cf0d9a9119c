"""What a model's output means. Softmax, sigmoid and log-odds are taken of it here and nowhere else.

Everything above this module sees only `Reading`s.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from .checks import check_choice
from .distances import distance
from .notices import warn
from .outputs import NOT_FINITE, flat_columns, score_rows, unwrap
from .readings import Reading
from .values import Values

Kind = Literal["auto", "logits", "probabilities", "sigmoid", "value", "similarity"]
Output = Kind | Callable[[Any], Any]
VALUE_KINDS = ("value", "similarity")

_SATURATED = 20.0  # no trained classifier's one logit gets this far
_LOWEST_LOGIT = -1e4  # stands in for the -inf of a masked class
_LOWEST_PROBABILITY = 1e-30
_NO_CONFIDENCES = (
    "The model's outputs are read as confidences, but lie outside [0, 1]. Pass output='logits' or "
    "output='sigmoid' (--scores, for a command) if they are logits."
)
BLANK_TOLERANCE = 0.02
BLANK_PASSES = (
    "The bare baseline gets about the same confidence as the input: the model would say this "
    "without any image. So there is little or no signal, every mask passes and dis says nothing. "
    "Try other baselines, or another target."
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

    @property
    def unit(self) -> Tensor:
        """In which a confidence's changes are judged."""
        return torch.ones_like(self.targets)

    def of(self, rows: slice) -> "Reader":
        return self._replace(targets=self.targets[rows], clean=self.clean[rows])


@dataclass(frozen=True)
class Classes:
    """The score of a classifier: how its output is read, decided once on the clean input."""

    extract: Callable[[Any], Any]
    probabilities: bool  # or else logits
    exclusive: bool  # whether the classes compete, or each has a confidence of its own
    shape: tuple[int, ...]  # of one example's scores

    @property
    def class_shape(self) -> tuple[int, ...]:
        return (2,) if self.is_binary else self.shape

    @property
    def is_binary(self) -> bool:
        """Whether one column stands for two classes."""
        return self.shape == (1,)

    @property
    def description(self) -> str:
        kind = "probabilities" if self.probabilities else "logits"
        return kind if self.exclusive else f"{kind} of independent classes"

    def default_targets(self, clean: Tensor) -> Tensor:
        return self.log_odds(clean).argmax(1)

    def every_column(self, clean: Tensor) -> Reading:
        classes = torch.arange(clean.shape[1], device=clean.device).expand_as(clean)
        return self.bind(clean, classes)(clean, torch.arange(len(clean)))

    def comparable(self, columns: Tensor) -> Tensor:
        """Columns whose differences are those of the logits."""
        if self.probabilities and self.exclusive:
            return columns.clamp(min=_LOWEST_PROBABILITY).log()
        return self.log_odds(columns) if self.probabilities else columns

    def bind(self, clean: Tensor, targets: Tensor, distance: str | None = None) -> Reader:
        """To the columns of a batch's clean images, and the classes to explain."""
        # Classes that do not compete have nothing to do with one another's confidence.
        distance = distance or ("l4" if self.exclusive else "target")
        return Reader(self, targets, distance, self.log_odds(clean.detach()))

    def columns(self, raw: Any, n_rows: int) -> Tensor:
        """(n_rows, classes), on the model's own scale, in float32 or better."""
        scores = flat_columns(self.extract(raw), n_rows, self.shape, _LOWEST_LOGIT)
        if self.is_binary:
            return torch.cat([1 - scores if self.probabilities else -scores, scores], dim=1)
        return scores

    def requirements(self, columns: Tensor) -> dict[str, Tensor]:
        """By the error for columns that fail them."""
        required = {NOT_FINITE: columns.isfinite().all()}
        if self.probabilities:
            required[_NO_CONFIDENCES] = ((columns > -1e-3) & (columns < 1.01)).all()
        return required

    def log_odds(self, columns: Tensor) -> Tensor:
        if self.probabilities:
            return _log_odds_of(columns)
        return _against_the_rest(columns) if self.exclusive and not self.is_binary else columns

    def restricted(self, raw: Any, kept: Tensor) -> Tensor:
        """The output of a model that knew only the classes where `kept` is true."""
        scores = unwrap(raw)
        if not self.probabilities:
            return scores + (~kept).to(scores) * _LOWEST_LOGIT
        scores = scores * kept
        return scores / scores.sum(1, keepdim=True) if self.exclusive else scores


Score = Classes | Values


def declared_output(model: Any) -> Any:
    """What a task or a Hugging Face classifier says that it returns, or else "auto"."""
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    kinds = {"multi_label_classification": "sigmoid", "regression": "value"}
    return getattr(model, "output_kind", kinds.get(str(problem), "auto"))


def check_output(output: Any) -> Output:
    if not callable(output):
        check_choice("output", output, get_args(Kind))
    return output


def choose_score(output: Output, raw: Any, n_rows: int, model: Any = None) -> Score:
    """Settle what `output` means for a model that returned `raw` on the clean input."""
    extract = output if callable(output) else _unchanged
    scores = score_rows(extract(raw), n_rows)
    shape = tuple(scores.shape[1:])
    if output in VALUE_KINDS:
        return Values(output == "value", shape)
    if len(shape) > 1 and output in ("auto", "logits"):
        raise ValueError(
            f"The model returns shape {tuple(scores.shape)}, not (batch, classes). For a "
            "segmentation model, explain captum_faithful.Region(model, mask). For a backbone, add "
            "a classifier head, or explain Similarity(model, references)."
        )
    seen = scores.detach().flatten(1).cpu().double().numpy()
    in_unit_range = bool(((seen >= 0) & (seen <= 1)).all())
    slack = max(1e-3, 2 * torch.finfo(scores.dtype).eps)
    distributions = in_unit_range and shape != (1,) and bool((abs(seen.sum(1) - 1) < slack).all())
    if output == "auto" and not distributions and (doubt := _doubt(seen, in_unit_range, model)):
        warn(doubt)
    if callable(output) or output == "probabilities" or (output == "auto" and distributions):
        return Classes(extract, probabilities=True, exclusive=distributions, shape=shape)
    return Classes(extract, probabilities=False, exclusive=output != "sigmoid", shape=shape)


def _doubt(scores: np.ndarray, in_unit_range: bool, model: Any) -> str | None:
    """Why these are probably not the logits that "auto" takes them for."""
    width = scores.shape[1]
    unit_length = width > 2 and (abs(np.linalg.norm(scores, axis=1) - 1) < 1e-3).all()
    last = [*model.modules()][-1] if isinstance(model, nn.Module) else None
    headless = isinstance(last, nn.Identity) and getattr(model, "num_classes", None) != width
    if unit_length or (headless and width > 1):
        return (
            "The model's output looks like an embedding, but is read as logits. Explain "
            "captum_faithful.Similarity(model, references), or pass output='logits' if they are."
        )
    if in_unit_range:
        return (
            "The model's outputs all lie in [0, 1], but are not distributions, so they are read "
            "as logits. Pass output='probabilities' if they are confidences, output='value' for a "
            "regression, or output='logits'."
        )
    if width == 1 and _SATURATED < abs(scores).max() < np.inf:
        return (
            f"The model's one column reaches {abs(scores).max():.3g}, and is read as a "
            "logit. Pass output='value' (--scores value) for a regression, or output='logits'."
        )
    return None


def confidences(logits: Tensor, exclusive: bool) -> Tensor:
    """For a task that builds its columns from a model's confidences, along the last axis."""
    return logits.float().softmax(-1) if exclusive else logits.float().sigmoid()


def log_confidences(logits: Tensor) -> Tensor:
    return logits.float().log_softmax(-1)


def _unchanged(raw: Any) -> Any:
    return raw


def _log_odds_of(probabilities: Tensor) -> Tensor:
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
