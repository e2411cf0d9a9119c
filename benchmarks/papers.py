"""Run the papers' experiments as `captum-faithful` commands: small, or at full size.

Each command is printed, and then run or resumed. Without --rows, the experiments are those that
`python -m benchmarks.claims` judges.
"""

import argparse
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from captum_faithful import cli, method_names

from .comparison import Curves
from .protocol import make_parser

CLAIMS_EXPERIMENTS = ("mhe-imagenet", "coiba-imagenet", "coiba-sites", "coiba-beta")
ALL_CAMS = tuple(name for name in method_names() if "cam" in name)
COIBA = "coiba:preset=paper"
IBA = "iba:preset=paper"
VIT = "vit-base"
HIGH_BETAS = (10, 100)
OTHER_SITES = ("mlp", "block")
# These are tried in place of the defaults of MHE, of CoIBA, and of PNN's two thresholds.
MHE_ABLATIONS = {
    "epsilon": (0.05, 0.2, 0.3, 0.5, 0.9),
    "n_samples": (500, 2000, 8000),
    "distance": ("l1", "l2", "linf", "dice"),
    "proposal": ("random",),
}
COIBA_ABLATIONS = {"first_block": (2, 6, 8), "last_block": (5, 7, 9), "beta": (0.01, 0.1)}
PNN_VARIANTS = ("pnn:a=0.2", "pnn:a=0.4", "pnn:a=0.6", "pnn:a=0.8", "pnn:b=0.05", "pnn:b=0.2")
_SOME_IMAGES_FAILED = 1  # `evaluate` then exits with this status, and its results can be reported.


class Experiment(NamedTuple):
    """An experiment scores some methods on `n_images` images of a data set, or else on all."""

    dataset: str  # This is a folder in --data.
    model: str
    methods: Sequence[str]
    metrics: Sequence[str]
    n_images: int | None
    options: str


@dataclass(frozen=True, kw_only=True)
class Scale:
    """A scale holds the settings in which the small experiments differ from the papers' own.

    Methods and metrics are named as `evaluate` takes them.
    """

    is_full: bool
    folder_name: str
    resnet: str
    resnet_size: int
    n_samples: int  # The MHE family and RISE get so many queries.
    cams: Sequence[str]
    further_black_boxes: Sequence[str]
    mhe_curves: Curves
    attention_methods: Sequence[str]
    n_calibration_images: int
    n_ablation_noise_samples: int
    coiba_curves: Curves

    @property
    def rise(self) -> str:
        return f"rise:n_samples={self.n_samples}"

    def mhe(self, name: str = "mhe", **options: object) -> str:
        """Return the label of a member of the MHE family at this scale, with further options."""
        return _label(name, {"preset": "paper", "n_samples": self.n_samples, **options})

    def ablated_coiba(self, **options: object) -> str:
        """Return the label of CoIBA as the ablations run it, with further options."""
        n_noise_samples = self.n_ablation_noise_samples
        return _label("coiba", {"preset": "paper", "n_noise_samples": n_noise_samples, **options})

    def n_images(self, small: int, full: int | None) -> int | None:
        return full if self.is_full else small


# This leaves out the four costly rivals: ScoreCAM, Sobol, IIA and ViT-CX.
SMALL = Scale(
    is_full=False,
    folder_name="papers",
    resnet="resnet18.a1_in1k",
    resnet_size=112,
    n_samples=1000,
    cams=[name for name in ALL_CAMS if name != "scorecam"],
    further_black_boxes=[],
    mhe_curves=Curves("deletion:protocol=mhe,steps=14", "insertion:protocol=mhe,steps=14"),
    attention_methods=["chefer-lrp", "generic", "beyond"],
    n_calibration_images=64,
    n_ablation_noise_samples=2,
    coiba_curves=Curves("deletion:baselines=black,steps=8", "insertion:steps=8"),
)
FULL = Scale(
    is_full=True,
    folder_name="papers-full",
    resnet="resnet50.a1_in1k",
    resnet_size=224,
    n_samples=4000,
    cams=ALL_CAMS,
    further_black_boxes=["sobol"],
    mhe_curves=Curves("deletion:protocol=mhe", "insertion:protocol=mhe"),
    attention_methods=["chefer-lrp", "generic", "beyond", "iia", "vit-cx"],
    n_calibration_images=1000,
    n_ablation_noise_samples=10,
    coiba_curves=Curves("deletion:baselines=black,steps=28", "insertion:steps=28"),
)


