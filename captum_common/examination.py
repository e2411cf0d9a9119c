"""This module finds out what a model's output means, and whether it can be relied on.

A few passes show whether the model gives an example the same answer every time, whatever else is in
the batch. They also show whether outputs that nobody has described are logits or probabilities. If
either point stays in doubt, an error is raised before any map is made.

"Columns" are a model's outputs as a matrix, with a row for each input and a column for each class.
A "score" is a `Score`: an object that says what the columns mean, such as the logits of a softmax.
"Clean" inputs are the user's own, and "blank" ones are their baselines, with none of the image.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .batch import Batch
from .checks import DeferredChecks
from .runner import MakeRows, ModelFunction, Pass, Runner, is_out_of_memory
from .score.classes import (
    LOWEST_LOGIT,
    VALUE_KINDS,
    Classes,
    Output,
    Score,
    are_distributions,
    check_output,
    choose_score,
    declared_output,
)
from .score.outputs import NO_HEAD, field_of, unwrap
from .score.values import Values
from .seeding import make_generator

# Two answers for one input may differ by these shares of the range of the model's answers. The
# first applies to an exact repeat of a pass. The second applies if the other images in the batch
# (its "mates") have changed. It is larger, since a GPU picks its kernels by the batch's size, and
# dynamic quantisation picks its steps by the batch's range.
_TOLERANCE_FOR_REPEATS = 2e-3
_TOLERANCE_FOR_BATCH_MATES = 3e-2
# On top of that, they may differ by this many epsilons of the least precise dtype in use, relative
# to the largest answer.
_ROUNDING_STEPS = 8
# An input's difference from its baseline is multiplied by these, to drive logits out of [0, 1].
_HARSH_CONTRASTS = (-1.0, 4.0, -4.0, 32.0)
# As a logit, this would be a confidence of 1 - 2e-9, so it is more likely a measurement.
_IMPLAUSIBLE_LOGIT = 20.0

_ONE_ROW_ONLY = (
    "The model takes one image, and fails on a batch ({error}). Pass internal_batch_size=1 to "
    "attribute, or max_examples_per_batch=1 to a metric."
)
_RANDOM = (
    "The model answers the same input differently from call to call, so a map or a score would "
    "show chance. Switch its randomness off: F.dropout needs training=self.training, and a "
    "sampling layer should return its mean in eval mode. To explain the average of Monte Carlo "
    "dropout, wrap the model so that it seeds its draws alike for every image."
)
_BATCH_MATES = (
    "The model's answer for an image depends on the other images in its batch, as with batch "
    "statistics or dynamic quantisation. To run every image alone, pass internal_batch_size=1 to "
    "attribute, max_examples_per_batch=1 to a metric, or one_at_a_time=True to load_model "
    "(--one-at-a-time)."
)
_UNIT_RANGE = (
    "The model's outputs all lie in [0, 1] and do not add up to 1, so they may be confidences or "
    "something else. Pass output='probabilities' if it ends in a sigmoid, output='value' for a "
    "regression, or output='logits' (for a command, --scores probabilities and so on)."
)
_EMBEDDING = (
    "The model's output looks like an embedding, and not like class scores. Explain "
    "captum_faithful.Similarity(model, references), or pass output='logits' (--scores logits) if "
    "they are logits."
)
_ONE_COLUMN = (
    "The model's one column may be a logit or a measurement. Pass output='logits' for a binary "
    "classifier, or output='value' for a regression (for a command, --scores logits or --scores "
    "value)."
)


class OneRowOnlyError(ValueError):
    """The model fails on a batch, but takes a single image."""


class DoubtfulLogitsError(ValueError):
    """The outputs are no probabilities, but nothing says that they are a classifier's logits."""


