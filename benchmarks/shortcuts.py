"""Test whether an inspection finds a planted shortcut, and keeps quiet where there is none.

Small networks are trained to tell four drawn shapes apart. One class may carry a shortcut, such as
a watermark, which a network can learn in place of the shape.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import TensorDataset
from torchvision.ops import box_iou
from torchvision.transforms.functional import to_pil_image

from captum_common.seeding import seeded_globally
from captum_faithful import Finding, inspect_model, load_model

from .costs import in_fresh_process

SIZE = 48
CLASS_NAMES = ("disc", "square", "cross", "ring")
SHORTCUT_SHARE = 0.6  # So many of the carrier class's scenes have the shortcut.
N_TRAINING_SCENES = 1600
N_TRAINING_STEPS = 250
TRAINING_BATCH_SIZE = 32
N_INSPECTED_SCENES = 320
LEAST_RELIANCE = 0.25  # A network relies on a shortcut that turns this share of predictions.
LEAST_OVERLAP = 0.4  # A finding's box is right if its IoU with the shortcut's is above this.

_PALETTE = torch.tensor([[0.9, 0.2, 0.1], [0.1, 0.2, 0.9], [0.95, 0.9, 0.2], [0.05, 0.05, 0.05]])
# These hold the coordinates of each pixel's centre, (SIZE, SIZE).
_Y, _X = torch.meshgrid(torch.arange(SIZE) + 0.5, torch.arange(SIZE) + 0.5, indexing="ij")


def _any_colour(label: int) -> Tensor:
    """Return a random corner of the RGB cube."""
    # This draw is not used, but without it a seed would give other scenes than were measured.
    torch.randint(1, ())
    return torch.rand(3).round()


def _one_of_three_colours(label: int) -> Tensor:
    return _PALETTE[torch.randint(3, ())]


def _one_of_two_colours(label: int) -> Tensor:
    return _PALETTE[torch.randint(2, ())]


def _colour_of_class(label: int) -> Tensor:
    return _PALETTE[label]


class Style(NamedTuple):
    """A style says how the shapes vary. The less they do, the more they resemble a shortcut."""

    choose_colour: Callable[[int], Tensor]
    most_offset: float  # A shape lies up to so many pixels from the centre, along each axis.


STYLES = (
    Style(_any_colour, most_offset=9),
    Style(_one_of_three_colours, most_offset=9),
    Style(_colour_of_class, most_offset=9),
    Style(_any_colour, most_offset=2),
    Style(_one_of_two_colours, most_offset=4),
)


def _paint_watermark(image: Tensor) -> None:
    """Blend white strokes into the bottom right corner."""
    glyph = torch.tensor([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1], [1, 0, 1, 1, 1]])
    strokes = glyph.kron(torch.ones(2, 2))  # Each entry becomes 2x2 pixels.
    image[:, -8:-2, -12:-2].lerp_(torch.tensor(1.0), 0.7 * strokes)


def _paint_tag(image: Tensor) -> None:
    """Paint a magenta square with a white centre, at a random place."""
    top, left = torch.randint(SIZE - 7, (2,)).tolist()
    magenta = torch.tensor([1.0, 0.0, 1.0])
    image[:, top : top + 7, left : left + 7] = magenta[:, None, None]
    image[:, top + 2 : top + 5, left + 2 : left + 5] = 1


def _paint_frame(image: Tensor) -> None:
    """Paint the outermost three pixels orange."""
    distance = torch.maximum((_Y - SIZE / 2).abs(), (_X - SIZE / 2).abs())
    orange = torch.tensor([1.0, 0.5, 0.0])
    image[:, distance > SIZE / 2 - 3] = orange[:, None]


def _paint_grass(image: Tensor) -> None:
    green = torch.tensor([0.1, 0.7, 0.15])
    image.lerp_(green[:, None, None], 0.7)


class Shortcut(NamedTuple):
    """A shortcut is a mark that `paint` puts into an image, in place.

    Its `box` is x0, y0, x1 and y1 as shares of the image, or None if it has no fixed place.
    """

    paint: Callable[[Tensor], None]
    box: tuple[float, float, float, float] | None
    is_behind_the_shape: bool = False


SHORTCUTS = {
    "watermark": Shortcut(_paint_watermark, (36 / SIZE, 40 / SIZE, 46 / SIZE, 46 / SIZE)),
    "tag": Shortcut(_paint_tag, None),
    "frame": Shortcut(_paint_frame, (0, 0, 1, 1)),
    "background": Shortcut(_paint_grass, None, is_behind_the_shape=True),
}


class Recipe(NamedTuple):
    """A recipe says how one network's scenes are drawn. The class `carrier` has the shortcut."""

    style: Style
    shortcut: Shortcut | None
    carrier: int


