"""This module reads a classifier's output, and chooses the `Score` that suits a model.

A `Score` is an object that interprets a model's output: `Classes` for a classifier, or `Values` for
real numbers. "Scores", in the plural, are the model's own numbers, such as logits. "Columns" are
those numbers as a matrix, with a row for each input and a column for each class.

Only the `score` package takes the softmax, the sigmoid or the log-odds of a model's output. The
code that uses it sees only a `Reading`, which holds the target's confidence in several forms.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from ..checks import check_choice
from ..storage import all_modules_of
from ..warnings import NoSignalWarning
from .outputs import NOT_FINITE, flat_columns, score_rows, unwrap
from .readings import Reading, output_distance
from .values import Values

Kind = Literal["auto", "logits", "probabilities", "sigmoid", "value", "similarity"]
# This is what a user passes as `output`: a kind, or a function from the raw output to confidences.
Output = Kind | Callable[[Any], Any]
VALUE_KINDS = ("value", "similarity")

# This stands in for the -inf of a class that the model has masked out.
LOWEST_LOGIT = -1e4
_LOWEST_PROBABILITY = 1e-30
# Log-odds of this size come from a probability that was raised to the lowest one.
CERTAIN_LOG_ODDS = 60.0
# The "blank" is the baseline with no part of the input shown. If its confidence is this close to
# the input's, MHE and the metric `dis` issue the warning `BASELINE_SUFFICES`.
BLANK_TOLERANCE = 0.02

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
BASELINE_SUFFICES = NoSignalWarning(
    "The bare baseline gets about the same confidence as the input: the model would say this "
    "without any image. So there is little or no signal, every mask passes and dis says nothing. "
    "Try other baselines, or another target."
)


@dataclass(frozen=True)
class Classes:
    """This is the `Score` of a classifier: it turns the model's output into confidences.

    Attributes:
        extract: The function that takes the class scores out of the model's raw output.
        probabilities: Whether those scores are probabilities, and not logits.
        exclusive: Whether the classes along the last axis compete, as under a softmax. If not, each
            has a confidence of its own.
        shape: The shape of one example's scores.
    """

    extract: Callable[[Any], Any]
    probabilities: bool
    exclusive: bool
    shape: tuple[int, ...]

    @property
    def is_binary(self) -> bool:
        """Tell whether the model has a single column, which stands for two classes."""
        return self.shape == (1,)

    @property
    def class_shape(self) -> tuple[int, ...]:
        """Return the shape that a target indexes."""
        return (2,) if self.is_binary else self.shape

    @property
    def description(self) -> str:
        kind = "probabilities" if self.probabilities else "logits"
        return kind if self.exclusive else f"{kind} of independent classes"

    def columns(self, raw: Any, n_rows: int) -> Tensor:
        """Return a raw output as (n_rows, classes), on the model's scale, in float32 or better."""
        scores = flat_columns(self.extract(raw), n_rows, self.shape, LOWEST_LOGIT)
        if not self.is_binary:
            return scores
        opposite = 1 - scores if self.probabilities else -scores
        return torch.cat([opposite, scores], dim=1)

    def requirements(self, columns: Tensor) -> dict[str, Tensor]:
        """Return the conditions that columns must meet, each under the message for its failure."""
        conditions = {NOT_FINITE: columns.isfinite().all()}
        if self.probabilities:
            conditions[_NO_CONFIDENCES] = ((columns > -1e-3) & (columns < 1.01)).all()
        return conditions

    def log_odds(self, columns: Tensor) -> Tensor:
        """Return log(p / (1 - p)) for the confidence p of every class."""
        if self.probabilities:
            return _log_odds_of_probabilities(columns)
        if self.is_binary or not self.exclusive:
            return columns
        competing_logits = columns.reshape(-1, self.shape[-1])
        return _log_odds_of_softmax(competing_logits).reshape(columns.shape)

    def as_logits(self, columns: Tensor) -> Tensor:
        """Return the columns as logits, up to a constant in each row."""
        if not self.probabilities:
            return columns
        if self.exclusive:
            return columns.clamp(min=_LOWEST_PROBABILITY).log()
        return self.log_odds(columns)

    def default_targets(self, clean_columns: Tensor) -> Tensor:
        """Return each example's predicted class."""
        if self.exclusive and len(self.shape) > 1:
            raise ValueError(_NOT_ONE_ROW.format(shape=self.shape))
        return self.log_odds(clean_columns).argmax(1)

    def is_predicted(self, log_odds: Tensor, targets: Tensor) -> Tensor:
        """Tell for each target, (rows, k), whether the model predicts it."""
        if not self.exclusive:
            return log_odds.gather(1, targets) > 0
        # Scores of shape (steps, classes), such as a caption's, are flattened in the columns. A
        # target competes only with the classes of its own step.
        n_classes = self.class_shape[-1]
        winner_of_step = log_odds.unflatten(1, (-1, n_classes)).argmax(2)
        step_of_target = targets // n_classes
        class_within_step = targets % n_classes
        return winner_of_step.gather(1, step_of_target) == class_within_step

    def bind(
        self, clean_columns: Tensor, targets: Tensor, distance_name: str | None = None
    ) -> "ClassReader":
        """Return the reader of these targets, for a batch whose clean inputs gave these columns."""
        if distance_name is None:
            # The default is the L4 norm over all the confidences. If the classes do not all
            # compete, the others say nothing about the target, so only its own is compared.
            all_classes_compete = self.exclusive and len(self.shape) == 1
            distance_name = "l4" if all_classes_compete else "target"
        return ClassReader(self, targets, distance_name, self.log_odds(clean_columns.detach()))

    def every_column(self, clean_columns: Tensor) -> Reading:
        """Return the reading of every class for the clean inputs, (B, classes)."""
        n_examples, n_classes = clean_columns.shape
        classes = torch.arange(n_classes, device=clean_columns.device).expand_as(clean_columns)
        reader = self.bind(clean_columns, classes)
        return reader(clean_columns, torch.arange(n_examples))

    def restricted(self, raw: Any, kept: Tensor) -> Tensor:
        """Return the output of a model that knows only the classes for which `kept` is true."""
        scores = unwrap(raw)
        if not self.probabilities:
            # An offset, unlike a constant, leaves the omitted classes in their order.
            return scores + (~kept).to(scores) * LOWEST_LOGIT
        scores = scores.masked_fill(~kept, 0)
        return scores / scores.sum(1, keepdim=True) if self.exclusive else scores


