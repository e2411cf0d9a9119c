"""Images to calibrate on when there are none: "dead leaves", whose statistics resemble photos'."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from captum_common.seeding import make_generator

N_IMAGES = 32
_N_DISCS = 300
_RADII = (0.02, 0.5)  # of the image's longer side


def dead_leaves(shape: Sequence[int], batch_size: int) -> Iterator[Tensor]:
    """Batches of fixed images in [0, 1], of shape (n, C, H, W)."""
    for seeds in torch.arange(N_IMAGES).split(batch_size):
        yield torch.stack([_one_image(shape, make_generator(seed)) for seed in seeds.tolist()])


def _one_image(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    n_channels, height, width = shape

    def uniform(*size: int) -> Tensor:
        return torch.rand(size, generator=generator)

    # A density of r^-2 gives detail at every scale, as in a photo.
    smallest, largest = _RADII
    radii = max(height, width) / torch.lerp(
        torch.tensor(1 / smallest), torch.tensor(1 / largest), uniform(_N_DISCS)
    )
    centres = uniform(_N_DISCS, 2) * torch.tensor([height, width])
    # Muted colours: mostly brightness, a cast for the whole image, and a little hue per disc.
    cast = 0.3 * (uniform(1, n_channels) - 0.5)
    hues = 0.25 * (uniform(_N_DISCS, n_channels) - 0.5)
    colours = 0.1 + 0.75 * uniform(_N_DISCS, 1) + cast + hues
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    topmost = torch.zeros(height, width, dtype=torch.long)
    for disc, ((y, x), radius) in enumerate(zip(centres.tolist(), radii.tolist(), strict=True)):
        topmost.masked_fill_((rows - y) ** 2 + (columns - x) ** 2 < radius**2, disc)
    grain = 0.08 * (uniform(1, height, width) - 0.5)
    return (colours[topmost].permute(2, 0, 1) + grain).clamp(0, 1)
