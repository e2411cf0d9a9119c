"""Measure what the MHE family costs besides the model, in time and in peak memory.

- trivial: the time of a query, with a model that takes next to none.
- memory: how the time and the peak grow from the default budget to 20,000 queries.
- real: MHE's time and memory beside those of Integrated Gradients, on ResNet-18 and real photos.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from captum.attr import IntegratedGradients
from scipy.stats import sem
from torch import Tensor, nn

from captum_faithful import load_model
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE

from .costs import Stopwatch, in_fresh_process, seconds
from .mhe_maps import LONG_BUDGET
from .protocol import RESNET, imagenet_samples, load_inputs, make_parser

PARTS = ("trivial", "memory", "real")
MANY_QUERIES = 20_000
N_REPEATS = 3  # The best of so many timings counts.


class Case(NamedTuple):
    """A case is an explainer's class, its default number of queries, and any further options."""

    explainer_class: type
    n_samples: int
    options: Mapping[str, Any] = {}


CASES = {
    "MHE": Case(MHE, 80),
    "MHE without gradients": Case(MHE, 512, {"gradients": False}),
    "MHE-pro without gradients": Case(MHEPro, 1024, {"gradients": False}),
    "RISE": Case(RISE, 4000),
    "MHE paper": Case(MHE, 4000, {"preset": "paper"}),
}
# These are timed on real photos: the quick ones on all, and the others on a few.
REAL_METHODS: dict[str, tuple[type, Mapping[str, Any]]] = {
    "Integrated Gradients": (IntegratedGradients, {}),
    "MHE": (MHE, {"seed": 0}),
    "MHE-e": (MHEe, {"seed": 0}),
    "MHE-e long": (MHEe, {"seed": 0, "n_samples": LONG_BUDGET}),
    "MHE without gradients": (MHE, {"seed": 0, "gradients": False}),
}
_QUICK_METHODS = ("Integrated Gradients", "MHE")
_FEW_PHOTOS = 4


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--parts", nargs="+", default=PARTS)
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--limit", type=int, help="only the first so many images")
    arguments = parser.parse_args()
    parts = arguments.parts
    for name, case in CASES.items():
        if "trivial" in parts:
            print_time_per_query(name, case)
        if "memory" in parts:
            print_growth(name, case)
    if "real" in parts:
        print_real_times(arguments.data, arguments.size, arguments.limit)
        for name in _QUICK_METHODS:
            peak = in_fresh_process(
                explain_first_photo, name, arguments.data, arguments.size
            ).peak_mb
            print(f"{name}: the process peaks at {peak:.0f} MB")


def trivial_model(images: Tensor) -> Tensor:
    """Return three logits, each of which reads one pixel."""
    red = images[:, 0]
    return 2 * torch.stack([red[:, 60, 60], red[:, 150, 120], red[:, 20, 200]], dim=1)


def time_trivial_model(case: Case, n_samples: int) -> float:
    """Return the seconds that it takes to explain the trivial model."""

    def explain() -> None:
        image = 1 + torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
        explainer = case.explainer_class(trivial_model)
        explainer.attribute(image, n_samples=n_samples, seed=0, **case.options)

    return seconds(explain)


def print_time_per_query(name: str, case: Case) -> None:
    best = min(time_trivial_model(case, case.n_samples) for _ in range(N_REPEATS))
    print(f"{name}: {1e3 * best / case.n_samples:.2f} ms a query with a trivial model")


def print_growth(name: str, case: Case) -> None:
    few = in_fresh_process(time_trivial_model, case, case.n_samples)
    many = in_fresh_process(time_trivial_model, case, MANY_QUERIES)
    print(
        f"{name}: {few.peak_mb:.0f} MB; {MANY_QUERIES:,} queries take "
        f"{many.value / few.value:.0f} times the time and "
        f"{many.peak_mb / few.peak_mb:.2f} times the memory"
    )


def explain(name: str, network: nn.Module, image: Tensor, target: int) -> None:
    explainer_class, options = REAL_METHODS[name]
    explainer_class(network).attribute(image, target=target, **options)


def explain_first_photo(name: str, data: Path, size: int) -> None:
    model = load_model(RESNET, size=size, device="cpu")
    image = load_inputs(model, imagenet_samples(data, "report")[0])
    explain(name, model.module, image, int(model.module(image).argmax()))


def print_real_times(data: Path, size: int, limit: int | None) -> None:
    """Print each method's time as a share of Integrated Gradients' on the same photos."""
    model = load_model(RESNET, size=size, device="cpu")
    network = model.module
    images = load_inputs(model, *imagenet_samples(data, "report")[:limit]).split(1)
    targets = [int(network(image).argmax()) for image in images]
    for name in _QUICK_METHODS:
        explain(name, network, images[0], targets[0])  # The first call of each is slower.

    stopwatch = stopwatch_in(network)
    times: dict[str, list[float]] = {name: [] for name in REAL_METHODS}
    seconds_in_model = dict.fromkeys(REAL_METHODS, 0.0)
    for number, (image, target) in enumerate(zip(images, targets, strict=True)):
        for name in REAL_METHODS if number < _FEW_PHOTOS else _QUICK_METHODS:
            stopwatch.reset()
            times[name].append(seconds(partial(explain, name, network, image, target)))
            seconds_in_model[name] += stopwatch.seconds

    for name, own_times in times.items():
        ratios = np.divide(own_times, times["Integrated Gradients"][: len(own_times)])
        share_outside = 1 - seconds_in_model[name] / sum(own_times)
        print(
            f"{name}: {np.mean(own_times):.2f} s on {len(ratios)} photos, {share_outside:.1%} of "
            f"it outside the model. That is {ratios.mean():.2f} +- {sem(ratios):.2f} of IG's time, "
            f"and at most {ratios.max():.2f}."
        )


def stopwatch_in(network: nn.Module) -> Stopwatch:
    """Return a stopwatch that runs during the network's forward and backward passes."""
    stopwatch = Stopwatch()

    def end_forward_pass(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        stopwatch.stop()
        if inputs[0].requires_grad:
            output.register_hook(lambda _: stopwatch.start())
            inputs[0].register_hook(lambda _: stopwatch.stop())

    network.register_forward_pre_hook(lambda *_: stopwatch.start())
    network.register_forward_hook(end_forward_pass)
    return stopwatch


if __name__ == "__main__":
    main()