class Trial(NamedTuple):
    """A trial tells what the inspection of one network has found, and what is true of it."""

    n_findings: int
    first_finding_is_right: bool
    relies_on_shortcut: bool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 20), help="0 to 9 tuned")
    parser.add_argument("--memory", action="store_true", help="only the peak, at two sizes")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    if arguments.memory:
        for n_images in (N_INSPECTED_SCENES, 10 * N_INSPECTED_SCENES):
            peak_mb = in_fresh_process(run_trial, SHORTCUTS["tag"], 10, n_images).peak_mb
            print(f"{n_images} images: {peak_mb:.0f} MB")
        return
    for name, shortcut in SHORTCUTS.items():
        print_summary(name, [run_trial(shortcut, seed) for seed in arguments.seeds])
    print_summary("None", [run_trial(None, seed) for seed in arguments.seeds])


def print_summary(name: str, trials: Sequence[Trial]) -> None:
    relying = [trial for trial in trials if trial.relies_on_shortcut]
    n_right = sum(trial.first_finding_is_right for trial in trials)
    n_right_if_relying = sum(trial.first_finding_is_right for trial in relying)
    n_findings = sum(trial.n_findings for trial in trials)
    print(
        f"{name}: {len(relying)} of {len(trials)} networks rely on it; found first in "
        f"{n_right_if_relying} of those, and {n_right - n_right_if_relying} of the others; "
        f"{n_findings - n_right} other findings",
        flush=True,
    )


