"""Every method that needs no transformer, on the models whose true map is known.

A figure is the least share of any cause that lies in the map's top pixels, twice as many as the
causes have. For the indifferent model it is the map's correlation with the photo's edges.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from captum_faithful import load_model
from captum_faithful.methods.runner import MethodRunner
from captum_faithful.methods.table import parse_variant
from captum_metrics import edges

from .black_boxes import greedy_search, shap_bpt, shap_partition
from .truths import TRUTHS, Planted, coverage, photo

SIZE = 224
TABLE = ("mhe", "mhe-e", "mhe-pro", "mhe:preset=paper", "rise", "sobol")
TABLE += ("occlusion", "integrated-gradients", "saliency", "edges")


def from_the_table(name: str, model: Planted, x: Tensor) -> Tensor:
    loaded = load_model(model, size=SIZE, transform="imagenet", device="cpu", output="logits")
    return MethodRunner(parse_variant(name), loaded).run(x, 1, seed=0).map


METHODS: dict[str, Callable[[Planted, Tensor], Tensor]] = {
    **{name: partial(from_the_table, name) for name in TABLE},
    "shap Partition": shap_partition,
    "ShapBPT": shap_bpt,
    "Greedy search": greedy_search,
}


def figure(method: Callable[[Planted, Tensor], Tensor], truth: str, picture: str) -> float:
    model = Planted(TRUTHS[truth], photo(picture, SIZE))
    found = method(model, model.image)
    if truth != "indifferent":
        return coverage(found[None, None], model.causes)
    both = torch.stack([found.flatten(), edges(model.image)[0, 0].flatten()])
    return float(both.corrcoef()[0, 1].nan_to_num(0.0))  # a flat map is unlike anything


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(METHODS))
    warnings.simplefilter("ignore", UserWarning)
    print(f"| | {' | '.join(TRUTHS)} |\n|{'---|' * (len(TRUTHS) + 1)}")
    for name in parser.parse_args().rows:
        means = [sum(figure(METHODS[name], t, p) for p in ("cat", "coffee")) / 2 for t in TRUTHS]
        print(f"| {name} | {' | '.join(f'{mean:.2f}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
