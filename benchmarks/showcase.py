"""Draw the README's picture: our maps beside Integrated Gradients' and GradCAM's, with their times.

Every method has its defaults, and explains the predicted class of a bundled CC0 photo. Run this on
a quiet machine.
"""

import argparse
from pathlib import Path

from captum.attr import IntegratedGradients
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, manual_seed

from captum_coiba import CoIBA
from captum_faithful import load_model, read_image, sample_photo
from captum_faithful.cam import GradCAM
from captum_mhe import MHE

from .costs import Stopwatch
from .protocol import RESNET

METHODS = {
    "Integrated Gradients": IntegratedGradients,
    "GradCAM": GradCAM,
    "MHE (ours)": MHE,
    "CoIBA (ours)": CoIBA,
}
# Each row has a title, a model's name and a photo's name.
ROWS = (("ResNet-18", RESNET, "cat"), ("ViT-B", "vit-base", "coffee"))
# Every map's colours end at this quantile, since a few pixels of a gradient dwarf all the others.
_BRIGHTEST_QUANTILE = 0.99


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JPEG file to write")
    arguments = parser.parse_args()
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    grid = figure.subplots(len(ROWS), 1 + len(METHODS), subplot_kw={"xticks": [], "yticks": []})
    for axes, (title, model_name, photo_name) in zip(grid, ROWS, strict=True):
        axes[0].set_ylabel(title, fontsize="large")
        draw_methods(list(axes), model_name, photo_name)
    figure.savefig(arguments.out, dpi=130, pil_kwargs={"quality": 90})


def draw_methods(axes: list[Axes], model_name: str, photo_name: str) -> None:
    """Draw a photo into the first of the axes, and each method's map into one of the others."""
    model = load_model(model_name, device="cpu")
    photo = read_image(sample_photo(photo_name))
    image = model.preprocess(photo)
    pixels = model.pixels(photo).permute(1, 2, 0)
    confidence, target = model.module(image)[0].detach().softmax(0).max(0)
    photo_axis, *map_axes = axes
    photo_axis.imshow(pixels)
    photo_axis.set_title(f"{model.class_names[target]}\n{confidence:.0%}")
    for axis, (name, explainer_class) in zip(map_axes, METHODS.items(), strict=True):
        explainer = explainer_class(model.module)
        explainer.attribute(image, target=int(target))  # A first call is slower, and is not timed.
        manual_seed(0)
        stopwatch = Stopwatch()
        stopwatch.start()
        attribution = explainer.attribute(image, target=int(target))
        stopwatch.stop()
        _draw_map(axis, pixels, attribution)
        axis.set_title(f"{name}\n{stopwatch.seconds:.2g} s")


def _draw_map(axis: Axes, pixels: Tensor, attribution: Tensor) -> None:
    """Lay the positive part of a map over a grey copy of its photo."""
    heat = attribution[0].detach().sum(0).clamp(min=0)
    brightest = float(heat.quantile(_BRIGHTEST_QUANTILE))
    axis.imshow(pixels.mean(2), cmap="gray", vmin=0, vmax=1)
    axis.imshow(heat, cmap="inferno", vmin=0, vmax=brightest, alpha=0.7)


if __name__ == "__main__":
    main()
