"""The papers' experiments, as `captum-faithful evaluate` commands: small, or at full size.

Each is printed, run (or resumed) and reported on. `python -m benchmarks.claims` then judges them.
"""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from captum_faithful import cli
from captum_faithful.evaluation.metric_table import DEFAULT_METRICS
from captum_faithful.methods.table import METHODS

from .harness import make_parser

CAMS = [name for name in METHODS if "cam" in name]
TRANSFORMER_RIVALS = ("chefer-lrp", "generic", "iia", "vit-cx", "beyond")


class Experiment(NamedTuple):
    dataset: str  # a folder in --data
    methods: Sequence[str]
    metrics: Sequence[str]
    options: str


class Size:
    """The labels of the methods and metrics at one size."""

    def __init__(self, full: bool) -> None:
        self.full = full
        self.n_samples = 4000 if full else 1000
        self.rise = f"rise:n_samples={self.n_samples}"
        self.sobol = "sobol" if full else "sobol:n_designs=16"
        self.preset = "paper" if full else "fast"
        steps = "" if full else ",steps=14"
        self.mhe_curves = [f"{name}:protocol=mhe{steps}" for name in ("deletion", "insertion")]
        steps = 28 if full else 8
        self.coiba_curves = [f"deletion:baselines=black,steps={steps}", f"insertion:steps={steps}"]
        self.sensitivity_n = "sensitivity_n"
        if not full:
            self.sensitivity_n += ":levels=(3000,30000),n_sets=20"

    def mhe(self, name: str = "mhe", **options: object) -> str:
        return _variant(name, {"preset": "paper", "n_samples": self.n_samples, **options})

    def coiba(self, name: str = "coiba", **options: object) -> str:
        return _variant(name, {"preset": self.preset, **options})


def _variant(name: str, options: dict[str, object]) -> str:
    return f"{name}:{','.join(f'{key}={value}' for key, value in options.items())}"


def mhe_experiments(size: Size) -> dict[str, Experiment]:
    options = "--model resnet50.a1_in1k --size 224"
    if not size.full:
        options = "--model resnet18.a1_in1k --size 160 --limit 6"
    metrics = [*DEFAULT_METRICS[:5], *size.mhe_curves, "pointing_game", "energy_pointing_game"]
    thresholds = ["pnn:a=0.2", "pnn:a=0.4", "pnn:a=0.6", "pnn:a=0.8", "pnn:b=0.05", "pnn:b=0.2"]
    samplers = [size.mhe(), size.mhe("mhe-e"), size.mhe("mhe-pro"), size.rise]
    table = [*samplers, size.sobol, *CAMS]
    other_tables = table if size.full else [*samplers, "gradcam", "kpca-cam"]
    ablations = {
        "epsilon": (0.05, 0.2, 0.3, 0.5, 0.9) if size.full else (0.05, 0.5),
        "n_samples": (1000, 2000, 8000) if size.full else (250, 2000),
        "distance": ("l1", "l2", "linf", "dice") if size.full else ("l2", "dice"),
        "proposal": ("random",),
    }
    variants = [size.mhe(**{key: value}) for key, values in ablations.items() for value in values]
    return {
        "mhe-imagenet": Experiment("imagenet", table, [*metrics, *thresholds], options),
        "mhe-ablations": Experiment("imagenet", [size.mhe(), *variants], metrics, options),
        "mhe-cub": Experiment("cub", other_tables, metrics, options),
        "mhe-voc": Experiment("voc2012", other_tables, metrics, options),
    }


def coiba_experiments(size: Size) -> dict[str, Experiment]:
    def options(n_full: int, n_small: int = 6) -> str:
        return f"--model vit-base --target true --limit {n_full if size.full else n_small}"

    table = [size.coiba(), size.coiba("iba"), *TRANSFORMER_RIVALS]
    metrics = [*size.coiba_curves, *(["road", "road:order=lerf"] if size.full else [])]
    ablations = {
        "first_block": (2, 6, 8) if size.full else (2, 8),
        "last_block": (5, 7, 9) if size.full else (5,),
        "site": ("mlp", "block"),
        "beta": (0.01, 0.1, 10, 100) if size.full else (0.1, 10, 100),
    }
    variants = [size.coiba(**{key: value}) for key, values in ablations.items() for value in values]
    few = table if size.full else [*table[:2], "generic"]
    return {
        "coiba-imagenet": Experiment("imagenet", table, [*metrics, "ehr"], options(50_000)),
        "coiba-imagenet-a": Experiment("imagenet-a", table, metrics, options(7500)),
        "coiba-imagenet-r": Experiment("imagenet-r", table, metrics, options(30_000)),
        "coiba-ablations": Experiment(
            "imagenet", [table[0], *variants], size.coiba_curves, options(6000)
        ),
        "coiba-sensitivity-n": Experiment("imagenet", few, [size.sensitivity_n], options(1000, 4)),
    }


def experiment_parser(description: str | None, *folders: str) -> argparse.ArgumentParser:
    parser = make_parser(description, *folders)
    parser.add_argument("--full", action="store_true", help="the papers' sizes, for a GPU")
    return parser


def results_folder(arguments: argparse.Namespace, name: str) -> Path:
    return arguments.cache / ("papers-full" if arguments.full else "papers") / name


def main() -> None:
    parser = experiment_parser(__doc__, "data")
    parser.add_argument("--print", action="store_true", help="only print the commands")
    parser.epilog = "Other options, such as --model or --ray, go to 'evaluate'."
    arguments, more = parser.parse_known_args()
    size = Size(arguments.full)
    for name, experiment in (mhe_experiments(size) | coiba_experiments(size)).items():
        if arguments.rows and name not in arguments.rows:
            continue
        dataset, out = arguments.data / experiment.dataset, str(results_folder(arguments, name))
        command = ["evaluate", str(dataset), "--out", out, "--method", *experiment.methods]
        command += ["--metric", *experiment.metrics, *experiment.options.split(), *more]
        print(f"\n# {name}\ncaptum-faithful {shlex.join(command)}", flush=True)
        if not dataset.is_dir():
            print(f"# not run: there is no {dataset}")
        elif not arguments.print and (cli.main(command) > 1 or cli.main(["report", out])):
            raise SystemExit(f"{name} could not be run.")


if __name__ == "__main__":
    main()
