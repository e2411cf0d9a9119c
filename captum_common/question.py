"""A question asks: on which parts of these inputs does the model's answer for a target depend?

It joins three things that know nothing of one another. The `Batch` holds the inputs, the `Runner`
calls the model, and the `Score` interprets the model's output and turns it into a `Reading`.

"Columns" are the model's outputs as a matrix, with a column for each class. An example is "clean"
when nothing of it is hidden, and "blank" when all of it is, which leaves the bare baseline.
"The host" is the CPU. Inputs, masks and checks stay on the model's device, and a reading that is
said to be on the host costs one transfer, however many passes it took.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import Baselines, Call, DType, Target, resolve_targets
from .axes import Axes
from .batch import Batch
from .checks import DeferredChecks, is_integer
from .examination import Examination, Interpreter
from .maps import per_map
from .runner import MakeRows, ModelFunction, Pass, Runner
from .score.classes import CERTAIN_LOG_ODDS, Classes, ClassReader, Output, Score
from .score.readings import SPAN_IN_LOG_ODDS, Reading, joined
from .score.values import PROBE_CELLS_PER_AXIS, ValueReader, bind_values, probe_masks
from .warnings import FaithfulWarning

Reader = ClassReader | ValueReader
_CLASS_AS_BASELINE = (
    "baselines is a whole number far outside the inputs' range. If you meant the class, pass it "
    "as target=. If you meant the baseline, write it as a float."
)
_AMBIGUOUS_ZERO = (
    "The model's one column stands for the two classes (1 - p, p), so target=0 could mean the "
    "column or its opposite. Pass target=1 for the column, or a list with a 0 for each example, "
    "such as target=[0], for the opposite."
)
_CERTAIN = (
    "The model returns a probability of exactly 0 or 1, as trees do, so effects on the log-odds "
    "would be arbitrary. Pass output='value' with a target, to explain the probability itself. Or "
    "let the model return logits."
)
_TARGET_IS_RIVAL = (
    "against is the very class that is explained (without target=, the predicted one), so the "
    "difference is zero. Name another class."
)


class NothingToExplainError(ValueError):
    """The question has no answer for this image. For another image, it may have one."""


class Question:
    """A question lives for one call, inside a `with` block.

    The block borrows the model. When it ends, the model is as it was, and each warning that was
    noted is issued once. The clean inputs must be read before any altered ones, because they settle
    what the output means and which class is explained.

    Attributes:
        batch: The inputs and the baselines.
        runner: The caller of the model.
        interpreter: What is known of the meaning of the model's output.
        checks: The errors and warnings that are waiting on the device.
        reads_values: Whether the readings are of real numbers, and not of confidences.
    """

    def __init__(
        self,
        forward_func: ModelFunction,
        call: Call,
        *,
        output: Output | Score = "auto",
        input_axes: Axes = None,
        batch: Batch | None = None,
        dtype: DType = None,
        models: Sequence[nn.Module] | None = None,
        gradients: bool = False,
        clean_columns: Tensor | None = None,
        many_masks: bool = False,
        prefers_column: Tensor | bool = False,
    ) -> None:
        """
        Args:
            forward_func: The user's model or function.
            call: The user's inputs, baselines, target and limits.
            output: What the user says that the model returns, or an earlier question's `Score`.
            input_axes: The layout of the inputs.
            batch: The call's batch, if it need not be images. It takes the place of `input_axes`.
            dtype: The type for autocast.
            models: The modules behind `forward_func`, if they are known already.
            gradients: Whether the passes will be differentiated.
            clean_columns: The model's columns for the clean inputs, if they are known already.
            many_masks: Whether so many passes will follow that it pays to try the channels-last
                memory format, which is faster on a CPU.
            prefers_column: Whether a model with one column has that column as its default target,
                as in Captum, and not the predicted class. It may differ from example to example.
        """
        self.batch = Batch.from_call(call, input_axes) if batch is None else batch
        self.runner = Runner(
            forward_func,
            self.batch.footprint,
            call,
            prepare=self.batch.for_model,
            dtype=dtype,
            models=models,
            gradients=gradients,
        )
        self.checks = DeferredChecks(len(self.batch))
        self.interpreter = Interpreter(forward_func, output, self.checks)
        self.reads_values = self.interpreter.reads_values or call.against is not None
        self._call = call
        self._baseline_is_a_class = _looks_like_a_class(call.baselines, self.batch)
        self._many_masks = many_masks
        self._takes_notes = True
        self._prefers_column = prefers_column
        self._clean_columns = clean_columns
        self._blank_columns: Tensor | None = None
        self._reader: Reader | None = None

    def __enter__(self) -> "Question":
        self._borrowing = ExitStack()
        self._borrowing.enter_context(self.runner.borrowing())
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._borrowing.close()
        if error_type is None:
            self.checks.finish()

    @property
    def score(self) -> Score:
        return self.interpreter.score

    @property
    def targets(self) -> Tensor:
        """Return the indices of the columns that are explained, (B,) or (B, targets)."""
        return self._bound_reader.targets

    @property
    def unit(self) -> Tensor:
        """Return the scale of each target, on the host.

        That is 1 for a confidence. For a real number it is the range that it covers under masking.
        """
        reader = self._bound_reader
        if isinstance(reader, ValueReader):
            return reader.unit.cpu().double()
        return torch.ones(reader.targets.shape, dtype=torch.float64)

    @property
    def effect_unit(self) -> Tensor:
        """Return what turns a change in a reading's `log_odds` into one in the model's own unit."""
        return self.unit / SPAN_IN_LOG_ODDS if self.reads_values else self.unit

    @property
    def quantity(self) -> str:
        """Return the word for a reading's value, as a caption shows it."""
        if self._call.against is not None:
            return "lead"  # This is the target's logit minus the rival's.
        return "value" if self.reads_values else "confidence"

    @property
    def _bound_reader(self) -> Reader:
        assert self._reader is not None, "the clean inputs must be read first"
        return self._reader

    def part(self, rows: slice) -> "Question":
        """Return the same question about some of the examples, which it numbers from 0."""
        part = copy.copy(self)
        part.batch = self.batch.select(rows)
        part.runner = self.runner.part(rows)
        part._blank_columns = None
        if self._reader is not None:
            part._reader = self._reader.select(rows)
        return part

    def parts(self, size: int) -> list["Question"]:
        """Split the question into parts of at most `size` examples."""
        return [self.part(slice(start, start + size)) for start in range(0, len(self.batch), size)]

    def with_baselines(self, baselines: Tensor) -> "Question":
        """Return the same question, with something else in the place of hidden parts."""
        question = copy.copy(self)
        question.batch = self.batch.with_baselines(baselines)
        question._blank_columns = None
        return question

    def note(self, warning: FaithfulWarning, applies: Tensor | bool = True) -> None:
        """Have the warning issued when the call ends, for the examples to which it applies."""
        if self._takes_notes:
            self.checks.note(warning, self.runner.positions, torch.as_tensor(applies))

    def without_notes(self) -> "Question":
        """Return the same question, for work whose warnings do not concern the user."""
        question = copy.copy(self)
        question._takes_notes = False
        return question

    def refuse_certainty(self, reading: Reading) -> None:
        """Raise an error if a probability was exactly 0 or 1, since its log-odds have no size."""
        has_probabilities = isinstance(self.score, Classes) and self.score.probabilities
        if has_probabilities and not self.reads_values:
            self.checks.require(_CERTAIN, (reading.log_odds.abs() < CERTAIN_LOG_ODDS).all())

    def clean_columns(self) -> Tensor:
        """Return every class's score for the clean inputs, (B, classes), on the model's scale.

        If the meaning of the output is not settled yet, the model is examined along the way.
        """
        if self._clean_columns is not None:
            return self._clean_columns
        examination = Examination(self.runner, self.batch, self.interpreter, self._many_masks)
        if self.interpreter.has_score:
            columns = examination.first_pass()
        else:
            columns = examination.run()
            self._blank_columns = examination.blank_columns
        self.interpreter.check(columns)
        self.checks.read()
        return columns

    def read_clean(
        self, targets: Sequence[Target] | None = None, distance: str | None = None
    ) -> Reading:
        """Settle what is explained, and return the reading of the clean inputs, on the host.

        Args:
            targets: Several targets in the place of the call's one. Every reading from now on then
                has a last axis, with a column for each.
            distance: The name of the distance between outputs. None is the score's default.
        """
        columns = self.clean_columns()
        if targets is None:
            target_indices = self._target_indices(self._call.target, columns)
        else:
            is_one_of_several = len(targets) > 1
            each = [self._target_indices(target, columns, is_one_of_several) for target in targets]
            target_indices = torch.stack(each, dim=1)
        self._reader = self._bind(columns, target_indices, distance)
        return self.on_host(self._reader(columns, self.batch.examples))

    def read_every_class(self) -> Reading:
        """Return the reading of every class for the clean inputs, (B, classes), on the host."""
        columns = self.clean_columns()
        return self.on_host(self.score.every_column(columns))

    def read_blank(self) -> Reading:
        """Return the reading of the blank examples, on the host."""
        examples = self.batch.examples
        if self._blank_columns is None:
            # The model gets a copy, since it may write into its input.
            return self.read_altered(lambda rows: self.batch.baselines[rows].clone(), examples)
        self.interpreter.check(self._blank_columns)
        return self.on_host(self._bound_reader(self._blank_columns, examples))

    def read_masked(self, make_masks: MakeRows, examples: Tensor) -> Reading:
        """Return the reading of these examples under full-size masks, on the host."""

        def make_rows(rows: slice) -> Tensor:
            return self.batch.for_rows(examples[rows]).blend(make_masks(rows))

        return self.read_altered(make_rows, examples)

    def read_altered(self, make_rows: MakeRows, examples: Tensor) -> Reading:
        """Return the reading of altered copies of these examples, on the host.

        The copies are made a chunk at a time, so their number does not affect the peak memory.
        """
        whole: Reading | None = None
        start = 0
        for chunk in self.runner.run_in_chunks(make_rows, examples, self.read):
            if whole is None:
                # This is allocated once, because many small tensors that are kept between a
                # model's large ones would fragment the heap.
                whole = chunk.map(lambda field: field.new_empty(len(examples), *field.shape[1:]))
            stop = start + len(chunk.log_odds)
            for whole_field, chunk_field in zip(whole, chunk, strict=True):
                whole_field[start:stop] = chunk_field
            start = stop
        assert whole is not None, "there must be at least one row"
        return self.on_host(whole)

    def read_with_gradient(
        self,
        variables: Tensor,
        make_rows: Callable[[slice, Tensor], Tensor],
        examples: Tensor,
        target_numbers: Tensor,
        rival_share: float = 1.0,
    ) -> tuple[Reading, Tensor]:
        """Return the reading of altered copies on the host, and the gradient of their log-odds.

        The first arguments are those of `Runner.differentiate`. The readings must have a last axis
        for the targets, and `target_numbers` says for each row which of them is differentiated.
        With a `rival_share` under 1, the log-odds are blended with the reader's `leads`.
        """

        def read(rows: slice, model_pass: Pass) -> tuple[Tensor, Reading]:
            columns = self.interpreter.columns(model_pass)
            reading = self._bound_reader(columns, model_pass.examples)
            leads = self._bound_reader.leads(columns, model_pass.examples)
            scores = torch.lerp(leads, reading.log_odds, rival_share)
            # Autograd keeps the indices, which it cannot do if they were made in inference mode.
            indices = target_numbers[rows, None].to(scores.device, copy=True)
            return scores.gather(1, indices), reading.map(Tensor.detach)

        chunks = self.runner.differentiate(variables, make_rows, examples, read)
        gradients, readings = zip(*chunks, strict=True)
        return self.on_host(joined(readings)), torch.cat(gradients)

    def read(self, model_pass: Pass) -> Reading:
        """Return the reading of one pass, on the model's device and with its gradients.

        If nothing has been read yet, the pass must be of the clean inputs.
        """
        columns = self.interpreter.columns(model_pass)
        if self._reader is None:
            # A model that fails on the clean inputs stops the call here.
            self.checks.read()
            self._reader = self._bind(columns, self._target_indices(self._call.target, columns))
        return self._reader(columns, model_pass.examples)

    def on_host(self, reading: Reading) -> Reading:
        """Return the reading on the CPU, in float64, and raise any error that was waiting."""
        # The fields travel to the CPU in the same transfer as the checks that were waiting.
        fields = self.checks.read(*reading)
        on_cpu = type(reading)(*fields)
        return on_cpu.map(lambda field: field.double() if field.is_floating_point() else field)

    def _target_indices(
        self, target: Target, clean_columns: Tensor, is_one_of_several: bool = False
    ) -> Tensor:
        """Return the index of the column that a target names for each example, (B,)."""
        if target is None:
            if self._baseline_is_a_class:
                raise ValueError(_CLASS_AS_BASELINE)
            targets = self.score.default_targets(clean_columns)
            if self.score.is_binary and self._prefers_column is not False:
                return targets.masked_fill(torch.as_tensor(self._prefers_column).to(targets) > 0, 1)
            return targets
        # For a model with one column, a lone 0 may mean that column. Among other targets, as in
        # [0, 1], it can only mean the first of the two classes.
        is_plain_zero = is_integer(target) and target == 0
        if self.score.is_binary and is_plain_zero and not is_one_of_several:
            raise ValueError(_AMBIGUOUS_ZERO)
        of_whole_batch = resolve_targets(
            target, self.runner.n_examples_in_call, self.score.class_shape
        )
        return of_whole_batch[self.runner.positions].to(clean_columns.device)

    def _bind(self, clean_columns: Tensor, targets: Tensor, distance: str | None = None) -> Reader:
        """Return the reader that measures later outputs against the clean ones."""
        if isinstance(self.score, Classes) and not self.reads_values:
            return self.score.bind(clean_columns, targets, distance)
        rivals = self._rival_indices(targets)
        probed_columns = self._probed_columns()
        return bind_values(self.score, [clean_columns, *probed_columns], targets, rivals, distance)

    def _rival_indices(self, targets: Tensor) -> Tensor | None:
        """Return the indices that `against` names, in the shape of the targets."""
        if self._call.against is None:
            return None
        rivals = resolve_targets(
            self._call.against, len(targets), self.score.class_shape, name="against"
        )
        # An example has one rival, however many targets it has.
        rivals = per_map(rivals.to(targets.device), targets).expand_as(targets)
        if (rivals == targets).any():
            raise NothingToExplainError(_TARGET_IS_RIVAL)
        return rivals

    def _probed_columns(self) -> Sequence[Tensor]:
        """Return the batch's columns under each of the fixed masks that measure a value's span."""
        masks = probe_masks(self.batch.cell_shape(PROBE_CELLS_PER_AXIS))
        probes, examples = torch.cartesian_prod(torch.arange(len(masks)), self.batch.examples).T

        def make_rows(rows: slice) -> Tensor:
            batch = self.batch.for_rows(examples[rows])
            return batch.blend(batch.from_cells(masks[probes[rows]]))

        columns = self.interpreter.ask(self.runner, make_rows, examples)
        self.interpreter.check(columns)
        return columns.split(len(self.batch))


def _looks_like_a_class(baselines: Baselines, batch: Batch) -> bool:
    """Tell whether the baseline is a whole number far above every input value.

    Captum's gradient methods take the target in the place where the others take the baselines, so
    such a number was probably meant as the class.
    """
    number: Any = baselines
    if isinstance(baselines, Tensor) and baselines.numel() == 1:
        number = baselines.item()
    if not is_integer(number) or not batch.is_continuous:
        return False
    return number > max(1, 1.5 * float(batch.inputs.abs().max()))
