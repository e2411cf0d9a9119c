"""The commands and their options."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from captum_common.version import __version__

from ..evaluation.metric_table import METRICS
from ..limits import LAYOUTS, MOST_PIXELS, MOST_TABLE_BYTES, MOST_XML_BYTES
from ..methods.table import INSPECTING, METHODS, find_name, parse_variant
from .terminal import print_message


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_message(f"{message.rstrip('.')}. See '{self.prog} --help'.")
        self.exit(2)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="captum-faithful", description="Explain vision models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_explain(commands)
    _add_inspect(commands)
    _add_calibrate(commands)
    _add_evaluate(commands)
    _add_report(commands)
    _add_funnybirds(commands)
    for command in commands.choices.values():
        command.add_argument(
            "--traceback", action="store_true", help="show where an error came from"
        )
    arguments, extra = parser.parse_known_args(argv)
    command = commands.choices[arguments.command]

    # Images may also come after the options, where `--method` would take them for methods.
    given = getattr(arguments, "method", None)
    names = [given] if isinstance(given, str) else given or ["mhe"]
    if arguments.command == "explain":
        late = [word for word in names[1:] if _is_path(word)]
        names = [name for name in names if name not in late]
        arguments.images += [Path(word) for word in late + extra if not word.startswith("-")]
        extra = [word for word in extra if word.startswith("-")]
    if extra:
        command.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        arguments.variants = [parse_variant(name) for name in dict.fromkeys(names)]
    except ValueError as error:
        command.error(str(error))
    return arguments


def _is_path(word: str) -> bool:
    name = word.partition(":")[0]
    return (
        name != "python"
        and not find_name(name)
        and (bool(Path(name).suffix) or Path(word).exists())
    )


def _add_explain(commands: Any) -> None:
    command = commands.add_parser(
        "explain",
        help="draw and save the maps of some images",
        description="For each image, write a figure and each method's raw map (.npy). An image "
        f"that is unreadable, or over {MOST_PIXELS // 10**6} megapixels, is named and skipped.",
    )
    add = command.add_argument
    add("images", nargs="*", type=Path, metavar="IMAGE", help="files or folders (default: a cat)")
    _add_methods(command, "mhe")
    add("--target", metavar="CLASS", help="a class's name or number (default: the predicted)")
    add("--against", metavar="CLASS", help="explain why the target and not this (MHE, CoIBA)")
    add(
        "--out", type=Path, default=Path("explanations"), metavar="DIR", help="default: %(default)s"
    )
    _add_model_options(command, required=False)


def _add_calibrate(commands: Any) -> None:
    command = commands.add_parser(
        "calibrate",
        help="measure CoIBA's or IBA's statistics on a folder of images",
        description="Measure the statistics that CoIBA or IBA draws its noise from.",
    )
    add = command.add_argument
    add("folder", type=Path, metavar="FOLDER", help="images, also in folders below it")
    add("--out", type=Path, required=True, metavar="FILE", help="the safetensors file to write")
    add("--method", default="coiba", metavar="NAME", help="coiba (default) or iba, with options")
    _add_limit(command, minimum=2)
    add("--seed", type=_at_least(0), default=0, help="default: %(default)s")
    _add_model_options(command, required=True)


def _add_evaluate(commands: Any) -> None:
    command = commands.add_parser(
        "evaluate",
        help="score methods on a data set; the same command resumes",
        description="Score every method by every metric on every image, into DIR/results.sqlite. "
        "Work that is there already is not done again, so a run can be resumed or added to. "
        f"An XML annotation may have {MOST_XML_BYTES // 10**6} MB, and a list or CSV file "
        f"{MOST_TABLE_BYTES // 10**6} MB.",
    )
    add = command.add_argument
    add("dataset", type=Path, metavar="DATASET_ROOT")
    add("--out", type=Path, required=True, metavar="DIR")
    _add_methods(command, "those in DIR")
    add(
        "--metric",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"one or more of {', '.join(METRICS)} (default: those in DIR; at first, the cheap "
        "ones); options follow a colon, as in deletion:protocol=mhe",
    )
    add(
        "--target",
        default="predicted",
        metavar="CLASS",
        help="predicted (default), true, or one column's name or number",
    )
    _add_limit(command)
    add(
        "--controls",
        action=argparse.BooleanOptionalAction,
        help="add maps that never ask the model (default: wherever relevance_gain is scored)",
    )
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME"}
    add("--redo", **several, help="make a method's or a metric's results again")
    add("--drop", **several, help="take a method or a metric out of DIR")
    _add_run_options(command)


def _add_inspect(commands: Any) -> None:
    command = commands.add_parser(
        "inspect",
        help="find what a classifier relies on; the same command resumes",
        description="Explain a sample of each class, and test the evidence that recurs by removing "
        "and pasting it. Writes inspection.html and findings.csv into DIR.",
    )
    add = command.add_argument
    add("dataset", type=Path, metavar="DATASET_ROOT")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--per-class", type=_at_least(2), default=12, metavar="N", help="maps (default: 12)")
    add("--method", default=INSPECTING, metavar="NAME", help="default: %(default)s")
    add("--seed", type=_at_least(0), default=0, help="default: %(default)s")
    _add_limit(command)
    _add_run_options(command)


def _add_run_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--retry", action="store_true", help="try again what has failed")
    add = command.add_argument_group("the data set").add_argument
    add("--layout", choices=LAYOUTS, help="default: recognised from the files")
    add("--split", metavar="NAME", help="default: val, or CUB's test; 'all' is every image")
    add(
        "--annotations",
        type=Path,
        metavar="PATH",
        help="ImageNet's CSV or XML folder, if elsewhere",
    )
    add("--no-masking", action="store_true", help="on ImageNet-A and -R, keep all 1000 classes")
    add = command.add_argument_group("the workers").add_argument
    add(
        "--ray",
        nargs="?",
        const=True,
        default=False,
        metavar="ADDRESS",
        help="a local Ray, or a cluster",
    )
    add("--workers", type=_at_least(1), metavar="N", help="default: one per GPU, or per four CPUs")
    add("--threads", type=_at_least(1), metavar="N", help="PyTorch's threads in each worker")
    add("--batch-size", type=_at_least(1), default=8, metavar="N", help="images that run together")
    add("--decoders", type=_at_least(0), metavar="N", help="processes that decode images ahead")
    _add_model_options(command, required=True)


def _add_report(commands: Any) -> None:
    command = commands.add_parser(
        "report",
        help="write a page, CSV and LaTeX from the results of 'evaluate'",
        description="Write report.html, scores.csv, summary.csv, maps.csv, failures.csv, "
        "tables.tex and a figure of maps into DIR, also while an evaluation is still running.",
    )
    add = command.add_argument
    add("folder", type=Path, metavar="DIR")
    add("--reference", metavar="METHOD", help="for the paired differences (default: the first)")


def _add_funnybirds(commands: Any) -> None:
    command = commands.add_parser(
        "funnybirds",
        help="run the FunnyBirds protocols",
        description="Print each method's FunnyBirds scores, for a model trained on that data set. "
        "The published models take --mean 0 --std 1, with their --size.",
    )
    command.add_argument("dataset", type=Path, metavar="DATASET_ROOT")
    command.add_argument("--out", type=Path, metavar="FILE", help="also write the scores as CSV")
    _add_methods(command, "mhe")
    _add_limit(command)
    command.add_argument(
        "--published", action="store_true", help="give the last class a CSDC of 0, as published"
    )
    _add_model_options(command, required=True)


def _add_limit(command: argparse.ArgumentParser, minimum: int = 1) -> None:
    command.add_argument(
        "--limit",
        type=_at_least(minimum),
        metavar="N",
        help="use a seeded sample of so many images",
    )


def _add_methods(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument(
        "--method",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"one or more of {', '.join(METHODS)} (default: {default}), or your own as "
        "python:MODULE:FACTORY; options follow a colon, as in mhe:preset=paper,n_samples=1000",
    )
    command.add_argument("--statistics", type=Path, metavar="FILE", help="from 'calibrate'")
    command.add_argument("--seed", type=_at_least(0), default=0, help="default: %(default)s")


def _add_model_options(command: argparse.ArgumentParser, required: bool) -> None:
    add = command.add_argument_group("the model").add_argument
    add(
        "--model",
        required=required,
        metavar="NAME",
        help="a timm name, torchvision:NAME, hf:NAME, open_clip:NAME, onnx:FILE or "
        "python:MODULE:FUNCTION" + ("" if required else " (default: one that suits the method)"),
    )
    add("--checkpoint", type=Path, metavar="FILE", help="fine-tuned weights")
    add(
        "--class-names",
        type=Path,
        metavar="PATH",
        help="a file with one name per line, or JSON; or a data set, for its sorted folders",
    )
    add(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="a class of a CLIP or SigLIP model (repeat it), or a question for a language model",
    )
    add(
        "--similar-to",
        action="append",
        type=Path,
        metavar="IMAGE",
        help="explain the resemblance of embeddings to this image's; repeat it",
    )
    add(
        "--transform",
        metavar="NAME",
        help="imagenet, library (the pretrained model's) or python:MODULE:NAME; your own network, "
        "ONNX file or checkpoint needs this, or all of --size, --mean and --std",
    )
    add("--mean", type=float, nargs="+", help="replaces the model's normalisation, with --std")
    add("--std", type=float, nargs="+")
    add("--size", type=_size, metavar="N|HxW", help="resize to this, without a crop")
    add(
        "--scores",
        choices=("auto", "logits", "probabilities", "sigmoid", "value", "similarity"),
        default="auto",
        help="what the model returns (default: %(default)s)",
    )
    add(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="black and white in files of over 8 bits (default: 0 65535, or 0 1 for floats)",
    )
    add("--one-at-a-time", action="store_true", help="never give the model a batch")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="run the model under autocast")
    add("--device", default="auto", help="cpu, cuda, mps... (default: the best one present)")


def _at_least(minimum: int) -> Any:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number of {minimum} or more")
        return int(text)

    return convert


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    return _at_least(1)(height), _at_least(1)(width or height)
