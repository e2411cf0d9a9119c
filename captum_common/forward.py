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
    argument_tuple,
    arguments_for,
    baseline_batch,
    image_batch,
    looks_like_a_class,
    working_dtype,
)
from .chunks import Chunks, rows_per_pass
from .findings import Findings
from .layout import Axes, as_given, check_axes, warn_of_unlikely_layout
from .maps import per_map
from .model_state import borrowed, half_precision_of, models_behind
from .outputs import NO_HEAD
from .precision import DType, autocast, check_dtype
from .readings import Reading
from .scores import (
    VALUE_KINDS,
    Classes,
    Output,
    Reader,
    Score,
    check_output,
    choose_score,
    declared_output,
)
from .targets import resolve_targets
from .values import ValueReader, Values, bind_values, probe_masks

MakeRows = Callable[[slice], Tensor]
_CLASS_AS_BASELINE = (
    "baselines is a whole number far outside the images' range. If you meant the class, pass it "
    "as target=."
)
_ONE_COLUMN = (
    "The model's one column stands for the two classes (1 - p, p), so target=0 explains 1 - p. "
    "Pass target=1 for the column itself."
)
_OWN_RIVAL = (
    "against is the very class that is explained (without target=, the predicted one), so the "
    "difference is zero. Name another class."
)


class Pass(NamedTuple):
    """What the model returned, and for each row the example that it is a copy of."""

    raw: Any
    examples: Tensor


@dataclass
class _Learnt:
    """Of the model, during a call. The parts of a batch share it."""

    score: Score | None = None
    channels_last: bool = False


