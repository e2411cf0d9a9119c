"""Private random streams, so that a seeded call never touches the global generator."""

from collections.abc import Sequence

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
    (state,) = np.random.SeedSequence([seed, stream]).generate_state(1)
    return torch.Generator(device).manual_seed(int(state))


def uniform(generators: Sequence[torch.Generator], *shape: int) -> Tensor:
    """Uniform numbers of shape (len(generators), *shape), each row from its own generator."""
    return torch.stack([torch.rand(shape, generator=g, dtype=torch.float64) for g in generators])