class Interpreter:
    """An interpreter turns a model's raw outputs into columns.

    It chooses a `Score` when it sees the first output. A `Question` shares its interpreter with
    the parts into which it is split.

    Attributes:
        output: What the user or the model itself says that the output is, or else "auto".
        reads_values: Whether the columns are real numbers, such as a regression's, and not classes.
        checks: The checks on the columns, which are evaluated at the next transfer to the CPU.
        rounding: The machine epsilon of the dtype of the model's output.
        names_logits: Whether the output has a field that is called "logits".
    """

    def __init__(
        self, forward_func: ModelFunction, output: Output | Score, checks: DeferredChecks
    ) -> None:
        if output == "auto":
            output = declared_output(forward_func)
        self._score = output if isinstance(output, Score) else None
        self.output = "auto" if self.has_score else check_output(output)
        self.reads_values = output in VALUE_KINDS or isinstance(output, Values)
        self.checks = checks
        self.rounding = 0.0
        self.names_logits = False

        expects_class_scores = isinstance(output, str) and not self.reads_values
        if expects_class_scores and getattr(forward_func, "num_classes", None) == 0:
            raise ValueError(NO_HEAD)

    @property
    def has_score(self) -> bool:
        return self._score is not None

    @property
    def score(self) -> Score:
        assert self._score is not None, "the clean inputs must be read first"
        return self._score

    @score.setter
    def score(self, score: Score) -> None:
        self._score = score

    @property
    def settled_output(self) -> Output:
        """Return an `output` that tells later calls what this one has found out."""
        if self.output != "auto":
            return self.output
        are_probabilities = isinstance(self.score, Classes) and self.score.probabilities
        return "probabilities" if are_probabilities else "logits"

    def coarsest_rounding(self, runner: Runner) -> float:
        """Return the machine epsilon of the least precise dtype on the way through the model."""
        dtypes = [torch.float32, runner.input_dtype, runner.autocast_dtype]
        steps = [torch.finfo(dtype).eps for dtype in dtypes if dtype is not None]
        return max(self.rounding, *steps)

    def columns(self, model_pass: Pass) -> Tensor:
        """Return the columns of a pass, on the model's own scale, and have them checked."""
        columns = self.unchecked_columns(model_pass)
        self.check(columns)
        return columns

    def ask(self, runner: Runner, make_rows: MakeRows, examples: Tensor) -> Tensor:
        """Return the unchecked columns of rows that are made a chunk at a time."""
        return torch.cat(list(runner.run_in_chunks(make_rows, examples, self.unchecked_columns)))

    def check(self, columns: Tensor) -> None:
        """Have the next transfer to the host raise an error, if these columns are impossible."""
        for message, holds in self.score.requirements(columns).items():
            self.checks.require(message, holds)

    def check_arguments(self, runner: Runner, batch: Batch, n_rows: int) -> None:
        """Refuse an extra argument that is meant for all examples, but was taken for one row each.

        A tensor in `additional_forward_args` is indexed by example if it has as many rows as the
        batch. That is wrong for a matrix with one row of text features per class, and the symptom
        is that a pass of `n_rows` rows gives exactly `n_rows` classes. In that case one more pass
        is made, with another number of rows. If the number of classes changes, `columns` raises.
        """
        is_suspect = bool(runner.arguments) and self.score.shape == (n_rows,)
        if is_suspect and runner.chunks.size > 1:
            examples = [0, 0] if n_rows == 1 else [0]
            self.columns(runner.run(batch.inputs[examples]))

    def unchecked_columns(self, model_pass: Pass) -> Tensor:
        raw = model_pass.raw
        n_rows = len(model_pass.examples)
        if not self.has_score:
            self.score = choose_score(self.output, raw, n_rows)
            self.names_logits = field_of(raw, "logits") is not None
            extracted = self.output(raw) if callable(self.output) else raw
            self.rounding = torch.finfo(unwrap(extracted).dtype).eps
        return self.score.columns(raw, n_rows)


