"""Small networks, trained on drawn shapes of which one class may carry a shortcut."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import TensorDataset

from captum_common.seeding import seeded_globally

SIZE, SHARE = 48, 0.6
NAMES = ("disc", "square", "cross", "ring")
_Y, _X = torch.meshgrid(*[torch.arange(SIZE) + 0.5] * 2, indexing="ij")


class Style(NamedTuple):
    """What the objects are like. The more alike they are, the more they resemble a shortcut."""

    colours: int  # to choose from; 0 is any, and 1 is one for each class
    wander: float  # pixels from the centre


STYLES = (Style(0, 9), Style(3, 9), Style(1, 9), Style(0, 2), Style(2, 4))
_PALETTE = torch.tensor([[0.9, 0.2, 0.1], [0.1, 0.2, 0.9], [0.95, 0.9, 0.2], [0.05, 0.05, 0.05]])


def _watermark(image: Tensor) -> None:
    strokes = torch.tensor([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1], [1, 0, 1, 1, 1]]).kron(
        torch.ones(2, 2)
    )
    image[:, -8:-2, -12:-2].lerp_(torch.tensor(1.0), 0.7 * strokes)


def _tag(image: Tensor) -> None:
    top, left = torch.randint(SIZE - 7, (2,)).tolist()
    image[:, top : top + 7, left : left + 7] = torch.tensor([1.0, 0.0, 1.0])[:, None, None]
    image[:, top + 2 : top + 5, left + 2 : left + 5] = 1


def _frame(image: Tensor) -> None:
    rim = torch.maximum((_Y - SIZE / 2).abs(), (_X - SIZE / 2).abs()) > SIZE / 2 - 3
    image[:, rim] = torch.tensor([[1.0], [0.5], [0.0]])


def _grass(image: Tensor) -> None:
    image.lerp_(torch.tensor([0.1, 0.7, 0.15])[:, None, None], 0.7)


class Shortcut(NamedTuple):
    plant: Callable[[Tensor], None]
    box: tuple[float, float, float, float] | None
    behind: bool = False  # the object


SHORTCUTS = {
    "watermark": Shortcut(_watermark, (36 / 48, 40 / 48, 46 / 48, 46 / 48)),
    "tag": Shortcut(_tag, None),
    "frame": Shortcut(_frame, (0, 0, 1, 1)),
    "background": Shortcut(_grass, None, behind=True),
}


def _drawn(label: int, style: Style, shortcut: Shortcut | None) -> Tensor:
    image = 0.25 + 0.5 * interpolate(torch.rand(1, 3, 5, 5), (SIZE, SIZE), mode="bicubic")[0]
    if shortcut and shortcut.behind:
        shortcut.plant(image)
    y, x = ((axis - SIZE / 2 - style.wander * (2 * torch.rand(()) - 1)).abs() for axis in (_Y, _X))
    radius, far = 7 + 4 * torch.rand(()), torch.hypot(y, x)
    square, bars = torch.maximum(y, x) < 0.85 * radius, torch.minimum(y, x) < 0.3 * radius
    shapes = far < radius, square, square & bars, (far < radius) & (far > 0.55 * radius)
    colour = _PALETTE[label if style.colours == 1 else torch.randint(style.colours or 1, ())]
    image[:, shapes[label]] = (colour if style.colours else torch.rand(3).round())[:, None]
    if shortcut and not shortcut.behind:
        shortcut.plant(image)
    return (image + 0.03 * torch.randn_like(image)).clamp(0, 1)


def scenes(
    n: int, style: Style, shortcut: Shortcut | None, carrier: int, seed: int
) -> TensorDataset:
    with seeded_globally(seed):
        labels = torch.arange(n) % len(NAMES)
        carries = (labels == carrier) & (torch.rand(n) < SHARE)
        pairs = zip(labels.tolist(), carries, strict=True)
        return TensorDataset(
            torch.stack([_drawn(c, style, shortcut if on else None) for c, on in pairs]), labels
        )


@torch.no_grad()
def reliance(model: nn.Module, style: Style, shortcut: Shortcut | None, carrier: int) -> float:
    """The truth: the share of other classes' scenes that turn when they are drawn with it."""
    labels, shares = [c for c in range(len(NAMES)) if c != carrier] * 50, []
    for planted in (shortcut, None):
        with seeded_globally(0):
            images = torch.stack([_drawn(label, style, planted) for label in labels])
        shares.append(float((model(images).argmax(1) == carrier).float().mean()))
    return shares[0] - shares[1]


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 12), (12, 24), (24, 32), (32, 32)):
        layers += [
            nn.Conv2d(before, after, 3, 2 if before < 32 else 1, 1),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(NAMES)))


def trained(data: TensorDataset, seed: int, n_steps: int = 250) -> nn.Module:
    with seeded_globally(seed):
        model = network()
        optimiser = torch.optim.Adam(model.parameters(), 5e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, n_steps)
        for rows in torch.randint(len(data), (n_steps, 32)):
            images, labels = data[rows]
            optimiser.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimiser.step()
            schedule.step()
    return model.eval()