def mhe_experiments(scale: Scale) -> dict[str, Experiment]:
    family = [scale.mhe(), scale.mhe("mhe-e"), scale.mhe("mhe-pro")]
    metrics = ["dis", "area", "average_drop", "pnn", *scale.mhe_curves, "energy_pointing_game"]
    comparison = Experiment(
        dataset="imagenet",
        model=scale.resnet,
        methods=[*family, scale.rise, *scale.further_black_boxes, *scale.cams],
        metrics=metrics,
        n_images=scale.n_images(small=60, full=None),
        options=f"--size {scale.resnet_size} --controls",
    )
    return {
        "mhe-imagenet": comparison,
        "mhe-cub": comparison._replace(dataset="cub"),
        "mhe-voc": comparison._replace(dataset="voc2012"),
        "mhe-ablations": comparison._replace(methods=_ablation_labels(scale.mhe, MHE_ABLATIONS)),
        "mhe-pnn-thresholds": comparison._replace(metrics=["pnn", *PNN_VARIANTS]),
    }


def coiba_experiments(scale: Scale) -> dict[str, Experiment]:
    comparison = Experiment(
        dataset="imagenet",
        model=VIT,
        methods=[COIBA, IBA, *scale.attention_methods, "random", "centre"],
        metrics=scale.coiba_curves,
        n_images=scale.n_images(small=30, full=None),
        options="--target true",
    )

    def ablation(values: Mapping[str, Sequence[object]]) -> Experiment:
        methods = _ablation_labels(scale.ablated_coiba, values)
        return comparison._replace(methods=methods, n_images=scale.n_images(small=30, full=6000))

    return {
        "coiba-imagenet": comparison,
        "coiba-sites": ablation({"site": OTHER_SITES}),
        # This is judged by the confidence that each map records, so the cheapest metric will do.
        "coiba-beta": ablation({"beta": HIGH_BETAS})._replace(
            metrics=["area"], n_images=scale.n_images(small=8, full=6000)
        ),
        "coiba-imagenet-a": comparison._replace(dataset="imagenet-a"),
        "coiba-imagenet-r": comparison._replace(dataset="imagenet-r"),
        "coiba-ablations": ablation(COIBA_ABLATIONS),
        "coiba-other-metrics": comparison._replace(
            metrics=["ehr", "road", "road:order=lerf", "sensitivity_n"],
            n_images=scale.n_images(small=30, full=1000),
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
    parser.add_argument("--model", help="in place of the experiments' own; give another --cache")
    parser.epilog = "Other options, such as --ray, go to 'evaluate'."
    arguments, further_options = parser.parse_known_args()
    experiments = mhe_experiments(arguments.scale) | coiba_experiments(arguments.scale)
    for name in arguments.rows or CLAIMS_EXPERIMENTS:
        if name not in experiments:
            parser.error(f"{name} is no experiment. Choose from {', '.join(experiments)}.")
        print(f"\n# {name}")
        for command in commands(name, experiments[name], arguments, further_options):
            print(f"captum-faithful {shlex.join(command)}", flush=True)
            if not arguments.print and cli.main(command) > _SOME_IMAGES_FAILED:
                raise SystemExit(f"{name} could not be run.")


def commands(
    name: str, experiment: Experiment, arguments: argparse.Namespace, further_options: Sequence[str]
) -> Iterator[list[str]]:
    """Yield the commands of an experiment, without those calibrations that are done already.

    CoIBA and IBA are calibrated, as in their papers. Since `evaluate` takes one file of statistics,
    each of their variants is added to the results by a command of its own.
    """
    out = results_folder(arguments, name)
    model = ["--model", arguments.model or experiment.model]
    evaluate = ["evaluate", str(arguments.data / experiment.dataset), *model, "--out", str(out)]
    evaluate += ["--metric", *experiment.metrics, *experiment.options.split(), *further_options]
    if experiment.n_images is not None:
        evaluate += ["--limit", str(experiment.n_images)]

    bottlenecks = [label for label in experiment.methods if label.startswith(("coiba", "iba"))]
    other_methods = [label for label in experiment.methods if label not in bottlenecks]
    if other_methods:
        yield [*evaluate, "--method", *other_methods]
    for label in bottlenecks:
        file_stem = re.sub(r"[:,=]", "-", label)
        statistics = results_folder(arguments, "statistics") / f"{file_stem}.safetensors"
        if not statistics.exists():
            # Another seed than that of `evaluate` draws another sample.
            sample = ["--limit", str(arguments.scale.n_calibration_images), "--seed", "1"]
            calibrate = ["calibrate", str(arguments.data / "imagenet"), *model, *sample]
            yield [*calibrate, "--method", label, "--out", str(statistics)]
        yield [*evaluate, "--method", label, "--statistics", str(statistics)]
    yield ["report", str(out)]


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
