"""Measure what the MHE family costs besides the model, in time and in peak memory.

- trivial: the time of a query, with a model that takes next to none.
- memory: how the time and the peak grow from the default budget to 20,000 queries.
- share: the share of the time that is spent in a real model, ResNet-18.
"""

import argparse
import warnings
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from captum_faithful import load_model, read_image, sample_photo
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE

from .costs import Stopwatch, in_fresh_process, seconds

PARTS = ("trivial", "memory", "share")
MANY_QUERIES = 20_000
N_REPEATS = 3  # The best of so many timings counts.


class Case(NamedTuple):
    """A case is an explainer's class, its default number of queries, and any further options."""

    explainer_class: type
    n_samples: int
    options: Mapping[str, str] = {}


CASES = {
    "MHE": Case(MHE, 512),
    "MHE-e": Case(MHEe, 512),
    "MHE-pro": Case(MHEPro, 1024),
    "RISE": Case(RISE, 4000),
    "MHE paper": Case(MHE, 4000, {"preset": "paper"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=PARTS)
    parts = parser.parse_args().parts
    warnings.simplefilter("ignore", UserWarning)
    for name, case in CASES.items():
        if "trivial" in parts:
            print_time_per_query(name, case)
        if "memory" in parts:
            print_growth(name, case)
    if "share" in parts:
        model = load_model("resnet18.a1_in1k", device="cpu")
        image = model.preprocess(read_image(sample_photo()))
        print_bare_model_times(model.module, image)
        print_shares_in_the_model(model.module, image)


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


@torch.no_grad()
def print_bare_model_times(network: nn.Module, image: Tensor) -> None:
    for batch_size in (1, 4, 8, 16, 32):
        batch = image.repeat(batch_size, 1, 1, 1).contiguous(memory_format=torch.channels_last)
        best = min(seconds(partial(network, batch)) for _ in range(N_REPEATS))
        print(f"ResNet-18 alone, batches of {batch_size}: {1e3 * best / batch_size:.1f} ms a query")


def print_shares_in_the_model(network: nn.Module, image: Tensor) -> None:
    stopwatch = Stopwatch()
    network.register_forward_pre_hook(lambda *_: stopwatch.start())
    network.register_forward_hook(lambda *_: stopwatch.stop())
    for explainer_class in (MHE, MHEe, MHEPro):
        stopwatch.reset()
        total = seconds(partial(explainer_class(network).attribute, image, seed=0))
        share = stopwatch.seconds / total
        print(f"{explainer_class.get_name()}: {total:.1f} s, {share:.1%} of it in the model")


if __name__ == "__main__":
    main()