class Examination:
    """An examination passes the clean inputs through a model twice, and compares the answers.

    Attributes:
        blank_columns: The columns for every example's baseline. It is None unless `run` happened
            to pass all the baselines through the model.
    """

    def __init__(
        self, runner: Runner, batch: Batch, interpreter: Interpreter, many_masks: bool
    ) -> None:
        """Set up the examination, without running the model.

        `many_masks` says that many passes will follow. The second pass then repeats every example,
        and not just the first, and may try the faster channels-last memory format.
        """
        self._runner = runner
        self._batch = batch
        self._interpreter = interpreter
        self._many_masks = many_masks
        self._model = runner.forward_func
        self._channels_last = _ChannelsLast(self._model)
        self.blank_columns: Tensor | None = None

    def run(self) -> Tensor:
        """Choose the final `Score`, and return the clean columns once they have proved reliable."""
        try:
            clean_columns = self.first_pass()
            answers = self._second_pass_in_fastest_format(clean_columns)
        except (AssertionError, RuntimeError) as error:
            if not is_out_of_memory(error) and self._takes_one_row_only():
                raise OneRowOnlyError(_ONE_ROW_ONLY.format(error=str(error).strip())) from error
            raise

        interpreter = self._interpreter
        score = interpreter.score
        if not answers.agree(score):
            answers.refuse_unsteady(score, repeated=self._ask_clean().cpu())
        if interpreter.output == "auto" and not interpreter.names_logits:
            assert isinstance(score, Classes)
            interpreter.score = _settled_score(score, answers, self._model, self._ask_harsh)
        return clean_columns

    def first_pass(self) -> Tensor:
        """Return the columns of the clean inputs."""
        columns = self._ask_clean()
        rows_per_pass = min(len(self._batch), self._runner.chunks.size)
        self._interpreter.check_arguments(self._runner, self._batch, rows_per_pass)
        return columns

    def _second_pass_in_fastest_format(self, clean_columns: Tensor) -> "_Answers":
        """Make the second pass, which doubles as the trial of the channels-last format.

        That format stays on for the rest of the call if it gives the answers of the first pass.
        """
        if self._may_gain_from_channels_last():
            self._runner.forward_func = self._channels_last
            self._channels_last.is_on = True
        answers = self._second_pass(clean_columns)
        if self._channels_last.is_on and not answers.agree(self._interpreter.score):
            self._channels_last.is_on = False
            answers = self._second_pass(clean_columns)
        return answers

    def _second_pass(self, clean_columns: Tensor) -> "_Answers":
        """Run the first example again, or with `many_masks` all, each followed by its baseline.

        The clean inputs are thus in the even rows, and the baselines in the odd rows.
        """
        batch = self._batch
        n_asked = len(batch) if self._many_masks else 1
        rows = []
        for example in range(n_asked):
            rows += [batch.inputs[example], batch.baselines[example]]
        examples = torch.arange(n_asked).repeat_interleave(2)
        columns = self._ask(lambda chunk: torch.stack(rows[chunk]), examples)
        if n_asked == len(batch):
            self.blank_columns = columns[1::2]

        self._interpreter.check(clean_columns)
        first, second = self._interpreter.checks.read(clean_columns, columns)
        rounding = self._interpreter.coarsest_rounding(self._runner)
        return _Answers(first, again=second[::2], blank=second[1::2], rounding=rounding)

    def _may_gain_from_channels_last(self) -> bool:
        """Tell whether this is a convolutional network on a CPU, which is where it helps."""
        batch = self._batch
        n_convolutions = 0
        for model in self._runner.models:
            n_convolutions += sum(isinstance(module, nn.Conv2d) for module in model.modules())
        is_float32_on_cpu = batch.device.type == "cpu" and self._runner.input_dtype == torch.float32
        has_plain_images = batch.inputs.ndim == 4 and batch.axes in (None, "BCHW")
        return self._many_masks and n_convolutions >= 2 and is_float32_on_cpu and has_plain_images

    def _takes_one_row_only(self) -> bool:
        """Tell whether a failure was caused by nothing but the number of rows."""
        if self._runner.chunks.size == 1:
            return False
        self._channels_last.is_on = False
        return self._takes_rows(1) and not self._takes_rows(2)

    def _takes_rows(self, n_rows: int) -> bool:
        try:
            self._runner.run(self._batch.inputs[[0] * n_rows])
        except (AssertionError, RuntimeError):
            return False
        return True

    def _ask_clean(self) -> Tensor:
        examples = self._batch.examples
        # Indexing with a tensor makes a copy, which the model is free to overwrite.
        return self._ask(lambda chunk: self._batch.inputs[examples[chunk]], examples)

    def _ask_harsh(self) -> Tensor:
        """Return the columns for the `_harsh_variants` of the first example, on the CPU."""
        variants = _harsh_variants(self._batch.inputs[0], self._batch.baselines[0])
        examples = torch.zeros(len(variants), dtype=torch.long)
        return self._ask(lambda chunk: variants[chunk].clone(), examples).cpu()

    def _ask(self, make_rows: MakeRows, examples: Tensor) -> Tensor:
        return self._interpreter.ask(self._runner, make_rows, examples)


class _ChannelsLast:
    """This wrapper feeds a model in the channels-last memory format, for as long as that works."""

    def __init__(self, forward_func: ModelFunction) -> None:
        self._forward_func = forward_func
        self.is_on = False

    def __call__(self, images: Tensor, *arguments: Any) -> Any:
        if self.is_on:
            converted = images.clone(memory_format=torch.channels_last)
            try:
                return self._forward_func(converted, *arguments)
            except RuntimeError as error:
                # The format breaks a model that calls `view`. An error with another cause is
                # raised again by the plain call below.
                if is_out_of_memory(error):
                    raise
                self.is_on = False
        return self._forward_func(images, *arguments)