class Forward:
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
        inputs: Any,
        baselines: Any = None,
        additional_forward_args: Any = None,
        target: Any = None,
        *,
        output: Output | Score = "auto",
        against: Any = None,
        input_axes: Axes = None,
        dtype: DType = None,
        internal_batch_size: int | None = None,
        perturbations_per_eval: int | None = None,
        models: Sequence[nn.Module] | None = None,
        gradients: bool = False,
        clean: Tensor | None = None,
    ) -> None:
        """`clean` holds the clean images' columns, if they are known."""
        self.axes = check_axes(input_axes)
        self.images = images = image_batch(inputs, self.axes)
        if self.axes is None:
            warn_of_unlikely_layout(tuple(images.shape))
        self.baselines = baseline_batch(baselines, images, self.axes)
        self.dtype = working_dtype(images)
        self.models = models_behind(forward_func) if models is None else models
        # NoiseTunnel and the metrics of Captum turn half-precision inputs into float32. A function
        # may need them so, and then autocast brings them to its model.
        half, is_module = half_precision_of(self.models), isinstance(forward_func, nn.Module)
        self._input_dtype = half if half and is_module else images.dtype
        self._autocast = check_dtype(dtype) or (None if self._input_dtype == half else half)
        self._clean = clean
        kind = (images.shape[1:], images.device, images.dtype, self._autocast, gradients)
        most_rows = rows_per_pass(images, internal_batch_size, perturbations_per_eval)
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
        self._n_examples, self.findings = len(images), Findings(len(images))
        self._baseline_is_a_class = looks_like_a_class(baselines, images)
        self._reader: Reader | ValueReader | None = None

    def __enter__(self) -> "Forward":
        self._borrowing = ExitStack()
        self._borrowing.enter_context(borrowed(self.models, self._gradients))
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        self._borrowing.close()
        if error is None:
            self.findings.read()
            self.findings.notices.emit()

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

    def part(self, rows: slice) -> "Forward":
        """The same call for some of the examples, which the part numbers from 0."""
        part = copy.copy(self)
        for name in ("images", "baselines", "n_queries", "places"):
            setattr(part, name, getattr(self, name)[rows])
        if self._reader is not None:
            part._reader = self._reader.of(rows)
        return part

    def parts(self, size: int) -> list["Forward"]:
        return [self.part(slice(start, start + size)) for start in range(0, len(self.images), size)]

    def note(self, message: str, where: Tensor | bool = True) -> None:
        """Warn of these examples when the call ends."""
        self.findings.note(message, self.places, torch.as_tensor(where))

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
        if self._learnt.score is None:
            n_rows = len(done.examples)
            self._learnt.score = choose_score(self._output, done.raw, n_rows, self._forward_func)
        columns = self.score.columns(done.raw, len(done.examples))
        for message, holds in self.score.requirements(columns).items():
            self.findings.require(message, holds)
        return columns

    def read(self, done: Pass) -> Reading:
        """On the model's device, and with gradients. If it is the first, it must be clean."""
        columns = self.columns(done)
        if self._reader is None:
            self.findings.read()  # a model that fails on the clean images stops the call here
            self._reader = self._bind(columns, self._indices(self._target, columns))
        return self._reader(columns, done.examples)

    def clean_columns(self) -> Tensor:
        if self._clean is not None:
            return self._clean
        clean = self._columns_of(lambda rows: self.images[rows], self.examples)
        self.check_arguments(min(len(self.images), self.batch_size))
        self.findings.read()
        return clean

    def read_clean(
        self, targets: Sequence[Any] | None = None, distance: str | None = None
    ) -> Reading:
        """On the host. With `targets` in place of the one target, readings have a column each."""
        clean = self.clean_columns()
        indices = [self._indices(target, clean) for target in targets or [self._target]]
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

    def try_channels_last(self, clean: Reading, with_blank: bool = False) -> Reading | None:
        """Feed a convolutional model channels-last from now on, if it reads as `clean` that way.

        It is faster on a CPU, but breaks models that call `view`; `run` goes back if so. The trial
        costs a query per example. The blank images can share its pass, and are read if it succeeds.
        """
        convolutions = sum(isinstance(m, nn.Conv2d) for top in self.models for m in top.modules())
        on_cpu = self.images.device.type == "cpu" and self._input_dtype == torch.float32
        if (
            convolutions < 2
            or self.images.ndim != 4
            or self.axes not in (None, "BCHW")
            or not on_cpu
        ):
            return None
        self._learnt.channels_last, n = True, len(self.images)
        images = [*self.images, *self.baselines[: n * with_blank]]
        both = self.read_altered(
            lambda rows: torch.stack(images[rows]), self.examples.repeat(1 + with_blank)
        )
        slack = 1e-2 if self._autocast is None else 0.3
        self._learnt.channels_last &= np.allclose(
            both.log_odds[:n].numpy(), clean.log_odds.numpy(), 1e-3, slack
        )
        return both.at(slice(n, None)) if with_blank and self._learnt.channels_last else None

    def check_arguments(self, n_rows: int) -> None:
        """A pass of `n_rows` gave as many classes: was a shared tensor cut into rows?

        One more pass, with another number of rows, lets the score tell.
        """
        if self.arguments and self.score.shape == (n_rows,) and self.batch_size > 1:
            self.columns(self.run(self.images[[0, 0] if n_rows == 1 else [0]]))

    def _columns_of(self, make_images: Callable[[Tensor], Tensor], examples: Tensor) -> Tensor:
        def columns(rows: slice) -> Tensor:
            return self.columns(
                self.run(make_images(torch.arange(len(examples))[rows]), examples[rows])
            )

        return torch.cat([*self.chunks.map(columns, len(examples))])

    def on_host(self, reading: Reading) -> Reading:
        """On the CPU, in float64."""
        parts = self.findings.read(*reading)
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
                raise ValueError(_OWN_RIVAL)
        masks = probe_masks(self.images.shape[2:])
        probes, examples = torch.cartesian_prod(torch.arange(len(masks)), self.examples).T
        probed = self._columns_of(lambda r: self.masked(masks[probes[r]], examples[r]), examples)
        seen = [clean, *probed.split(len(clean))]
        return bind_values(self.score, seen, targets, rivals, distance)

    def _indices(self, target: Any, clean: Tensor) -> Tensor:
        if target is None:
            self.note(_CLASS_AS_BASELINE, self._baseline_is_a_class)
            return self.score.default_targets(clean)
        every = resolve_targets(target, self._n_examples, self.score.class_shape)
        self.note(_ONE_COLUMN, self.score.is_binary and not any(every.tolist()))
        return every[self.places].to(clean.device)
