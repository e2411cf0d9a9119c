"""The runner is the only caller of models.

It borrows a model, splits the work into chunks that fit in memory, counts the queries, and gives
the model back (see `model_state.py`). A "row" is one entry of the batch axis, such as one masked
image, and a "query" is one row that goes through the model. A "pass" is one call of the model.
"""

import copy
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .arguments import Call, DType, argument_for_rows, argument_tuple, autocast, check_dtype
from .checks import check_integer
from .model_state import borrowed, half_precision_of, models_behind

ModelFunction = Callable[..., Any]
# A function that makes the inputs for some rows of a job, so that they need not all exist at once.
MakeRows = Callable[[slice], Tensor]
Result = TypeVar("Result")


class _PassLimit(NamedTuple):
    """This limits the size of a pass: the total number of input values, and the number of rows."""

    values: int
    rows: int


# A 3 x 224 x 224 image has 150,528 values. On a CPU, passes of eight such images ran fastest. A GPU
# needs more to be kept busy.
_ON_CPU = _PassLimit(values=8 * 150_528, rows=256)
_ON_ACCELERATOR = _PassLimit(values=128 * 150_528, rows=2048)
# A pass with gradients keeps every activation, which is 15 GB for 128 rows in ViT-B. Apple's GPU
# would swap long before it raised an error.
_ON_ACCELERATOR_WITH_GRADIENTS = _PassLimit(values=32 * 150_528, rows=2048)
# Only CUDA's allocator raises an exception class of its own. The others' errors are recognised by
# their messages.
_OUT_OF_MEMORY_PHRASES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",  # Windows
    "Invalid buffer size",  # macOS
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
)
# For each model that has run out of memory, this holds the reduced size of each kind of pass.
_reduced_sizes: WeakKeyDictionary[nn.Module, dict[Hashable, int]] = WeakKeyDictionary()
_log = logging.getLogger(__name__)


class Pass(NamedTuple):
    """A pass holds what the model returned, and for each row the example that it is a copy of."""

    raw: Any
    examples: Tensor


class Runner:
    """A runner passes altered copies of a batch's examples through a model, for one call.

    Attributes:
        forward_func: What is called: the user's function, or a wrapper round it.
        models: The modules behind that function.
        arguments: The model's further arguments, for the whole batch.
        chunks: The splitter of work that does not fit in one pass.
        n_queries: The number of rows that the model has been given, for each example.
        positions: The indices of its examples in the user's batch. They begin at 0, unless the
            runner was made by `part`.
        n_examples_in_call: The size of the user's batch, also in a part.
        input_dtype: The type in which the model is given its inputs.
        autocast_dtype: The type under which the model runs, or None without autocast.
    """

    def __init__(
        self,
        forward_func: ModelFunction,
        inputs: Tensor,
        call: Call,
        *,
        prepare: Callable[[Tensor, torch.dtype], tuple[Tensor, ...]],
        dtype: DType = None,
        models: Sequence[nn.Module] | None = None,
        gradients: bool = False,
    ) -> None:
        """
        Args:
            forward_func: The user's model or function.
            inputs: The batch. Only its length, its size, its type and its device are used.
            call: The source of the model's further arguments, and of the user's limits on a pass.
            prepare: A function from rows and `input_dtype` to the model's first arguments.
            dtype: The type for autocast that the user asked for.
            models: The modules behind `forward_func`, if they are known already.
            gradients: Whether the passes will be differentiated. `differentiate` needs no notice.
        """
        self.forward_func = forward_func
        self.models = models_behind(forward_func) if models is None else models
        self.arguments = argument_tuple(call.additional_forward_args)
        self.n_queries = np.zeros(len(inputs), dtype=np.int64)
        self.positions = range(len(inputs))
        self.n_examples_in_call = len(inputs)
        self._device = inputs.device
        self._prepare = prepare
        self._gradients = gradients

        # NoiseTunnel and Captum's metrics turn half-precision inputs into float32, which a model
        # with half-precision weights rejects. If `forward_func` is that model, the inputs are cast
        # back. If it is a function, its own code may need float32, so it runs under autocast.
        self.input_dtype = inputs.dtype
        self.autocast_dtype = check_dtype(dtype)
        weights_dtype = half_precision_of(self.models)
        if weights_dtype is not None and isinstance(forward_func, nn.Module):
            self.input_dtype = weights_dtype
        if self.autocast_dtype is None and self.input_dtype != weights_dtype:
            self.autocast_dtype = weights_dtype

        kind = (inputs.shape[1:], inputs.device, inputs.dtype, self.autocast_dtype)
        self._gradient_chunks = Chunks(_most_rows(inputs, call, True), self.models, (*kind, True))
        plain_chunks = Chunks(_most_rows(inputs, call, False), self.models, (*kind, False))
        self.chunks = self._gradient_chunks if gradients else plain_chunks

    def borrowing(self) -> AbstractContextManager[None]:
        """Return a context in which the model may be run, and after which it is as it was."""
        return borrowed(self.models, self._gradients)

    def part(self, rows: slice) -> "Runner":
        """Return the runner of some of the examples, which it numbers from 0.

        Its `n_queries` is a view, so what it counts is counted in this runner too.
        """
        part = copy.copy(self)
        part.n_queries = self.n_queries[rows]
        part.positions = self.positions[rows]
        return part

    def run(self, rows: Tensor, examples: Tensor | None = None) -> Pass:
        """Make one pass. The model may overwrite `rows`.

        `examples` says which example each row is a copy of. By default, all are of the first.
        """
        if examples is None:
            examples = torch.zeros(len(rows), dtype=torch.long)
        positions = examples + self.positions[0]
        arguments = [
            argument_for_rows(argument, positions, self.n_examples_in_call)
            for argument in self.arguments
        ]
        with autocast(rows.device, self.autocast_dtype):
            raw = self.forward_func(*self._prepare(rows, self.input_dtype), *arguments)
        np.add.at(self.n_queries, examples.numpy(), 1)
        return Pass(raw, examples)

    def run_other(self, rows: Tensor) -> Any:
        """Return the model's raw output for inputs from outside the batch, which stay intact."""
        return self.run(rows.to(self._device, copy=True)).raw

    def run_in_chunks(
        self, make_rows: MakeRows, examples: Tensor, read: Callable[[Pass], Result]
    ) -> Iterator[Result]:
        """Make and run one row for each entry of `examples`, and yield `read` of each pass."""

        def run_chunk(chunk: slice) -> Result:
            return read(self.run(make_rows(chunk), examples[chunk]))

        return self.chunks.map(run_chunk, len(examples))

    def differentiate(
        self,
        variables: Tensor,
        make_rows: Callable[[slice, Tensor], Tensor],
        examples: Tensor,
        read: Callable[[slice, Pass], tuple[Tensor, Result]],
    ) -> list[tuple[Tensor, Result]]:
        """Do as `run_in_chunks` does, and differentiate each row's score by that row's variables.

        The passes are sized for the backward pass, and no weight's gradient is computed. A model
        that cannot be differentiated raises PyTorch's own `RuntimeError`.

        Args:
            variables: One entry for each row.
            make_rows: A function from a chunk and its variables to the model's inputs.
            examples: The example that each row is a copy of.
            read: A function from a chunk and its pass to the rows' scores and a detached result.

        Returns:
            The gradient and the result of each chunk.
        """

        def run_chunk(chunk: slice) -> tuple[Tensor, Result]:
            chunk_variables = variables[chunk].clone().requires_grad_()
            model_pass = self.run(make_rows(chunk, chunk_variables), examples[chunk])
            scores, result = read(chunk, model_pass)
            (gradient,) = torch.autograd.grad(scores.sum(), chunk_variables)
            return gradient, result

        with borrowed(self.models, for_gradients=True), torch.enable_grad():
            return list(self._gradient_chunks.map(run_chunk, len(examples)))


