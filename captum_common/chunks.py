"""How many rows go into one forward pass."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .checks import check_integer

Result = TypeVar("Result")

# (values, rows). Eight photos were the fastest per image on a CPU. A GPU needs more to be busy.
_PHOTO = 3 * 224 * 224
_ON_CPU, _ON_ACCELERATOR = (8 * _PHOTO, 256), (128 * _PHOTO, 2048)
# A pass with gradients keeps every activation: 15 GB for 128 photos in ViT-B. Apple's GPU would
# swap long before it raised an error.
_WITH_GRADIENTS = (32 * _PHOTO, 2048)
# Only CUDA's allocator has an exception class of its own.
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",  # Windows
    "Invalid buffer size",  # macOS
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
)
_what_fitted: WeakKeyDictionary[nn.Module, dict[Hashable, int]] = WeakKeyDictionary()
_log = logging.getLogger(__name__)


def rows_per_pass(
    images: Tensor,
    internal_batch_size: int | None,
    perturbations_per_eval: int | None = None,
    gradients: bool = False,
) -> int:
    """The stricter of Captum's two limits, or else what suits the device."""
    limits = []
    if internal_batch_size is not None:
        limits.append(check_integer("internal_batch_size", internal_batch_size))
    if perturbations_per_eval is not None:
        limits.append(len(images) * check_integer("perturbations_per_eval", perturbations_per_eval))
    on_accelerator = _WITH_GRADIENTS if gradients else _ON_ACCELERATOR
    values, rows = _ON_CPU if images.device.type == "cpu" else on_accelerator
    return min(limits, default=min(max(values // images[0].numel(), 1), rows))


class Chunks:
    """A size that is halved when memory runs out. The model keeps it, for this `kind` of pass."""

    def __init__(self, most_rows: int, models: Sequence[nn.Module], kind: Hashable) -> None:
        self._most_rows, self._kind = most_rows, kind
        self._fitted = _what_fitted.setdefault(models[0], {}) if models else {}

    @property
    def size(self) -> int:
        return min(self._most_rows, self._fitted.get(self._kind, self._most_rows))

    def map(self, work: Callable[[slice], Result], n: int, rows_each: int = 1) -> Iterator[Result]:
        """Over `n` things of so many rows each. `work` must be safe to repeat."""
        start = 0
        while start < n:
            stop = min(start + max(self.size // rows_each, 1), n)
            try:
                result = work(slice(start, stop))
            except RuntimeError as error:
                if not self._halved(error, min(self.size, (stop - start) * rows_each)):
                    raise
                continue  # out of the handler, whose traceback holds the failed pass's memory
            yield result
            start = stop

    def fitting(self, work: Callable[[int], Result]) -> Result:
        """Run work that makes its own chunks, of the size that it is given."""
        while True:
            try:
                return work(self.size)
            except RuntimeError as error:
                if not self._halved(error, self.size):
                    raise

    def _halved(self, error: RuntimeError, tried: int) -> bool:
        """Halve the size if that may mend the error, and say whether it was."""
        if tried == 1 or not is_out_of_memory(error):
            return False
        self._fitted[self._kind] = tried // 2
        _log.info("%d rows do not fit in memory, so they are halved.", tried)
        return True


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(w in str(error) for w in _OUT_OF_MEMORY)
