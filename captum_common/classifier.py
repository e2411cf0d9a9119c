"""A forward function bound to one batch of inputs: the only place where models are called."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import (
    argument_tuple,
    arguments_for,
    baseline_batch,
    looks_like_a_class,
    working_dtype,
)
from .model_state import evaluating, half_precision_of, models_behind
from .notices import Notices
from .outputs import NO_HEAD, Output, OutputReader, check_output, choose_reader
from .targets import resolve_targets

BLANK_TOLERANCE = 0.02
BLANK_PASSES = (
    "The bare baseline gets about the same confidence as the input, so every mask passes and dis "
    "says nothing. Try other baselines, or another target."
)
_CLASS_AS_BASELINE = (
    "baselines is a whole number far outside the images' range. If you meant the class, pass it "
    "as target=."
)
_ONE_COLUMN = (
    "The model's one column stands for the two classes (1 - p, p), so target=0 explains 1 - p. "
    "Pass target=1 for the column itself."
)


class Classifier:
    """Scores altered copies of a batch of images, in bounded chunks, and counts the queries.

    `examples` always says, for each row, which image of the batch it is a copy of.
    """

    def __init__(
        self,
        forward_func: Callable[..., Any],
        images: Tensor,
        *,
        baselines: Any = None,
        additional_forward_args: Any = None,
        output: Output = "auto",
        batch_size: int,
        models: Sequence[nn.Module] | None = None,
    ) -> None:
        self.images = images
        self.baselines = baseline_batch(baselines, images)
        self._baseline_is_a_class = looks_like_a_class(baselines, images)
        self.batch_size = batch_size
        self.dtype = working_dtype(images)
        self.examples = torch.arange(len(images))
        self.n_queries = torch.zeros(len(images), dtype=torch.long)
        self.notices = Notices(len(images))
        self.models = models_behind(forward_func) if models is None else models
        if getattr(forward_func, "num_classes", None) == 0 and not callable(output):
            raise ValueError(NO_HEAD)
        self._forward_func = forward_func
        self._arguments = argument_tuple(additional_forward_args)
        self.has_arguments = bool(self._arguments)
        self._output = check_output(output)
        self._reader: OutputReader | None = None
        self._channels_last = False
        # NoiseTunnel and the metrics of Captum turn half-precision inputs into float32.
        half = half_precision_of(self.models) if isinstance(forward_func, nn.Module) else None
        self._input_dtype = half or images.dtype

    @contextmanager
    def session(self) -> Iterator[None]:
        """Borrow the model; on success, warn of whatever was noticed."""
        with evaluating(self.models), torch.no_grad():
            yield
        self.notices.emit()

    def run(self, images: Tensor, examples: Tensor) -> Any:
        """One forward pass, unread. The model may overwrite `images`."""
        self.n_queries.index_add_(0, examples, torch.ones_like(examples))
        images = images.to(self._input_dtype)
        if self._channels_last:
            try:
                return self._call(images.clone(memory_format=torch.channels_last), examples)
            except RuntimeError as error:
                if not any(word in str(error) for word in ("view", "contiguous", "stride")):
                    raise
                self._channels_last = False
        return self._call(images.contiguous(), examples)

    def _call(self, images: Tensor, examples: Tensor) -> Any:
        arguments = arguments_for(self._arguments, examples, len(self.images))
        return self._forward_func(images, *arguments)

    def run_other(self, images: Tensor) -> Any:
        """One forward pass on images from outside the batch, with the first example's arguments."""
        copy = images.to(self.images.device, copy=True)
        return self.run(copy, torch.zeros(len(images), dtype=torch.long))

    def log_odds(self, images: Tensor, examples: Tensor) -> Tensor:
        """One forward pass, as (rows, classes). The first must be on clean images."""
        raw = self.run(images, examples)
        return self.reader_of(raw, len(images)).log_odds(raw, len(images))

    def reader_of(self, raw: Any, n_rows: int) -> OutputReader:
        """How the model's outputs are read. The first one settles it."""
        if self._reader is None:
            self._reader = choose_reader(self._output, raw, n_rows)
        return self._reader

    def score(self, make_images: Callable[[slice], Tensor], examples: Tensor) -> Iterator[Tensor]:
        """Log-odds on the CPU, a chunk at a time, of the images that are made for each chunk."""
        for start in range(0, len(examples), self.batch_size):
            rows = slice(start, start + self.batch_size)
            yield self.log_odds(make_images(rows), examples[rows]).cpu().double()

    def score_masked(self, make_masks: Callable[[slice], Tensor], examples: Tensor) -> Tensor:
        """Log-odds, (rows, classes), of the images under masks that are made for each chunk."""
        chunks = self.score(lambda rows: self.masked(make_masks(rows), examples[rows]), examples)
        return torch.cat(list(chunks))

    def score_clean(self) -> Tensor:
        chunks = self.score(lambda rows: self.images[rows].clone(), self.examples)
        clean = torch.cat(list(chunks))
        self.check_arguments(min(len(clean), self.batch_size))
        return clean

    def score_baselines(self) -> Tensor:
        chunks = self.score(lambda rows: self.baselines[rows].clone(), self.examples)
        return torch.cat(list(chunks))

    def masked(self, masks: Tensor, examples: Tensor) -> Tensor:
        """baseline + mask * (image - baseline), for masks of shape (rows, 1 or C, ...)."""
        first = int(examples[0])
        # Rows of one example, the usual case, need no copies of it.
        rows = slice(first, first + 1) if (examples == first).all() else examples
        images, baselines = self.images[rows], self.baselines[rows]
        return torch.addcmul(baselines, masks.to(baselines), images - baselines)

    def targets(self, target: Any, clean: Tensor, examples: Tensor | None = None) -> Tensor:
        """The classes to explain, for the examples whose scores `clean` holds (all by default)."""
        if target is None:
            for example in range(len(self.images)) if self._baseline_is_a_class else ():
                self.notices.add(_CLASS_AS_BASELINE, example)
            return clean.argmax(1).cpu()
        targets = resolve_targets(target, len(self.images), self.reader.class_shape)
        if self.reader.shape == (1,) and not targets.any():
            for example in range(len(targets)):
                self.notices.add(_ONE_COLUMN, example)
        return targets if examples is None else targets[examples]

    @property
    def reader(self) -> OutputReader:
        assert self._reader is not None, "the clean images are scored first"
        return self._reader

    def try_channels_last(self, clean: Tensor) -> None:
        """Feed a convolutional model channels-last from now on, if that gives the same scores.

        It is faster on a CPU, but breaks models that call `view`; `run` goes back if so.
        The probe costs one query.
        """
        convolutions = sum(isinstance(m, nn.Conv2d) for top in self.models for m in top.modules())
        on_cpu = self.images.device.type == "cpu" and self._input_dtype == torch.float32
        if convolutions < 2 or self.images.ndim != 4 or not on_cpu:
            return
        self._channels_last = True
        again = self.log_odds(self.images[:1].clone(), self.examples[:1])
        self._channels_last &= torch.allclose(again.cpu().double(), clean[:1], 1e-3, 1e-3)

    def check_arguments(self, n_rows: int) -> None:
        """A pass of `n_rows` gave as many classes: was a shared tensor cut into rows?

        One more pass, with another number of rows, lets the reader tell.
        """
        if self.has_arguments and self.reader.shape == (n_rows,) and self.batch_size > 1:
            examples = torch.zeros(2 if n_rows == 1 else 1, dtype=torch.long)
            self.log_odds(self.images[examples], examples)