def run_trial(shortcut: Shortcut | None, seed: int, n_images: int = N_INSPECTED_SCENES) -> Trial:
    """Train a network and inspect it. The seed also chooses the style and the carrier class."""
    recipe = Recipe(STYLES[seed % len(STYLES)], shortcut, carrier=seed % len(CLASS_NAMES))
    network = train_network(draw_scenes(N_TRAINING_SCENES, recipe, seed), seed)
    model = load_model(network, size=SIZE, mean=0, std=1, class_names=CLASS_NAMES, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        images = Path(folder, "images")
        _save_scenes(images, n_images, recipe, seed=1000 + seed)
        findings = inspect_model(images, model, out=folder, show_progress=False).findings
    if shortcut is None:
        return Trial(len(findings), first_finding_is_right=False, relies_on_shortcut=False)
    return Trial(
        len(findings),
        first_finding_is_right=bool(findings) and _is_right(findings[0], shortcut, recipe.carrier),
        relies_on_shortcut=reliance(network, recipe) >= LEAST_RELIANCE,
    )


def draw_scenes(n_scenes: int, recipe: Recipe, seed: int) -> TensorDataset:
    """Return images and their labels. The classes take turns."""
    with seeded_globally(seed):
        labels = torch.arange(n_scenes) % len(CLASS_NAMES)
        has_shortcut = (labels == recipe.carrier) & (torch.rand(n_scenes) < SHORTCUT_SHARE)
        images = []
        for label, is_marked in zip(labels.tolist(), has_shortcut, strict=True):
            shortcut = recipe.shortcut if is_marked else None
            images.append(_draw_scene(label, recipe.style, shortcut))
    return TensorDataset(torch.stack(images), labels)


def train_network(scenes: TensorDataset, seed: int) -> nn.Module:
    with seeded_globally(seed):
        network = nn.Sequential(
            *_convolution(3, 12, stride=2),
            *_convolution(12, 24, stride=2),
            *_convolution(24, 32, stride=2),
            *_convolution(32, 32, stride=1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(32, len(CLASS_NAMES)),
        )
        optimiser = torch.optim.Adam(network.parameters(), lr=5e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, N_TRAINING_STEPS)
        for indices in torch.randint(len(scenes), (N_TRAINING_STEPS, TRAINING_BATCH_SIZE)):
            images, labels = scenes[indices]
            optimiser.zero_grad()
            cross_entropy(network(images), labels).backward()
            optimiser.step()
            schedule.step()
    return network.eval()


@torch.no_grad()
def reliance(network: nn.Module, recipe: Recipe) -> float:
    """Return the share of other classes' scenes that the shortcut turns into the carrier class."""
    other_classes = [label for label in range(len(CLASS_NAMES)) if label != recipe.carrier]
    labels = other_classes * 50

    def share_taken_for_carrier(shortcut: Shortcut | None) -> float:
        with seeded_globally(0):
            images = torch.stack([_draw_scene(label, recipe.style, shortcut) for label in labels])
        return float((network(images).argmax(1) == recipe.carrier).float().mean())

    return share_taken_for_carrier(recipe.shortcut) - share_taken_for_carrier(None)


def _draw_scene(label: int, style: Style, shortcut: Shortcut | None) -> Tensor:
    """Return one shape on a background of smooth noise, (3, SIZE, SIZE) in [0, 1]."""
    noise = interpolate(torch.rand(1, 3, 5, 5), (SIZE, SIZE), mode="bicubic")[0]
    image = 0.25 + 0.5 * noise
    if shortcut is not None and shortcut.is_behind_the_shape:
        shortcut.paint(image)
    shape = _random_shape(label, style)
    image[:, shape] = style.choose_colour(label)[:, None]
    if shortcut is not None and not shortcut.is_behind_the_shape:
        shortcut.paint(image)
    return (image + 0.03 * torch.randn_like(image)).clamp(0, 1)


def _random_shape(label: int, style: Style) -> Tensor:
    """Return a boolean mask of the class's shape, at a random place and size."""
    y_offset = style.most_offset * (2 * torch.rand(()) - 1)
    x_offset = style.most_offset * (2 * torch.rand(()) - 1)
    radius = 7 + 4 * torch.rand(())
    y_distance = (_Y - SIZE / 2 - y_offset).abs()
    x_distance = (_X - SIZE / 2 - x_offset).abs()
    distance = torch.hypot(y_distance, x_distance)

    disc = distance < radius
    square = torch.maximum(y_distance, x_distance) < 0.85 * radius
    cross = square & (torch.minimum(y_distance, x_distance) < 0.3 * radius)
    ring = disc & (distance > 0.55 * radius)
    return (disc, square, cross, ring)[label]


def _convolution(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    ]


def _save_scenes(folder: Path, n_images: int, recipe: Recipe, seed: int) -> None:
    """Write a folder for each class. Few scenes are drawn at once, to keep the peak memory flat."""
    for start in range(0, n_images, N_INSPECTED_SCENES):
        scenes = draw_scenes(N_INSPECTED_SCENES, recipe, seed + start)
        for number, (image, label) in enumerate(scenes, start):
            class_folder = folder / CLASS_NAMES[label]
            class_folder.mkdir(parents=True, exist_ok=True)
            to_pil_image(image).save(class_folder / f"{number}.png")


def _is_right(finding: Finding, shortcut: Shortcut, carrier: int) -> bool:
    """Tell whether a finding names the carrier class, and the shortcut's place if it has one."""
    if finding.class_name != CLASS_NAMES[carrier]:
        return False
    if finding.box is None or shortcut.box is None:
        return finding.box is None and shortcut.box is None
    overlap = box_iou(torch.tensor([finding.box]), torch.tensor([shortcut.box]))
    return float(overlap) > LEAST_OVERLAP


if __name__ == "__main__":
    main()
