"""Run the papers' experiments as `captum-faithful evaluate` commands: small, or at full size.

Each is printed, run (or resumed) and reported on. `python -m benchmarks.claims` then judges them.
"""

import argparse
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from captum_faithful import cli, method_names

from .comparison import Curves
from .protocol import is_selected, make_parser

CAMS = [name for name in method_names() if "cam" in name]
TRANSFORMER_RIVALS = ("chefer-lrp", "generic", "iia", "vit-cx", "beyond")
# PNN has two thresholds, a and b, which MHE's paper varies.
PNN_VARIANTS = ("pnn:a=0.2", "pnn:a=0.4", "pnn:a=0.6", "pnn:a=0.8", "pnn:b=0.05", "pnn:b=0.2")
_SOME_IMAGES_FAILED = 1  # `evaluate` then exits with this status, and its results can be reported.


class Experiment(NamedTuple):
    """An experiment holds the arguments of one `evaluate` command."""

    dataset: str  # This is a folder in --data.
    methods: Sequence[str]
    metrics: Sequence[str]
    options: str


@dataclass(frozen=True, kw_only=True)
class Scale:
    """A scale holds the settings in which the small experiments differ from the papers' own.

    Methods and metrics are named as `evaluate` takes them. The ablations map an option to the
    values that are tried in place of its default.
    """

    is_full: bool
    folder_name: str
    resnet: str
    resnet_size: int
    n_samples: int  # The MHE family and RISE get so many queries.
    sobol: str
    mhe_curves: Curves
    mhe_ablations: Mapping[str, Sequence[object]]
    coiba_preset: str
    coiba_curves: Curves
    coiba_ablations: Mapping[str, Sequence[object]]
    sensitivity_n: str

    @property
    def rise(self) -> str:
        return f"rise:n_samples={self.n_samples}"

    def mhe(self, name: str = "mhe", **options: object) -> str:
        """Return the label of a member of the MHE family at this scale, with further options."""
        return _label(name, {"preset": "paper", "n_samples": self.n_samples, **options})

    def coiba(self, name: str = "coiba", **options: object) -> str:
        """Return the label of CoIBA or IBA at this scale, with further options."""
        return _label(name, {"preset": self.coiba_preset, **options})


SMALL = Scale(
    is_full=False,
    folder_name="papers",
    resnet="resnet18.a1_in1k",
    resnet_size=160,
    n_samples=1000,
    sobol="sobol:n_designs=16",
    mhe_curves=Curves("deletion:protocol=mhe,steps=14", "insertion:protocol=mhe,steps=14"),
    mhe_ablations={
        "epsilon": (0.05, 0.5),
        "n_samples": (250, 2000),
        "distance": ("l2", "dice"),
        "proposal": ("random",),
    },
    coiba_preset="fast",
    coiba_curves=Curves("deletion:baselines=black,steps=8", "insertion:steps=8"),
    coiba_ablations={
        "first_block": (2, 8),
        "last_block": (5,),
        "site": ("mlp", "block"),
        "beta": (0.1, 10, 100),
    },
    sensitivity_n="sensitivity_n:levels=(3000,30000),n_sets=20",
)
FULL = Scale(
    is_full=True,
    folder_name="papers-full",
    resnet="resnet50.a1_in1k",
    resnet_size=224,
    n_samples=4000,
    sobol="sobol",
    mhe_curves=Curves("deletion:protocol=mhe", "insertion:protocol=mhe"),
    mhe_ablations={
        "epsilon": (0.05, 0.2, 0.3, 0.5, 0.9),
        "n_samples": (1000, 2000, 8000),
        "distance": ("l1", "l2", "linf", "dice"),
        "proposal": ("random",),
    },
    coiba_preset="paper",
    coiba_curves=Curves("deletion:baselines=black,steps=28", "insertion:steps=28"),
    coiba_ablations={
        "first_block": (2, 6, 8),
        "last_block": (5, 7, 9),
        "site": ("mlp", "block"),
        "beta": (0.01, 0.1, 10, 100),
    },
    sensitivity_n="sensitivity_n",
)


