"""`Forward`: the only caller of models."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .arguments import (
    Axes,
    Call,
    argument_tuple,
    arguments_for,
    as_given,
    baseline_batch,
    check_axes,
    image_batch,
    looks_like_a_class,
    working_dtype,
)
from .checks import DeferredChecks, is_integer
from .chunks import Chunks, is_out_of_memory, rows_per_pass
from .examination import Answers, OneRowOnlyError, contrasts, settled
from .maps import per_map
from .model_state import borrowed, half_precision_of, models_behind
from .precision import DType, autocast, check_dtype
from .score.classes import (
    VALUE_KINDS,
    Classes,
    Output,
    Reader,
    Score,
    check_output,
    choose_score,
    declared_output,
    resolve_targets,
)
from .score.outputs import NO_HEAD, field_of, unwrap
from .score.readings import Reading
from .score.values import ValueReader, Values, bind_values, probe_masks
from .warnings import FaithfulWarning

MakeRows = Callable[[slice], Tensor]
_CLASS_AS_BASELINE = (
    "baselines is a whole number far outside the images' range. If you meant the class, pass it "
    "as target=. If you meant the baseline, write it as a float."
)
_ONE_COLUMN = (
    "The model's one column stands for the two classes (1 - p, p), so target=0 could mean the "
    "column or its opposite. Pass target=1 for the column, or a list with a 0 for each example, "
    "such as target=[0], for the opposite."
)
_ONE_ROW_ONLY = (
    "The model takes one image, and fails on a batch ({error}). Pass internal_batch_size=1 to "
    "attribute, or max_examples_per_batch=1 to a metric."
)
_OWN_RIVAL = (
    "against is the very class that is explained (without target=, the predicted one), so the "
    "difference is zero. Name another class."
)


class NothingToExplainError(ValueError):
    """The question has no answer for this image. For another image, it may."""


class Pass(NamedTuple):
    """What the model returned, and for each row the example that it is a copy of."""

    raw: Any
    examples: Tensor


@dataclass
class _Learnt:
    """Of the model, during a call. The parts of a batch share it."""

    score: Score | None = None
    channels_last: bool = False
    names_logits: bool = False
    rounding: float = 0.0  # the step of the output's number format


class Question:
    """A model and a batch of images, for one call.

    `with` borrows the model, gives it back as it was, and warns of whatever was noted. Altered
    copies of the images run in bounded chunks, and are counted. The clean images come first, since
    they settle what the output means and which class is explained.

    Images, masks and checks stay on the device. `examples`, and the readings that are said to be
    on the host, are on the CPU, and cost one transfer however many chunks they took.
    """

    def __init__(
        self,
        forward_func: Callable[..., Any],
        call: Call,
        *,
        output: Output | Score = "auto",
        input_axes: Axes = None,
        dtype: DType = None,
        models: Sequence[nn.Module] | None = None,
        gradients: bool = False,
        clean: Tensor | None = None,
        samples: bool = False,
    ) -> None:
        """`clean` holds the clean images' columns, if they are known. `samples` says that many
        masks will follow, so that the fastest memory format is worth a trial."""
        inputs, baselines, target, against = call.inputs, call.baselines, call.target, call.against
        additional_forward_args = call.additional_forward_args
        internal_batch_size, perturbations_per_eval = (
            call.internal_batch_size,
            call.perturbations_per_eval,
        )
        self.axes = check_axes(input_axes)
        self.images = images = image_batch(inputs, self.axes)
        self.baselines = baseline_batch(baselines, images, self.axes)
        self.dtype = working_dtype(images)
        self.models = models_behind(forward_func) if models is None else models
        # NoiseTunnel and the metrics of Captum turn half-precision inputs into float32. A function
        # may need them so, and then autocast brings them to its model.
        half, is_module = half_precision_of(self.models), isinstance(forward_func, nn.Module)
        self._input_dtype = half if half and is_module else images.dtype
        self._autocast = check_dtype(dtype) or (None if self._input_dtype == half else half)
        self._clean = clean
        self._samples = samples
        self._blank: Tensor | None = None  # every baseline's columns, once they are known
        kind = (images.shape[1:], images.device, images.dtype, self._autocast, gradients)
        most_rows = rows_per_pass(images, internal_batch_size, perturbations_per_eval, gradients)
        self.chunks = Chunks(most_rows, self.models, kind)
        self.arguments = argument_tuple(additional_forward_args)
        self.n_queries = np.zeros(len(images), dtype=np.int64)
        self.places = range(len(images))  # of its examples in the whole batch
        if output == "auto":
            output = declared_output(forward_func)
        self._learnt = _Learnt(output if isinstance(output, Score) else None)
        self._output = "auto" if self._learnt.score else check_output(output)
        values = output in VALUE_KINDS or isinstance(output, Values)
        if (
            getattr(forward_func, "num_classes", None) == 0
            and isinstance(output, str)
            and not values
        ):
            raise ValueError(NO_HEAD)
        self.reads_values, self._against = values or against is not None, against
        self._forward_func, self._target, self._gradients = forward_func, target, gradients
        self._n_examples = len(images)
        self.checks = DeferredChecks(len(images))
        self._baseline_is_a_class = looks_like_a_class(baselines, images)
        self._reader: Reader | ValueReader | None = None

    def __enter__(self) -> "Question":
        self._borrowing = ExitStack()
        self._borrowing.enter_context(borrowed(self.models, self._gradients))
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        self._borrowing.close()
        if error is None:
            self.checks.finish()

    @property
    def batch_size(self) -> int:
        return self.chunks.size

    @property
    def examples(self) -> Tensor:
        return torch.arange(len(self.images))

    @property
    def score(self) -> Score:
        assert self._learnt.score is not None, "the clean images come first"
        return self._learnt.score

    @property
    def targets(self) -> Tensor:
        assert self._reader is not None, "the clean images come first"
        return self._reader.targets

    @property
    def unit(self) -> Tensor:
        """For each target, on the host: 1 for a confidence, and the span of a value."""
        assert self._reader is not None, "the clean images come first"
        if not self.reads_values:
            return torch.ones(self.targets.shape, dtype=torch.float64)
        return self._reader.unit.cpu().double()

    @property
    def quantity(self) -> str:
        """What a reading's value is, for a caption."""
        if self._against is not None:
            return "lead"
        return "value" if self.reads_values else "confidence"

    def part(self, rows: slice) -> "Question":
        """The same call for some of the examples, which the part numbers from 0."""
        part = copy.copy(self)
        for name in ("images", "baselines", "n_queries", "places"):
            setattr(part, name, getattr(self, name)[rows])
        part._blank = None
        if self._reader is not None:
            part._reader = self._reader.of(rows)
        return part

    def parts(self, size: int) -> list["Question"]:
        return [self.part(slice(start, start + size)) for start in range(0, len(self.images), size)]

    def note(self, warning: FaithfulWarning, where: Tensor | bool = True) -> None:
        """Warn of these examples when the call ends."""
        self.checks.note(warning, self.places, torch.as_tensor(where))

    def run(self, images: Tensor, examples: Tensor | None = None) -> Pass:
        """One pass, by default with the first example's arguments. It may overwrite `images`."""
        examples = torch.zeros(len(images), dtype=torch.long) if examples is None else examples
        arguments = arguments_for(self.arguments, examples + self.places[0], self._n_examples)
        with autocast(images.device, self._autocast):
            raw = self._call(images.to(self._input_dtype), arguments)
        np.add.at(self.n_queries, examples.numpy(), 1)
        return Pass(raw, examples)

    def _call(self, images: Tensor, arguments: Sequence[Any]) -> Any:
        if self._learnt.channels_last:
            try:
                fed = images.clone(memory_format=torch.channels_last)
                return self._forward_func(fed, *arguments)
            except RuntimeError as error:
                if not any(word in str(error) for word in ("view", "contiguous", "stride")):
                    raise
                self._learnt.channels_last = False
        return self._forward_func(as_given(images, self.axes), *arguments)

    def wrap_model(self, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """For the rest of this call."""
        self._forward_func = wrapper(self._forward_func)

    def run_other(self, images: Tensor) -> Any:
        """The raw output for images from outside the batch."""
        return self.run(images.to(self.images.device, copy=True)).raw

    def columns(self, done: Pass) -> Tensor:
        """Every class's score, (rows, classes), on the model's own scale."""
        return self._checked(self._unchecked_columns(done))

    def _unchecked_columns(self, done: Pass) -> Tensor:
        learnt = self._learnt
        n_rows = len(done.examples)
        if learnt.score is None:
            learnt.score = choose_score(self._output, done.raw, n_rows)
            learnt.names_logits = field_of(done.raw, "logits") is not None
            scores = self._output(done.raw) if callable(self._output) else done.raw
            learnt.rounding = torch.finfo(unwrap(scores).dtype).eps
        return learnt.score.columns(done.raw, n_rows)

    def _checked(self, columns: Tensor) -> Tensor:
        for message, holds in self.score.requirements(columns).items():
            self.checks.require(message, holds)
        return columns

    def read(self, done: Pass) -> Reading:
        """On the model's device, and with gradients. If it is the first, it must be clean."""
        columns = self.columns(done)
        if self._reader is None:
            self.checks.read()  # a model that fails on the clean images stops the call here
            self._reader = self._bind(columns, self._indices(self._target, columns))
        return self._reader(columns, done.examples)

    def clean_columns(self) -> Tensor:
        if self._clean is not None:
            return self._clean
        clean = self._checked(self._ask_first() if self._learnt.score else self._examine())
        self.checks.read()
        return clean

    @property
    def settled_output(self) -> Output:
        """This `output` says what the clean images have shown, for later calls on the model."""
        if self._output != "auto":
            return self._output
        return "probabilities" if getattr(self.score, "probabilities", False) else "logits"

    def _examine(self) -> Tensor:
        """Return the clean columns, once a second pass has shown that they can be relied on."""
        try:
            clean = self._ask_first()
            answers = self._ask_again(clean)
        except (AssertionError, RuntimeError) as error:
            if self.batch_size == 1 or is_out_of_memory(error) or not self._takes_one_row_only():
                raise
            raise OneRowOnlyError(_ONE_ROW_ONLY.format(error=str(error).strip())) from error
        score = self.score
        if not answers.agree(score):
            answers.check_steady(score, self._ask_clean().cpu())
        if self._output == "auto" and not self._learnt.names_logits:
            assert isinstance(score, Classes)
            self._learnt.score = settled(score, answers, self._forward_func, self._ask_contrasts)
        return clean

    def _ask_first(self) -> Tensor:
        clean = self._ask_clean()
        self.check_arguments(min(len(self.images), self.batch_size))
        return clean

    def _ask_clean(self) -> Tensor:
        return self._ask(lambda rows: self.images[rows], self.examples)

    def _ask_again(self, clean: Tensor, may_convert: bool = True) -> Answers:
        """Ask about the first image, or a sampler's every image, beside its baseline.

        The pass is also the trial of channels-last, which is faster on a CPU, and which stays on
        if the answers agree. It breaks models that call `view`; `run` goes back if so.
        """
        self._learnt.channels_last = may_convert and self._may_gain_from_channels_last()
        n_asked = len(self.images) if self._samples else 1
        pairs = [rows[n] for n in range(n_asked) for rows in (self.images, self.baselines)]
        both = self._ask(
            lambda rows: torch.stack([pairs[row] for row in rows.tolist()]),
            torch.arange(n_asked).repeat_interleave(2),
        )
        self._blank = both[1::2] if n_asked == len(self.images) else None
        formats = (self._input_dtype, self._autocast or self._input_dtype, torch.float32)
        rounding = max(self._learnt.rounding, *(torch.finfo(dtype).eps for dtype in formats))
        first, second = self.checks.read(self._checked(clean), both)
        answers = Answers(first, second[::2], second[1::2], rounding)
        if self._learnt.channels_last and not answers.agree(self.score):
            return self._ask_again(clean, may_convert=False)
        return answers

    def _may_gain_from_channels_last(self) -> bool:
        convolutions = sum(isinstance(m, nn.Conv2d) for top in self.models for m in top.modules())
        on_cpu = self.images.device.type == "cpu" and self._input_dtype == torch.float32
        is_planar = self.images.ndim == 4 and self.axes in (None, "BCHW")
        return self._samples and convolutions >= 2 and on_cpu and is_planar

    def _ask_contrasts(self) -> Tensor:
        variants = contrasts(self.images[0], self.baselines[0])
        return self._ask(variants.__getitem__, torch.zeros(len(variants), dtype=torch.long)).cpu()

    def _takes_one_row_only(self) -> bool:
        def takes(rows: list[int]) -> bool:
            try:
                self.run(self.images[rows])
            except (AssertionError, RuntimeError):
                return False
            return True

        self._learnt.channels_last = False
        return takes([0]) and not takes([0, 0])

    def read_clean(
        self, targets: Sequence[Any] | None = None, distance: str | None = None
    ) -> Reading:
        """On the host. With `targets` in place of the one target, readings have a column each."""
        clean = self.clean_columns()
        wanted = targets or [self._target]
        indices = [self._indices(target, clean, alone=len(wanted) == 1) for target in wanted]
        chosen = indices[0] if targets is None else torch.stack(indices, dim=1)
        self._reader = self._bind(clean, chosen, distance)
        return self.on_host(self._reader(clean, self.examples))

    def read_every_class(self) -> Reading:
        """On the host, (B, classes), for the clean images."""
        clean = self.clean_columns()
        return self.on_host(self.score.every_column(clean))

    def measure_values(self) -> None:
        """Find the span of a value now, so that its queries do not run under a method's hooks."""
        if self.reads_values:
            self.read_clean()

    def read_blank(self) -> Reading:
        if self._blank is not None and self._reader is not None:
            return self.on_host(self._reader(self._checked(self._blank), self.examples))
        return self.read_altered(lambda rows: self.baselines[rows].clone(), self.examples)

    def read_altered(self, make_images: MakeRows, examples: Tensor) -> Reading:
        """On the host, for images that are made a chunk at a time."""

        def read(rows: slice) -> tuple[slice, Reading]:
            return rows, self.read(self.run(make_images(rows), examples[rows]))

        whole = None
        for rows, chunk in self.chunks.map(read, len(examples)):
            # Allocated once: small tensors kept between a model's large ones fragment the heap.
            whole = whole or chunk.map(lambda part: part.new_empty(len(examples), *part.shape[1:]))
            for column, part in zip(whole, chunk, strict=True):
                column[rows] = part
        assert whole is not None, "there is at least one row"
        return self.on_host(whole)

    def read_masked(self, make_masks: MakeRows, examples: Tensor) -> Reading:
        return self.read_altered(
            lambda rows: self.masked(make_masks(rows), examples[rows]), examples
        )

    def masked(self, masks: Tensor, examples: Tensor) -> Tensor:
        """baseline + mask * (image - baseline), for masks of shape (rows, 1 or C, ...)."""
        first, *others = set(examples.tolist())
        # Rows of one example, the usual case, need no copies of it.
        rows = examples if others else slice(first, first + 1)
        images, baselines = self.images[rows], self.baselines[rows]
        return torch.addcmul(baselines, masks.to(baselines), images - baselines)

    def check_arguments(self, n_rows: int) -> None:
        """A pass of `n_rows` gave as many classes: was a shared tensor cut into rows?

        One more pass, with another number of rows, lets the score tell.
        """
        if self.arguments and self.score.shape == (n_rows,) and self.batch_size > 1:
            self.columns(self.run(self.images[[0, 0] if n_rows == 1 else [0]]))

    def _ask(self, make_images: Callable[[Tensor], Tensor], examples: Tensor) -> Tensor:
        """Return the unchecked columns of images that are made a chunk at a time."""

        def columns(rows: slice) -> Tensor:
            images = make_images(torch.arange(len(examples))[rows])
            return self._unchecked_columns(self.run(images, examples[rows]))

        return torch.cat([*self.chunks.map(columns, len(examples))])

    def on_host(self, reading: Reading) -> Reading:
        """On the CPU, in float64."""
        parts = self.checks.read(*reading)
        return type(reading)(*(p.double() if p.is_floating_point() else p for p in parts))

    def _bind(
        self, clean: Tensor, targets: Tensor, distance: str | None = None
    ) -> Reader | ValueReader:
        if isinstance(self.score, Classes) and self._against is None:
            return self.score.bind(clean, targets, distance)
        rivals = None
        if self._against is not None:
            every = resolve_targets(self._against, len(clean), self.score.class_shape, "against")
            rivals = per_map(every.to(clean.device), targets).expand_as(targets)
            if (rivals == targets).any():
                raise NothingToExplainError(_OWN_RIVAL)
        masks = probe_masks(self.images.shape[2:])
        probes, examples = torch.cartesian_prod(torch.arange(len(masks)), self.examples).T
        probed = self._ask(lambda r: self.masked(masks[probes[r]], examples[r]), examples)
        seen = [clean, *self._checked(probed).split(len(clean))]
        return bind_values(self.score, seen, targets, rivals, distance)

    def _indices(self, target: Any, clean: Tensor, alone: bool = True) -> Tensor:
        """Return a column for each example. `alone` is false for one of several targets."""
        if target is None:
            if self._baseline_is_a_class:
                raise ValueError(_CLASS_AS_BASELINE)
            return self.score.default_targets(clean)
        if self.score.is_binary and alone and is_integer(target) and target == 0:
            raise ValueError(_ONE_COLUMN)
        every = resolve_targets(target, self._n_examples, self.score.class_shape)
        return every[self.places].to(clean.device)