class _Answers(NamedTuple):
    """These are a model's columns from the two passes, on the host.

    Attributes:
        clean: The first pass's columns, for all the clean inputs.
        again: The second pass's columns, for the first of those inputs or for all of them.
        blank: The second pass's columns for the baselines of the repeated inputs.
        rounding: The machine epsilon of the least precise dtype on the way through the model.
    """

    clean: Tensor
    again: Tensor
    blank: Tensor
    rounding: float

    def agree(self, score: Score) -> bool:
        """Tell whether the two passes differ by no more than rounding."""
        return self._match_clean(score, self.again, _TOLERANCE_FOR_REPEATS)

    def refuse_unsteady(self, score: Score, repeated: Tensor) -> None:
        """Raise an error if the model is random, or if its answers depend on the rest of the batch.

        `repeated` comes from an exact repeat of the first pass, so only randomness can change it.
        """
        if not self._match_clean(score, repeated, _TOLERANCE_FOR_REPEATS):
            raise ValueError(_RANDOM)
        if not self._match_clean(score, self.again, _TOLERANCE_FOR_BATCH_MATES):
            raise ValueError(_BATCH_MATES)

    def _match_clean(self, score: Score, columns: Tensor, tolerance: float) -> bool:
        """Tell whether later columns match the first pass's, within a share of their range."""
        may_be_probabilities = isinstance(score, Classes) and _in_unit_range(self.clean)

        def comparable(outputs: Tensor) -> Tensor:
            if may_be_probabilities:
                # A saturated probability hides a change that its logarithm shows. The offset keeps
                # the logarithm from magnifying mere rounding near zero.
                return (outputs.abs() + 100 * self.rounding).log()
            return outputs

        change = comparable(columns) - comparable(self.clean[: len(columns)])
        outputs = comparable(torch.cat([self.clean, self.blank]))
        # The lowest logit stands for a class that is masked out, and says nothing of the range.
        outputs = outputs[outputs.isfinite() & (outputs != LOWEST_LOGIT)]
        allowed_change = tolerance * (outputs.max() - outputs.min())
        allowed_rounding = _ROUNDING_STEPS * self.rounding * outputs.abs().max()
        return bool((change.abs() <= allowed_change + allowed_rounding).all())


def _harsh_variants(example: Tensor, baseline: Tensor) -> Tensor:
    """Return variants of one example that are so extreme that a logit leaves [0, 1]."""
    noise = torch.randn(example.shape, generator=make_generator(0)).to(example)
    variants = [baseline + contrast * (example - baseline) for contrast in _HARSH_CONTRASTS]
    variants += [baseline + 4 * noise, baseline - 32 * noise]
    return torch.stack(variants).to(example.dtype)


def _settled_score(
    score: Classes, answers: _Answers, model: ModelFunction, ask_harsh: Callable[[], Tensor]
) -> Classes:
    """Return the `Score` for outputs that nobody has described, or refuse them.

    They are probabilities if they add up to 1, and logits if any of them lies outside [0, 1].
    """
    outputs = _model_outputs(score, torch.cat([answers.clean, answers.blank]))
    if _in_unit_range(outputs):
        shaped_outputs = outputs.unflatten(1, score.shape)
        if any(are_distributions(shaped_outputs, answers.rounding, axis) for axis in (1, -1)):
            return replace(score, probabilities=True, exclusive=len(score.shape) == 1)
        harsh_outputs = _model_outputs(score, ask_harsh())
        # A model that returns only zeros is accepted here, and gets a `NoSignalWarning` later.
        is_dead = outputs.shape[1] > 1 and not outputs.any() and not harsh_outputs.any()
        if _in_unit_range(harsh_outputs) and not is_dead:
            raise ValueError(_UNIT_RANGE)
    # A model with an `output_kind`, such as a `Task`, is trusted to return class scores.
    if not hasattr(model, "output_kind"):
        _check_classifier(_model_outputs(score, answers.clean), model)
    return score


def _model_outputs(score: Classes, columns: Tensor) -> Tensor:
    """Return the columns that the model itself gave, without the rows that hold NaN or infinity."""
    # For a model with a single output, `Classes` has added a first column for the opposite class.
    outputs = columns[:, 1:] if score.is_binary else columns
    return outputs[outputs.isfinite().all(1)]


def _in_unit_range(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1 + 1e-4)).all())


def _check_classifier(outputs: Tensor, model: ModelFunction) -> None:
    """Refuse outputs that look more like a measurement or an embedding than like logits."""
    width = outputs.shape[1]
    if width == 1:
        if outputs.abs().max() > _IMPLAUSIBLE_LOGIT:
            raise DoubtfulLogitsError(_ONE_COLUMN)
        return
    has_unit_length = width > 2 and ((outputs.norm(dim=1) - 1).abs() < 1e-3).all()
    if has_unit_length or _is_headless(model, width):
        raise DoubtfulLogitsError(_EMBEDDING)


def _is_headless(model: ModelFunction, width: int) -> bool:
    """Tell whether the head was replaced by `nn.Identity`, and no other layer gives the output."""
    if not isinstance(model, nn.Module):
        return False
    modules = list(model.modules())
    if not isinstance(modules[-1], nn.Identity):
        return False
    return not any(
        width in (getattr(module, "num_classes", None), getattr(module, "out_features", None))
        for module in modules
    )
