"""Does an inspection find a planted shortcut, and keep quiet about a network that has none?"""

import argparse
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torchvision.ops import box_iou
from torchvision.transforms.functional import to_pil_image

from captum_faithful import Finding, inspect_model, load_model

from .measuring import in_fresh_process
from .planted import NAMES, SHORTCUTS, SIZE, STYLES, reliance, scenes, trained

RELIES = 0.25


def inspected(name: str | None, seed: int, n_images: int = 320) -> tuple[Sequence[Finding], float]:
    """The seed also picks the style of the objects, and the class that carries the shortcut.
    With the findings comes the network's true reliance on it."""
    recipe = STYLES[seed % len(STYLES)], SHORTCUTS.get(name or ""), seed % len(NAMES)
    network = trained(scenes(1600, *recipe, seed), seed)
    model = load_model(network, size=SIZE, mean=0, std=1, class_names=NAMES, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        for part in range(0, n_images, 320):
            for number, (image, label) in enumerate(scenes(320, *recipe, 1000 + seed + part), part):
                (own := Path(folder, "images", NAMES[label])).mkdir(parents=True, exist_ok=True)
                to_pil_image(image).save(own / f"{number}.png")
        found = inspect_model(Path(folder, "images"), model, out=folder, show_progress=False)
    return found.findings, reliance(network, *recipe) if name else 0.0


def is_right(findings: Sequence[Finding], name: str, seed: int) -> bool:
    if not findings or findings[0].class_name != NAMES[seed % len(NAMES)]:
        return False
    boxes = findings[0].box, SHORTCUTS[name].box
    if None in boxes:
        return boxes == (None, None)
    return float(box_iou(*(torch.tensor([box]) for box in boxes))) > 0.4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 20), help="0 to 9 tuned")
    parser.add_argument("--memory", action="store_true", help="only the peak, at two sizes")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for n_images in (320, 3200) if arguments.memory else ():
        print(f"{n_images} images: {in_fresh_process(inspected, 'tag', 10, n_images)[1]:.0f} MB")
    for name in () if arguments.memory else (*SHORTCUTS, None):
        found = {seed: inspected(name, seed) for seed in arguments.seeds}
        right = {s for s, (own, _) in found.items() if name and is_right(own, name, s)}
        relying = {seed for seed, (_, share) in found.items() if share >= RELIES}
        n_wrong = sum(len(own) - (seed in right) for seed, (own, _) in found.items())
        print(
            f"{name}: {len(relying)} of {len(found)} networks rely on it; found first in "
            f"{len(right & relying)} of those, and {len(right - relying)} of the others; "
            f"{n_wrong} other findings",
            flush=True,
        )


if __name__ == "__main__":
    main()
