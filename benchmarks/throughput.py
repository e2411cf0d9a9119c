"""A batch of 8 on ResNet-18: counts, and time as a ratio to the bare model's on as many rows."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import quantus
import torch
from captum.attr import KernelShap, Occlusion
from torch import Tensor, nn

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_faithful import LoadedModel, evaluate, load_model
from captum_metrics._explainers import rank_correlation
from captum_mhe import MHE
from captum_mhe.baselines import RISE

from .counting import ScalarReads, counted
from .harness import load, make_parser, sample_images
from .measuring import seconds

N_IMAGES, N_STEPS, SIZE = 8, 21, 224
METRICS = [f"insertion:steps={N_STEPS}", f"deletion:steps={N_STEPS}", "dis"]


@torch.no_grad()
def best_seconds_a_row(model: nn.Module, x: Tensor) -> float:
    batches = [
        x.repeat(4, 1, 1, 1)[:rows].contiguous(memory_format=layout)
        for rows in (4, 8, 16, 32)
        for layout in (torch.contiguous_format, torch.channels_last)
    ]

    def each(batch: Tensor) -> float:
        model(batch)
        return seconds(lambda: [model(batch) for _ in range(64 // len(batch))]) / 64

    return min(map(each, batches))


def evaluation(model: LoadedModel, paths: list[Path], method: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            shutil.copy(path, folder)
        evaluate(folder, model, method, METRICS, out=Path(folder, "out"), show_progress=False)


def cases(loaded: LoadedModel, paths: list[Path], x: Tensor) -> dict[str, Callable[[], Any]]:
    """Captum's and Quantus's get the chunks that suit the model, where they take any."""
    model, target = loaded.module, loaded.module(x).argmax(1)
    cells = torch.arange(49).view(1, 1, 7, 7).kron(torch.ones(32, 32, dtype=torch.long))
    maps, coiba = x.abs().sum(1, keepdim=True), CoIBA(model)
    coiba.attribute(x[:1], n_updates=1)  # which finds the layers, and calibrates
    flipping = quantus.PixelFlipping(features_in_step=3 * SIZE**2 // N_STEPS, disable_warnings=True)
    arrays = x.numpy(), target.numpy(), maps.expand_as(x).numpy()
    return {
        "MHE": partial(MHE(model).attribute, x, seed=0),
        "RISE, 128 masks": partial(RISE(model).attribute, x, n_samples=128),
        "CoIBA": partial(coiba.attribute, x),
        "Captum's Occlusion": partial(
            Occlusion(model).attribute, x, (3, 32, 32), (3, 24, 24), target=target
        ),
        "Captum's KernelShap": partial(
            KernelShap(model).attribute,
            x,
            target=target,
            feature_mask=cells,
            n_samples=128,
            perturbations_per_eval=N_IMAGES,
        ),
        "deletion": partial(metrics.deletion, model, x, maps, steps=N_STEPS),
        "Quantus's PixelFlipping": partial(flipping, model, *arrays, device="cpu"),
        "evaluate, MHE": partial(evaluation, loaded, paths, "mhe"),
        "evaluate, saliency": partial(evaluation, loaded, paths, "saliency"),
    }


def compare_dtypes(model: nn.Module, x: Tensor) -> None:
    maps = [MHE(model, dtype=dtype).attribute(x, seed=0)[:, :1] for dtype in ("bfloat16", None)]
    lower, full = (metrics.relevance_gain(model, x, own, steps=8) for own in maps)
    error = (lower - full).std() / len(x) ** 0.5
    print(
        f"MHE in bfloat16: rank correlation {rank_correlation(*maps).mean():.2f}, "
        f"relevance gain {(lower - full).mean():+.3f} +- {error:.3f} of {full.mean():.3f}"
    )


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--bfloat16", action="store_true", help="only compare MHE's maps in it")
    parser.add_argument("--reads", action="store_true", help="count them, in place of timing")
    arguments = parser.parse_args()
    model = load_model("resnet18.a1_in1k", device="cpu")
    paths = sample_images(arguments.data, "report")[:N_IMAGES]
    x = torch.cat([load(model, path) for path in paths])
    if arguments.bfloat16:
        compare_dtypes(model.module, x)
        return
    print("| | Calls | Rows | Reads | Time, to the bare model's |\n|---|---|---|---|---|")
    bare = best_seconds_a_row(model.module, x)
    for name, work in cases(model, paths, x).items():
        if not arguments.rows or name in arguments.rows:
            # Watching every operator is slow, so a run gives the reads or the time.
            with counted(model.module, ScalarReads() if arguments.reads else None) as counts:
                ratio = seconds(work) / (bare * counts["rows"])
            last = [counts["reads"], ""] if arguments.reads else ["", f"{ratio:.2f}"]
            cells = [name, counts["calls"], counts["rows"], *last]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"The bare model: {bare * 1e3:.1f} ms a row, and at the end", end=" ")
    print(f"{best_seconds_a_row(model.module, x) * 1e3:.1f}")


if __name__ == "__main__":
    main()
