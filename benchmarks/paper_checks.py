"""What `evaluate` cannot express: MHE's two assumptions, and CoIBA's sanity check."""

import argparse
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

from torch import Tensor

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_faithful import LoadedModel, load_model, read_dataset, read_image
from captum_faithful.evaluation.planning import shuffled_items
from captum_mhe import MHE

from .harness import Row, Scores, load, stored_row
from .papers import Size, experiment_parser, results_folder

CONFIDENCES = (0, 0.2, 0.4, 0.6, 0.8, 1)
DISTANCES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
CUMULATIVE = (9, 6, 3, 0)
INDEPENDENT = (10, 8, 6, 4, 2, 0)


def assumptions(model: LoadedModel, size: Size, path: Path) -> Scores:
    """The scores of the maps made of the proposals in each interval, if it has any."""
    network, x = model.module, load(model, path)
    options = {"preset": "paper", "n_samples": size.n_samples, "seed": 0, "keep_samples": True}
    ((trace,),) = MHE(network).explain(x, **options).samples
    masks, confidence = trace.masks[trace.fresh], trace.log_odds[trace.fresh][:, 0].sigmoid()
    curve = {"protocol": "mhe", "steps": None if size.full else 14}
    positive = {
        "deletion": partial(metrics.deletion, **curve),
        "insertion": partial(metrics.insertion, **curve),
        "average_drop": metrics.average_drop,
        "average_increase": metrics.average_increase,
    }
    checks = (
        (confidence, CONFIDENCES, positive),
        (trace.distance[trace.fresh], DISTANCES, {"dis": metrics.dis}),
    )
    scores = {}
    for values, edges, judges in checks:
        for low, high in pairwise(edges):
            inside = (values >= low) & ((values < high) | (high == 1))
            for name, judge in judges.items() if inside.any() else ():
                summed = _weighted_sum(masks[inside], confidence[inside])
                scores[f"{name} {low}-{high}"] = float(judge(network, x, summed))
    return scores


def _weighted_sum(masks: Tensor, weights: Tensor) -> Tensor:
    return (weights @ masks.to(weights)).view(1, 8, 8)


def sanity(model: LoadedModel, size: Size, paths: list[Path]) -> dict[Path, Scores]:
    """All the images at once, since CoIBA calibrates itself anew for every randomised copy."""
    x = model.preprocess(*(read_image(path, upright=False) for path in paths))
    check = partial(metrics.sanity_check, CoIBA, model.module, x, options={"preset": size.preset})
    alone = INDEPENDENT if size.full else INDEPENDENT[::2]
    columns = {
        "from block": (CUMULATIVE, check(layers=[f"blocks.{n}" for n in CUMULATIVE])),
        "attention": (alone, check(layers=[f"blocks.{n}.attn" for n in alone], mode="independent")),
    }
    return {
        path: {
            f"{kind} {block}": float(value)
            for kind, (blocks, similarities) in columns.items()
            for block, value in zip(blocks, similarities[place], strict=True)
        }
        for place, path in enumerate(paths)
    }


def check_rows(arguments: argparse.Namespace) -> dict[str, Row]:
    """On the first images of the sample that `benchmarks.papers` uses."""
    size, folder = Size(arguments.full), results_folder(arguments, "").name
    items = shuffled_items(read_dataset(arguments.data / "imagenet"), seed=0, by_label=False)
    paths = [item.sample.path for item in items]
    for_mhe, for_coiba = (paths[:1000], paths[:1000]) if size.full else (paths[:12], paths[:4])
    name, side = ("resnet50.a1_in1k", 224) if size.full else ("resnet18.a1_in1k", 160)
    resnet = cache(lambda: load_model(name, size=side))
    checked = cache(lambda: sanity(load_model("vit-base"), size, for_coiba))
    experiments = {
        "assumptions": (for_mhe, lambda path: assumptions(resnet(), size, path)),
        "sanity": (for_coiba, lambda path: checked()[path]),
    }
    return {
        name: stored_row(arguments, f"{folder}/{name}", *how) for name, how in experiments.items()
    }


def main() -> None:
    for name, row in check_rows(experiment_parser(__doc__, "data").parse_args()).items():
        for key in sorted({key for scores in row.values() for key in scores}):
            known = [scores[key] for scores in row.values() if key in scores]
            print(f"{name}, {key}: {sum(known) / len(known):.3f} ({len(known)} images)")


if __name__ == "__main__":
    main()
