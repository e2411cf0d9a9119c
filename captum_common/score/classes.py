"""Captum's forms of `target`, as one class index per example.

What a model's output means. Softmax, sigmoid and log-odds are taken of it here and nowhere else.

Everything above this module sees only `Reading`s.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from ..checks import check_choice, is_integer
from ..storage import structure_of
from ..warnings import NoSignalWarning
from .outputs import NOT_FINITE, flat_columns, score_rows, unwrap
from .readings import Reading, distance
from .values import Values


def resolve_targets(
    target: Any, n_examples: int, class_shape: tuple[int, ...], name: str = "target"
) -> Tensor:
    """(B,) indices into scores that had `class_shape` per example before they were flattened."""
    if isinstance(target, Tensor | np.ndarray):
        values = target.reshape(-1).tolist()
        target = values[0] if len(values) == 1 else values
    if not isinstance(target, list):
        target = [target] * n_examples
    if len(target) != n_examples:
        raise ValueError(
            f"{name} has {len(target)} entries for {n_examples} examples. "
            "Pass one class for all, or one per example. Under NoiseTunnel, pass a list or a "
            "tensor, since it does not repeat a numpy array."
        )
    return torch.tensor([_column(entry, class_shape, name) for entry in target])


def _column(entry: Any, class_shape: tuple[int, ...], name: str) -> int:
    if isinstance(entry, Tensor) and entry.numel() == 1:
        entry = entry.item()
    index = entry if isinstance(entry, tuple) else (entry,)
    if not all(map(is_integer, index)):
        raise TypeError(f"{name} must hold integer class indices, not {entry!r}.")
    if len(index) != len(class_shape):
        raise ValueError(
            f"{name} {entry!r} does not index an output of shape {class_shape} per example. "
            "A tuple is one index with several axes; for a class per example, pass a list."
        )
    if not all(-size <= i < size for i, size in zip(index, class_shape, strict=True)):
        classes = " x ".join(map(str, class_shape))
        raise ValueError(f"{name} {entry!r} is out of range: the model has {classes} classes.")
    return int(np.ravel_multi_index(index, class_shape, mode="wrap"))


Kind = Literal["auto", "logits", "probabilities", "sigmoid", "value", "similarity"]
Output = Kind | Callable[[Any], Any]
VALUE_KINDS = ("value", "similarity")

LOWEST_LOGIT = -1e4  # stands in for the -inf of a masked class
_LOWEST_PROBABILITY = 1e-30
_NO_CONFIDENCES = (
    "The model's outputs are read as confidences, but lie outside [0, 1]. Pass output='logits' or "
    "output='sigmoid' (--scores, for a command) if they are logits."
)
_NOT_ONE_ROW = (
    "The model returns scores of shape {shape} per example, not (classes,). If they are (steps, "
    "classes), pass target=(step, class). For a segmentation model, explain "
    "captum_faithful.Region(model, mask). For a backbone, add a classifier head, or explain "
    "Similarity(model, references)."
)
BLANK_TOLERANCE = 0.02
BLANK_PASSES = NoSignalWarning(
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
        predicted = self.score.wins(log_odds, chosen) if self.score.exclusive else own > 0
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
    """The score of a classifier: how its output is read. Classes compete along the last axis."""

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
        if self.exclusive and len(self.shape) > 1:
            raise ValueError(_NOT_ONE_ROW.format(shape=self.shape))
        return self.log_odds(clean).argmax(1)

    def wins(self, log_odds: Tensor, chosen: Tensor) -> Tensor:
        """Tell whether each chosen column is the highest of those that it competes with."""
        n_classes = self.class_shape[-1]
        winners = log_odds.unflatten(1, (-1, n_classes)).argmax(2)
        return winners.gather(1, chosen // n_classes) == chosen % n_classes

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
        distance = distance or ("l4" if self.exclusive and len(self.shape) == 1 else "target")
        return Reader(self, targets, distance, self.log_odds(clean.detach()))

    def columns(self, raw: Any, n_rows: int) -> Tensor:
        """(n_rows, classes), on the model's own scale, in float32 or better."""
        scores = flat_columns(self.extract(raw), n_rows, self.shape, LOWEST_LOGIT)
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
        if self.is_binary or not self.exclusive:
            return columns
        return _against_the_rest(columns.reshape(-1, self.shape[-1])).reshape(columns.shape)

    def restricted(self, raw: Any, kept: Tensor) -> Tensor:
        """The output of a model that knew only the classes where `kept` is true."""
        scores = unwrap(raw)
        if not self.probabilities:
            return scores + (~kept).to(scores) * LOWEST_LOGIT
        scores = scores * kept
        return scores / scores.sum(1, keepdim=True) if self.exclusive else scores


Score = Classes | Values


def declared_output(model: Any) -> Any:
    """What a task or a Hugging Face classifier says that it returns, or else "auto"."""
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    kinds = {"multi_label_classification": "sigmoid", "regression": "value"}
    return getattr(model, "output_kind", kinds.get(str(problem), "auto"))


def check_output(output: Any, models: Sequence[nn.Module] = ()) -> Output:
    """Refuse a layer, which Captum's layer methods take in this place."""
    for entry in output if isinstance(output, list | tuple) else [output]:
        if isinstance(entry, nn.Module) and (
            entry in structure_of(models) or next(entry.parameters(), None) is not None
        ):
            raise TypeError(
                "The second argument is output, which says what the model returns, but a layer was "
                "given. A black-box method needs none: pass the model alone. For a layer, use "
                "CoIBA(model, layer)."
            )
    if not callable(output):
        check_choice("output", output, get_args(Kind))
    return output


def choose_score(output: Output, raw: Any, n_rows: int) -> Score:
    """Build the score for a model that returned `raw`. "auto" is logits until it is examined."""
    extract = output if callable(output) else _unchanged
    scores = score_rows(extract(raw), n_rows)
    shape = tuple(scores.shape[1:])
    if output in VALUE_KINDS:
        return Values(output == "value", shape)
    if len(shape) > 2 and output in ("auto", "logits"):
        raise ValueError(_NOT_ONE_ROW.format(shape=shape))
    if callable(output) or output == "probabilities":
        exclusive = are_distributions(
            scores.detach().flatten(1).cpu(), torch.finfo(scores.dtype).eps
        )
        return Classes(extract, probabilities=True, exclusive=exclusive, shape=shape)
    return Classes(extract, probabilities=False, exclusive=output != "sigmoid", shape=shape)


def are_distributions(scores: Tensor, rounding: float, axis: int = 1) -> bool:
    """Tell whether scores on the host are shares that add up to 1 along this axis."""
    totals = scores.double().sum(axis)
    add_up = ((totals - 1).abs() < max(1e-3, 2 * rounding)).all()
    return scores.shape[axis] > 1 and bool(add_up and (scores >= 0).all())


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