class ClassReader(NamedTuple):
    """A reader is a `Score` together with one batch's targets. It turns columns into readings.

    Attributes:
        score: The meaning of the columns.
        targets: The columns that are explained, (B,), or (B, k) for several per example.
        distance_name: The name of the distance between two outputs.
        clean_log_odds: The log-odds of every class for the clean inputs, (B, classes).
    """

    score: Classes
    targets: Tensor
    distance_name: str
    clean_log_odds: Tensor

    def __call__(self, columns: Tensor, examples: Tensor) -> Reading:
        """Read a pass whose row i comes from example `examples[i]`. Gradients flow through."""
        targets = self.targets[examples]
        target_matrix = targets.reshape(len(targets), -1)
        log_odds = self.score.log_odds(columns)
        target_log_odds = log_odds.gather(1, target_matrix)
        distances = output_distance(
            self.distance_name,
            log_odds.detach().sigmoid(),
            self.clean_log_odds[examples].sigmoid(),
            target_matrix,
        )
        reading = Reading(
            log_odds=target_log_odds,
            distance=distances[:, None].expand_as(target_log_odds),
            native=columns.gather(1, target_matrix),
            predicted=self.score.is_predicted(log_odds, target_matrix),
        )
        return reading.map(lambda field: field.reshape(targets.shape))

    def leads(self, columns: Tensor, examples: Tensor) -> Tensor:
        """Return each target's logit less the mean logit of its rivals, in a reading's shape.

        The log-odds weigh the rivals by their confidence, and this weighs them all alike. If there
        is one rival or none, the two are the same.
        """
        targets = self.targets[examples]
        n_classes = self.score.class_shape[-1]
        if self.score.exclusive and not self.score.is_binary:
            logits = self.score.as_logits(columns).unflatten(1, (-1, n_classes))
            rival_means = (logits.sum(2, keepdim=True) - logits) / (n_classes - 1)
            leads = (logits - rival_means).flatten(1)
        else:
            leads = self.score.log_odds(columns)
        return leads.gather(1, targets.reshape(len(targets), -1)).reshape(targets.shape)

    def select(self, rows: slice) -> "ClassReader":
        """Return the reader for some of the examples."""
        return self._replace(targets=self.targets[rows], clean_log_odds=self.clean_log_odds[rows])


Score = Classes | Values


def declared_output(model: Any) -> Any:
    """Return what a task or a Hugging Face classifier says that it returns, or else "auto"."""
    if hasattr(model, "output_kind"):
        return model.output_kind
    problem_type = getattr(getattr(model, "config", None), "problem_type", None)
    kinds = {"multi_label_classification": "sigmoid", "regression": "value"}
    return kinds.get(str(problem_type), "auto")


