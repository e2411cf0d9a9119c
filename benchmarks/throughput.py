"""Count and time the work on a batch of 8 photos with ResNet-18, beside Captum's and Quantus's.

A row is one image through the model. A time is given as a multiple of the bare model's for as many
rows.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import quantus
import torch
from captum.attr import KernelShap, Occlusion
from scipy.stats import sem, spearmanr
from torch import Tensor, nn

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_faithful import LoadedModel, evaluate, load_model
from captum_faithful.datasets import Sample
from captum_mhe import MHE
from captum_mhe.baselines import RISE

from .comparison import print_cells, print_heading
from .costs import ScalarReads, counted, seconds
from .protocol import RESNET, imagenet_samples, is_selected, load_inputs, make_parser

N_IMAGES = 8
N_STEPS = 21
METRICS = [f"insertion:steps={N_STEPS}", f"deletion:steps={N_STEPS}", "dis"]
_N_TIMED_ROWS = 64  # The bare model is timed on so many, at each batch size.


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--bfloat16", action="store_true", help="only compare MHE's maps in it")
    parser.add_argument("--reads", action="store_true", help="count them, in place of timing")
    arguments = parser.parse_args()
    model = load_model(RESNET, device="cpu")
    samples = imagenet_samples(arguments.data, "report")[:N_IMAGES]
    if arguments.bfloat16:
        compare_dtypes(model.module, load_inputs(model, *samples))
    else:
        print_costs(model, samples, arguments)


def print_costs(
    model: LoadedModel, samples: Sequence[Sample], arguments: argparse.Namespace
) -> None:
    images = load_inputs(model, *samples)
    print_heading(["Calls", "Rows", "Reads", "Time, to the bare model's"])
    row_seconds = best_seconds_per_row(model.module, images)
    for name, work in cases(model, samples, images).items():
        if not is_selected(name, arguments):
            continue
        # Watching every operator is slow, so a run gives either the reads or the time.
        reads = ScalarReads() if arguments.reads else None
        with counted(model.module, reads) as counts:
            elapsed = seconds(work)
        if arguments.reads:
            print_cells([name, counts["calls"], counts["rows"], counts["reads"], ""])
        else:
            ratio = elapsed / (row_seconds * counts["rows"])
            print_cells([name, counts["calls"], counts["rows"], "", f"{ratio:.2f}"])
    # A second timing shows whether the machine has stayed as quiet as it was.
    final_row_seconds = best_seconds_per_row(model.module, images)
    print(
        f"The bare model: {row_seconds * 1e3:.1f} ms a row, "
        f"and at the end {final_row_seconds * 1e3:.1f}"
    )


def best_seconds_per_row(network: nn.Module, images: Tensor) -> float:
    """Return the bare model's time for a row, at its best batch size and memory layout."""
    many_images = images.repeat(4, 1, 1, 1)
    timings = []
    for batch_size in (4, 8, 16, 32):
        for layout in (torch.contiguous_format, torch.channels_last):
            batch = many_images[:batch_size].contiguous(memory_format=layout)
            timings.append(_seconds_per_row(network, batch))
    return min(timings)


def cases(
    model: LoadedModel, samples: Sequence[Sample], images: Tensor
) -> dict[str, Callable[[], object]]:
    """Return each row's work. Others' methods get a batch size that suits the model."""
    network = model.module
    target = network(images).argmax(1)
    maps = images.abs().sum(1, keepdim=True)

    coiba = CoIBA(network)
    coiba.attribute(images[:1], n_updates=1)  # The first call finds the layers.
    occlusion = partial(
        Occlusion(network).attribute,
        images,
        sliding_window_shapes=(3, 32, 32),
        strides=(3, 24, 24),
        target=target,
    )
    # KernelShap's features are the cells of a 7x7 grid, each of 32x32 pixels.
    cells = torch.arange(49).view(1, 1, 7, 7).kron(torch.ones(32, 32, dtype=torch.long))
    kernel_shap = partial(
        KernelShap(network).attribute,
        images,
        target=target,
        feature_mask=cells,
        n_samples=128,
        perturbations_per_eval=N_IMAGES,
    )
    values_per_step = images[0].numel() // N_STEPS
    pixel_flipping = partial(
        quantus.PixelFlipping(features_in_step=values_per_step, disable_warnings=True),
        network,
        images.numpy(),
        target.numpy(),
        maps.expand_as(images).numpy(),
        device="cpu",
    )
    return {
        "MHE": partial(MHE(network).attribute, images, seed=0),
        "RISE, 128 masks": partial(RISE(network).attribute, images, n_samples=128),
        "CoIBA": partial(coiba.attribute, images),
        "Captum's Occlusion": occlusion,
        "Captum's KernelShap": kernel_shap,
        "deletion": partial(metrics.deletion, network, images, maps, steps=N_STEPS),
        "Quantus's PixelFlipping": pixel_flipping,
        "evaluate, MHE": partial(_evaluate_afresh, model, samples, "mhe"),
        "evaluate, saliency": partial(_evaluate_afresh, model, samples, "saliency"),
    }


def compare_dtypes(network: nn.Module, images: Tensor) -> None:
    """Print how MHE's maps in bfloat16 differ from those in float32."""
    # Every channel holds the same map.
    bfloat16_maps = MHE(network, dtype="bfloat16").attribute(images, seed=0)[:, :1]
    float32_maps = MHE(network).attribute(images, seed=0)[:, :1]
    correlations = [
        spearmanr(bfloat16_map.flatten(), float32_map.flatten()).statistic
        for bfloat16_map, float32_map in zip(bfloat16_maps, float32_maps, strict=True)
    ]
    bfloat16_gains = metrics.relevance_gain(network, images, bfloat16_maps, steps=8).numpy()
    float32_gains = metrics.relevance_gain(network, images, float32_maps, steps=8).numpy()
    differences = bfloat16_gains - float32_gains
    print(
        f"MHE in bfloat16: rank correlation {np.mean(correlations):.2f}, relevance gain "
        f"{differences.mean():+.3f} +- {sem(differences):.3f} of {float32_gains.mean():.3f}"
    )


@torch.no_grad()
def _seconds_per_row(network: nn.Module, batch: Tensor) -> float:
    network(batch)  # The first pass at a new shape is slower.
    n_passes = _N_TIMED_ROWS // len(batch)
    return sum(seconds(partial(network, batch)) for _ in range(n_passes)) / _N_TIMED_ROWS


def _evaluate_afresh(model: LoadedModel, samples: Sequence[Sample], method: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for sample in samples:
            shutil.copy(sample.path, folder)
        evaluate(folder, model, method, METRICS, out=Path(folder, "out"), show_progress=False)


if __name__ == "__main__":
    main()