class Chunks:
    """This splits work into passes, whose size it halves whenever memory runs out.

    A reduced size is remembered with the model, for later calls that make the same `kind` of pass.
    """

    def __init__(self, most_rows: int, models: Sequence[nn.Module], kind: Hashable) -> None:
        self._most_rows = most_rows
        self._kind = kind
        self._reduced_sizes = _reduced_sizes.setdefault(models[0], {}) if models else {}

    @property
    def size(self) -> int:
        """Return the most rows that one pass may hold."""
        return min(self._most_rows, self._reduced_sizes.get(self._kind, self._most_rows))

    def map(
        self, work: Callable[[slice], Result], n_items: int, rows_each: int = 1
    ) -> Iterator[Result]:
        """Yield the results of `work` on consecutive slices of `n_items` items.

        Each item takes `rows_each` rows of a pass. `work` must be safe to repeat, since a slice
        that runs out of memory is tried again in smaller pieces.
        """
        start = 0
        while start < n_items:
            items_per_pass = max(self.size // rows_each, 1)
            stop = min(start + items_per_pass, n_items)
            try:
                result = work(slice(start, stop))
            except RuntimeError as error:
                rows_tried = min(self.size, (stop - start) * rows_each)
                if not self._halve_after(error, rows_tried):
                    raise
                # The retry waits until this handler has ended, because the error's traceback
                # holds on to the memory of the failed pass.
                continue
            yield result
            start = stop

    def fitting(self, work: Callable[[int], Result]) -> Result:
        """Call `work(size)`, and retry with half the size for as long as memory runs out.

        This is for work that splits itself into passes of at most `size` rows.
        """
        while True:
            try:
                return work(self.size)
            except RuntimeError as error:
                if not self._halve_after(error, self.size):
                    raise

    def _halve_after(self, error: RuntimeError, rows_tried: int) -> bool:
        """Halve the size if that may mend the error, and tell whether it was halved."""
        if rows_tried == 1 or not is_out_of_memory(error):
            return False
        self._reduced_sizes[self._kind] = rows_tried // 2
        _log.info("%d rows do not fit in memory, so they are halved.", rows_tried)
        return True


def is_out_of_memory(error: Exception) -> bool:
    """Tell whether an error means that a device's memory has run out."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)


def default_rows_per_pass(inputs: Tensor, gradients: bool = False) -> int:
    """Return how many rows like these suit their device."""
    if inputs.device.type == "cpu":
        limit = _ON_CPU
    elif gradients:
        limit = _ON_ACCELERATOR_WITH_GRADIENTS
    else:
        limit = _ON_ACCELERATOR
    rows_within_values = max(limit.values // inputs[0].numel(), 1)
    return min(rows_within_values, limit.rows)


def _most_rows(inputs: Tensor, call: Call, gradients: bool) -> int:
    """Return the stricter of the two limits that Captum lets users set, or else the default."""
    limits = []
    if call.internal_batch_size is not None:
        limits.append(check_integer("internal_batch_size", call.internal_batch_size))
    if call.perturbations_per_eval is not None:
        per_example = check_integer("perturbations_per_eval", call.perturbations_per_eval)
        limits.append(len(inputs) * per_example)
    return min(limits, default=default_rows_per_pass(inputs, gradients))
