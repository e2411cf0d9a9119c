"""`Forward`: the only caller of models."""

import copy
from collections.abc import Callable, Iterator, Sequence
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
    rows_per_pass,
    working_dtype,
)
from .layout import Axes, as_given, check_axes, warn_of_unlikely_layout
from .maps import per_map
from .model_state import borrowed, half_precision_of, models_behind
from .notices import Notices
from .outputs import NO_HEAD
from .readings import Reading
from .scores import VALUE_KINDS, Classes, Output, Reader, Score, check_output, choose_score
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
        internal_batch_size: int | None = None,
        perturbations_per_eval: int | None = None,
        models: Sequence[nn.Module] | None = None,
        gradients: bool = False,
    ) -> None:
        self.axes = check_axes(input_axes)
        self.images = images = image_batch(inputs, self.axes)
        if self.axes is None:
            warn_of_unlikely_layout(tuple(images.shape))
        self.baselines = baseline_batch(baselines, images, self.axes)
        self.batch_size = rows_per_pass(images, internal_batch_size, perturbations_per_eval)
        self.dtype = working_dtype(images)
        self.models = models_behind(forward_func) if models is None else models
        self.arguments = argument_tuple(additional_forward_args)
        self.n_queries = np.zeros(len(images), dtype=np.int64)
        self.places = range(len(images))  # of its examples in the whole batch
        if output == "auto":
            output = getattr(forward_func, "output_kind", output)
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
        self._n_examples, self._notices = len(images), Notices(len(images))
        self._baseline_is_a_class = looks_like_a_class(baselines, images)
        self._reader: Reader | ValueReader | None = None
        # NoiseTunnel and the metrics of Captum turn half-precision inputs into float32.
        half = half_precision_of(self.models) if isinstance(forward_func, nn.Module) else None
        self._input_dtype = half or images.dtype

    def __enter__(self) -> "Forward":
        self._borrowing = ExitStack()
        self._borrowing.enter_context(borrowed(self.models, self._gradients))
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        self._borrowing.close()
        if error is None:
            self._notices.emit()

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
        return self._reader.unit.cpu().double()

    @property
    def quantity(self) -> str:
        """What a reading's value is, for a caption."""
        if self._against is not None:
            return "lead"
        return "value" if self.reads_values else "confidence"

    def parts(self, size: int) -> Iterator["Forward"]:
        """The same call for `size` examples at a time, which each part numbers from 0."""
        for start in range(0, len(self.images), size):
            part, rows = copy.copy(self), slice(start, start + size)
            for name in ("images", "baselines", "n_queries", "places"):
                setattr(part, name, getattr(self, name)[rows])
            if self._reader is not None:
                part._reader = self._reader.of(rows)
            yield part

    def note(self, message: str, where: Tensor | bool = True) -> None:
        """Warn of these examples when the call ends."""
        for example in self.examples[torch.as_tensor(where).cpu().expand(len(self.images))]:
            self._notices.add(message, self.places[example])

    def run(self, images: Tensor, examples: Tensor | None = None) -> Pass:
        """One pass, by default with the first example's arguments. It may overwrite `images`."""
        examples = torch.zeros(len(images), dtype=torch.long) if examples is None else examples
        np.add.at(self.n_queries, examples.numpy(), 1)
        images = images.to(self._input_dtype)
        arguments = arguments_for(self.arguments, examples + self.places[0], self._n_examples)
        if self._learnt.channels_last:
            try:
                fed = images.clone(memory_format=torch.channels_last)
                return Pass(self._forward_func(fed, *arguments), examples)
            except RuntimeError as error:
                if not any(word in str(error) for word in ("view", "contiguous", "stride")):
                    raise
                self._learnt.channels_last = False
        return Pass(self._forward_func(as_given(images, self.axes), *arguments), examples)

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
        return self.score.columns(done.raw, len(done.examples))

    def read(self, done: Pass) -> Reading:
        """On the model's device, and with gradients. If it is the first, it must be clean."""
        columns = self.columns(done)
        self._reader = self._reader or self._bind(columns, self._indices(self._target, columns))
        return self._reader(columns, done.examples)

    def clean_columns(self) -> Tensor:
        clean = self._columns_of(lambda rows: self.images[rows], self.examples)
        self.check_arguments(min(len(self.images), self.batch_size))
        return clean

    def read_clean(
        self, targets: Sequence[Any] | None = None, distance: str | None = None
    ) -> Reading:
        """On the host. With `targets` in place of the one target, readings have a column each."""
        clean = self.clean_columns()
        indices = [self._indices(target, clean) for target in targets or [self._target]]
        chosen = indices[0] if targets is None else torch.stack(indices, dim=1)
        self._reader = self._bind(clean, chosen, distance)
        return self._reader(clean, self.examples).on_host()

    def read_every_class(self) -> Reading:
        """On the host, (B, classes), for the clean images."""
        clean = self.clean_columns()
        return self.score.every_column(clean).on_host()

    def measure_values(self) -> None:
        """Find the span of a value now, so that its queries do not run under a method's hooks."""
        if self.reads_values:
            self.read_clean()

    def read_blank(self) -> Reading:
        return self.read_altered(lambda rows: self.baselines[rows].clone(), self.examples)

    def read_altered(self, make_images: MakeRows, examples: Tensor) -> Reading:
        """On the host, for images that are made a chunk at a time."""
        whole = None
        for start in range(0, len(examples), self.batch_size):
            rows = slice(start, start + self.batch_size)
            chunk = self.read(self.run(make_images(rows), examples[rows]))
            # Allocated once: small tensors kept between a model's large ones fragment the heap.
            whole = whole or chunk.map(lambda part: part.new_empty(len(examples), *part.shape[1:]))
            for column, part in zip(whole, chunk, strict=True):
                column[rows] = part
        assert whole is not None, "there is at least one row"
        return whole.on_host()

    def read_masked(self, make_masks: MakeRows, examples: Tensor) -> Reading:
        return self.read_altered(
            lambda rows: self.masked(make_masks(rows), examples[rows]), examples
        )

    def masked(self, masks: Tensor, examples: Tensor) -> Tensor:
        """baseline + mask * (image - baseline), for masks of shape (rows, 1 or C, ...)."""
        first = int(examples[0])
        # Rows of one example, the usual case, need no copies of it.
        rows = slice(first, first + 1) if (examples == first).all() else examples
        images, baselines = self.images[rows], self.baselines[rows]
        return torch.addcmul(baselines, masks.to(baselines), images - baselines)

    def try_channels_last(self) -> None:
        """Feed a convolutional model channels-last from now on, if that gives the same scores.

        It is faster on a CPU, but breaks models that call `view`; `run` goes back if so.
        The probe costs one query.
        """
        convolutions = sum(isinstance(m, nn.Conv2d) for top in self.models for m in top.modules())
        on_cpu = self.images.device.type == "cpu" and self._input_dtype == torch.float32
        if convolutions > 1 and self.images.ndim == 4 and self.axes in (None, "BCHW") and on_cpu:
            assert self._reader is not None, "the clean images come first"
            self._learnt.channels_last = True
            again = self.columns(self.run(self.images[:1].clone()))
            self._learnt.channels_last &= self._reader.reads_as_clean(again)

    def check_arguments(self, n_rows: int) -> None:
        """A pass of `n_rows` gave as many classes: was a shared tensor cut into rows?

        One more pass, with another number of rows, lets the score tell.
        """
        if self.arguments and self.score.shape == (n_rows,) and self.batch_size > 1:
            self.columns(self.run(self.images[[0, 0] if n_rows == 1 else [0]]))

    def _columns_of(self, make_images: Callable[[Tensor], Tensor], examples: Tensor) -> Tensor:
        chunks = torch.arange(len(examples)).split(self.batch_size)
        return torch.cat([self.columns(self.run(make_images(r), examples[r])) for r in chunks])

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
        self.note(_ONE_COLUMN, self.score.is_binary and not every.any())
        return every[self.places].to(clean.device)


def remembering(model: Callable[[Tensor], Any], images: Tensor) -> Callable[[Tensor], Any]:
    """The model, which runs on these very images once however often it is asked to."""
    outputs: list[Any] = []

    def forward(given: Tensor) -> Any:
        if not torch.equal(given, images):
            return model(given)
        if not outputs:
            outputs.append(model(given))
        return outputs[0]

    return forward