def mhe_experiments(scale: Scale) -> dict[str, Experiment]:
    options = f"--model {scale.resnet} --size {scale.resnet_size}"
    if not scale.is_full:
        options += " --limit 6"
    metrics = [
        "dis",
        "area",
        "average_drop",
        "average_increase",
        "pnn",
        *scale.mhe_curves,
        "pointing_game",
        "energy_pointing_game",
    ]
    samplers = [scale.mhe(), scale.mhe("mhe-e"), scale.mhe("mhe-pro"), scale.rise]
    all_methods = [*samplers, scale.sobol, *CAMS]
    cub_and_voc_methods = all_methods if scale.is_full else [*samplers, "gradcam", "kpca-cam"]
    ablations = _ablation_labels(scale.mhe, scale.mhe_ablations)
    return {
        "mhe-imagenet": Experiment("imagenet", all_methods, [*metrics, *PNN_VARIANTS], options),
        "mhe-ablations": Experiment("imagenet", ablations, metrics, options),
        "mhe-cub": Experiment("cub", cub_and_voc_methods, metrics, options),
        "mhe-voc": Experiment("voc2012", cub_and_voc_methods, metrics, options),
    }


def coiba_experiments(scale: Scale) -> dict[str, Experiment]:
    def options(full_limit: int, small_limit: int = 6) -> str:
        limit = full_limit if scale.is_full else small_limit
        return f"--model vit-base --target true --limit {limit}"

    bottlenecks = [scale.coiba(), scale.coiba("iba")]
    methods = [*bottlenecks, *TRANSFORMER_RIVALS]
    sensitivity_methods = methods if scale.is_full else [*bottlenecks, "generic"]
    ablations = _ablation_labels(scale.coiba, scale.coiba_ablations)
    metrics = list(scale.coiba_curves)
    if scale.is_full:
        metrics += ["road", "road:order=lerf"]
    return {
        "coiba-imagenet": Experiment("imagenet", methods, [*metrics, "ehr"], options(50_000)),
        "coiba-imagenet-a": Experiment("imagenet-a", methods, metrics, options(7500)),
        "coiba-imagenet-r": Experiment("imagenet-r", methods, metrics, options(30_000)),
        "coiba-ablations": Experiment("imagenet", ablations, scale.coiba_curves, options(6000)),
        "coiba-sensitivity-n": Experiment(
            "imagenet", sensitivity_methods, [scale.sensitivity_n], options(1000, small_limit=4)
        ),
    }


def make_experiment_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose arguments have a `scale`, which is `SMALL` or `FULL`."""
    parser = make_parser(description, "data")
    parser.add_argument(
        "--full",
        dest="scale",
        action="store_const",
        const=FULL,
        default=SMALL,
        help="the papers' sizes, for a GPU",
    )
    return parser


def results_folder(arguments: argparse.Namespace, experiment_name: str) -> Path:
    return arguments.cache / arguments.scale.folder_name / experiment_name


def main() -> None:
    parser = make_experiment_parser(__doc__)
    parser.add_argument("--print", action="store_true", help="only print the commands")
    parser.epilog = "Other options, such as --model or --ray, go to 'evaluate'."
    arguments, further_options = parser.parse_known_args()
    experiments = mhe_experiments(arguments.scale) | coiba_experiments(arguments.scale)
    for name, experiment in experiments.items():
        if not is_selected(name, arguments):
            continue
        dataset = arguments.data / experiment.dataset
        out = str(results_folder(arguments, name))
        command = ["evaluate", str(dataset), "--out", out]
        command += ["--method", *experiment.methods]
        command += ["--metric", *experiment.metrics]
        command += experiment.options.split() + further_options
        print(f"\n# {name}\ncaptum-faithful {shlex.join(command)}", flush=True)
        if not dataset.is_dir():
            print(f"# not run: there is no {dataset}")
        elif not arguments.print:
            _evaluate_and_report(name, command, out)


def _evaluate_and_report(name: str, command: list[str], out: str) -> None:
    status = cli.main(command)
    if status <= _SOME_IMAGES_FAILED:
        status = cli.main(["report", out])
    if status != 0:
        raise SystemExit(f"{name} could not be run.")


def _ablation_labels(
    make_label: Callable[..., str], ablations: Mapping[str, Sequence[object]]
) -> list[str]:
    """Return the label of the unchanged method, and then one for each value of each option."""
    labels = [make_label()]
    for option, values in ablations.items():
        labels += [make_label(**{option: value}) for value in values]
    return labels


def _label(name: str, options: Mapping[str, object]) -> str:
    pairs = [f"{option}={value}" for option, value in options.items()]
    return f"{name}:{','.join(pairs)}"


if __name__ == "__main__":
    main()