def check_output(output: Any, models: Sequence[nn.Module] = ()) -> Output:
    """Return `output` if it is a kind or a function.

    Captum's layer methods take a layer, or a list of layers, as their second argument, where our
    black-box methods take `output`. So a layer here is a mistake, and is refused.
    """
    entries = output if isinstance(output, list | tuple) else [output]
    if any(_is_layer(entry, models) for entry in entries):
        raise TypeError(
            "The second argument is output, which says what the model returns, but a layer was "
            "given. A black-box method needs none: pass the model alone. For a layer, use "
            "CoIBA(model, layer)."
        )
    if not callable(output):
        check_choice("output", output, get_args(Kind))
    return output


def _is_layer(value: Any, models: Sequence[nn.Module]) -> bool:
    """Tell a layer from a module such as `nn.Softmax`, which is a fine `output`."""
    if not isinstance(value, nn.Module):
        return False
    has_weights = next(value.parameters(), None) is not None
    return has_weights or value in all_modules_of(models)


def choose_score(output: Output, raw: Any, n_rows: int) -> Score:
    """Return the `Score` for a model that has returned `raw` for `n_rows` inputs.

    "auto" is taken for logits here. `examination.py` corrects that if they are probabilities.
    """
    extract = output if callable(output) else _unchanged
    scores = score_rows(extract(raw), n_rows)
    shape = tuple(scores.shape[1:])
    if output in VALUE_KINDS:
        return Values(two_sided=output == "value", shape=shape)
    if len(shape) > 2 and output in ("auto", "logits"):
        raise ValueError(_NOT_ONE_ROW.format(shape=shape))
    if callable(output) or output == "probabilities":
        rounding = torch.finfo(scores.dtype).eps
        exclusive = are_distributions(scores.detach().flatten(1).cpu(), rounding)
        return Classes(extract, probabilities=True, exclusive=exclusive, shape=shape)
    return Classes(extract, probabilities=False, exclusive=output != "sigmoid", shape=shape)


def _unchanged(raw: Any) -> Any:
    return raw


def are_distributions(scores: Tensor, rounding: float, axis: int = 1) -> bool:
    """Tell whether scores, which are on the CPU, are shares that add up to 1 along this axis."""
    totals = scores.double().sum(axis)
    add_up_to_one = ((totals - 1).abs() < max(1e-3, 2 * rounding)).all()
    return scores.shape[axis] > 1 and bool(add_up_to_one and (scores >= 0).all())


def confidences(logits: Tensor, exclusive: bool) -> Tensor:
    """Return the softmax along the last axis if the classes are `exclusive`, or else the sigmoid.

    This is for a task, such as `Detections`, that returns confidences as its own output.
    """
    return logits.float().softmax(-1) if exclusive else logits.float().sigmoid()


def log_confidences(logits: Tensor) -> Tensor:
    """Return the logarithms of the confidences of classes that compete along the last axis."""
    return logits.float().log_softmax(-1)


def _log_odds_of_probabilities(probabilities: Tensor) -> Tensor:
    log_p = probabilities.clamp(min=_LOWEST_PROBABILITY).log()
    smallest_complement = torch.finfo(log_p.dtype).eps / 2
    log_complement = (1 - probabilities).clamp(min=smallest_complement).log()
    # 1 - p rounds to zero for p near 1. If a row sums to 1, the sum of its other columns gives
    # 1 - p precisely, and `_log_odds_of_softmax` uses that sum.
    sums_to_one = (probabilities.sum(1, keepdim=True) - 1).abs() < 1e-5
    return torch.where(sums_to_one, _log_odds_of_softmax(log_p), log_p - log_complement)


def _log_odds_of_softmax(logits: Tensor) -> Tensor:
    """Return log(p / (1 - p)) for p = softmax(logits), exactly even where p rounds to 1."""
    top_class = logits.argmax(1, keepdim=True)
    is_top = torch.zeros_like(logits, dtype=torch.bool).scatter(1, top_class, True)
    lower_logits = logits.masked_fill(is_top, -torch.inf)
    # Below the top class p is at most one half, so 1 - p loses no precision.
    log_p = lower_logits - logits.logsumexp(1, keepdim=True)
    lower_log_odds = log_p - torch.log1p(-log_p.exp())
    # For the top class, 1 - p is the sum of the others.
    top_log_odds = logits - lower_logits.logsumexp(1, keepdim=True)
    return torch.where(is_top, top_log_odds, lower_log_odds)
