"""Random numbers come from private generators, so a seeded call leaves the global ones alone.

One seed gives any number of independent streams, which are numbered from 0. Code that needs random
numbers for two purposes takes two streams, so that drawing more for one does not change the other.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from .checks import check_integer

# Seeds that we draw ourselves lie below this bound, which fits into an int64.
_SEED_BOUND = 2**62


def example_seeds(seed: int | None, n_examples: int) -> list[int]:
    """Return a seed for each example.

    Every example gets the user's seed, so that its map does not depend on its place in the batch.
    Without one, the seeds are drawn from torch's global generator.
    """
    if seed is None:
        return torch.randint(_SEED_BOUND, (n_examples,), device="cpu").tolist()
    return [check_integer("seed", seed, minimum=0)] * n_examples


def make_generator(
    seed: int, stream: int = 0, device: torch.device | str = "cpu"
) -> torch.Generator:
    """Return a generator for one of a seed's independent streams."""
    return torch.Generator(device).manual_seed(_seed_of_stream(seed, stream))


def uniform(generators: Sequence[torch.Generator], *shape: int) -> Tensor:
    """Return uniform numbers in [0, 1), (len(generators), *shape), a row from each generator."""
    rows = [torch.rand(shape, generator=generator, dtype=torch.float64) for generator in generators]
    return torch.stack(rows)


@contextmanager
def seeded_globally(seed: int, stream: int = 0) -> Iterator[None]:
    """Seed the global generators of torch, numpy and Python, and restore them after the block.

    This is for other people's code, to which we cannot hand a generator.
    """
    stream_seed = _seed_of_stream(seed, stream)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    device_type, device_indices = _accelerators_in_use()
    with torch.random.fork_rng(device_indices, device_type=device_type):
        try:
            # torch.manual_seed would also seed idle GPUs, whose state is not restored.
            torch.default_generator.manual_seed(stream_seed)
            for index in device_indices:
                _seed_accelerator(torch.device(device_type, index), stream_seed)
            random.seed(stream_seed)
            np.random.seed(stream_seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _seed_of_stream(seed: int, stream: int) -> int:
    """Mix the two numbers into one seed, so that neighbouring streams are unrelated."""
    return int(np.random.SeedSequence([seed, stream]).generate_state(1)[0])


def _accelerators_in_use() -> tuple[str, range]:
    """Return the device type and the indices of the accelerators that have been started.

    An idle GPU is left out, because asking for its random state would start it.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "cpu", range(0)
    backend = torch.get_device_module(accelerator.type)
    # Apple's backend has no such function, because it is always ready.
    if hasattr(backend, "is_initialized") and not backend.is_initialized():
        return accelerator.type, range(0)
    return accelerator.type, range(backend.device_count())


def _seed_accelerator(device: torch.device, seed: int) -> None:
    state = torch.Generator(device).manual_seed(seed).get_state()
    torch.get_device_module(device.type).set_rng_state(state, device.index)
