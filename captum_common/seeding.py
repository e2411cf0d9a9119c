"""Private random streams, so that a seeded call never touches the global generator."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from .checks import check_integer


def example_seeds(seed: int | None, n_examples: int) -> list[int]:
    """One seed per example: the same for all when given, else drawn from torch's generator."""
    if seed is None:
        return torch.randint(2**62, (n_examples,), device="cpu").tolist()
    return [check_integer("seed", seed, minimum=0)] * n_examples


def make_generator(
    seed: int, stream: int = 0, device: torch.device | str = "cpu"
) -> torch.Generator:
    """A generator for one of a seed's independent streams."""
    return torch.Generator(device).manual_seed(_state(seed, stream))


@contextmanager
def seeded_globally(seed: int, stream: int = 0) -> Iterator[None]:
    """For others' code, which draws from the global generators. They are put back afterwards."""
    state, saved = _state(seed, stream), (random.getstate(), np.random.get_state())
    kind, indices = _accelerators_in_use()
    with torch.random.fork_rng(indices, device_type=kind):
        try:
            torch.default_generator.manual_seed(state)
            for index in indices:
                seeded = torch.Generator(torch.device(kind, index)).manual_seed(state)
                torch.get_device_module(kind).set_rng_state(seeded.get_state(), index)
            random.seed(state)
            np.random.seed(state)
            yield
        finally:
            random.setstate(saved[0])
            np.random.set_state(saved[1])


def _accelerators_in_use() -> tuple[str, range]:
    """Return their type and their indices. Asking an idle GPU for its state would start it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "cpu", range(0)
    backend = torch.get_device_module(accelerator.type)
    is_started = getattr(backend, "is_initialized", lambda: True)()  # Apple's is always ready
    return accelerator.type, range(backend.device_count() if is_started else 0)


def _state(seed: int, stream: int) -> int:
    return int(np.random.SeedSequence([seed, stream]).generate_state(1)[0])


def uniform(generators: Sequence[torch.Generator], *shape: int) -> Tensor:
    """Uniform numbers of shape (len(generators), *shape), each row from its own generator."""
    return torch.stack([torch.rand(shape, generator=g, dtype=torch.float64) for g in generators])
