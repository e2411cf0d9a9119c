"""This module defines the commands' options, and parses them. It must not import torch."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeAlias

from captum_common.version import __version__

from ..evaluation.metric_table import METRICS
from ..limits import LAYOUTS, MOST_PIXELS, MOST_TABLE_BYTES, MOST_XML_BYTES
from ..methods.table import DEFAULT_INSPECTION_METHOD, METHODS, find_name, parse_variant
from .terminal import print_message

_DEFAULT_METHOD = "mhe"

# `add_subparsers` returns this type, for which argparse has no public name.
_Commands: TypeAlias = "argparse._SubParsersAction[_Parser]"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Return the parsed arguments, or exit with status 2 if they are wrong.

    Besides the options, the result has `variants`: each `--method`, parsed with its own options.
    """
    parser = _Parser(prog="captum-faithful", description="Explain vision models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_commands(commands)

    arguments, leftovers = parser.parse_known_args(argv)
    command = commands.choices[arguments.command]
    methods = _requested_methods(arguments)

    if arguments.command == "explain":
        # Images may be named after the options. argparse then either returns their paths among
        # the unrecognised arguments or, as in `--method mhe cat.jpg`, mistakes them for methods.
        # The first word after --method is always a method.
        late_images = [word for word in methods[1:] if _looks_like_path(word)]
        methods = [word for word in methods if word not in late_images]
        late_images += [word for word in leftovers if not word.startswith("-")]
        leftovers = [word for word in leftovers if word.startswith("-")]
        arguments.images += [Path(word) for word in late_images]

    if leftovers:
        command.error(f"unrecognized arguments: {' '.join(leftovers)}")
    distinct_methods = dict.fromkeys(methods)
    try:
        arguments.variants = [parse_variant(method) for method in distinct_methods]
    except ValueError as error:
        command.error(str(error))
    return arguments


class _Parser(argparse.ArgumentParser):
    """This parser reports a mistake in one line, where argparse would print the whole usage."""

    def error(self, message: str) -> NoReturn:
        print_message(f"{message.rstrip('.')}. See '{self.prog} --help'.")
        self.exit(2)


def _requested_methods(arguments: argparse.Namespace) -> list[str]:
    """Return the values of --method as a list, or the default method if none was given.

    Depending on the command, the option takes several values, takes one, or does not exist.
    """
    requested = getattr(arguments, "method", None)
    if requested is None:
        return [_DEFAULT_METHOD]
    if isinstance(requested, str):
        return [requested]
    return requested


def _looks_like_path(word: str) -> bool:
    """Tell whether a word after --method is meant as a file or a folder."""
    name = word.partition(":")[0]
    if name == "python" or find_name(name):
        return False
    return bool(Path(name).suffix) or Path(word).exists()


def _add_commands(commands: _Commands) -> None:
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


def _add_explain(commands: _Commands) -> None:
    command = commands.add_parser(
        "explain",
        help="draw and save the maps of some images",
        description="For each image, write a figure and each method's raw map (.npy). An image "
        f"that is unreadable, or over {MOST_PIXELS // 10**6} megapixels, is named and skipped.",
    )
    command.add_argument(
        "images", nargs="*", type=Path, metavar="IMAGE", help="files or folders (default: a cat)"
    )
    _add_method_options(command, default=_DEFAULT_METHOD)
    command.add_argument(
        "--target", metavar="CLASS", help="a class's name or number (default: the predicted)"
    )
    command.add_argument(
        "--against", metavar="CLASS", help="explain why the target and not this (MHE, CoIBA)"
    )
    command.add_argument(
        "--out", type=Path, default=Path("explanations"), metavar="DIR", help="default: %(default)s"
    )
    _add_model_options(command, required=False)


def _add_calibrate(commands: _Commands) -> None:
    command = commands.add_parser(
        "calibrate",
        help="measure CoIBA's or IBA's statistics on a folder of images",
        description="Measure the statistics that CoIBA or IBA draws its noise from.",
    )
    command.add_argument(
        "folder", type=Path, metavar="FOLDER", help="images, also in folders below it"
    )
    command.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the safetensors file to write"
    )
    command.add_argument(
        "--method", default="coiba", metavar="NAME", help="coiba (default) or iba, with options"
    )
    _add_limit(command, minimum=2)
    _add_seed(command)
    _add_model_options(command, required=True)


def _add_evaluate(commands: _Commands) -> None:
    command = commands.add_parser(
        "evaluate",
        help="score methods on a data set; the same command resumes",
        description="Score every method by every metric on every image, into DIR/results.sqlite. "
        "Work that is there already is not done again, so a run can be resumed or added to. "
        f"An XML annotation may have {MOST_XML_BYTES // 10**6} MB, and a list or CSV file "
        f"{MOST_TABLE_BYTES // 10**6} MB.",
    )
    command.add_argument("dataset", type=Path, metavar="DATASET_ROOT")
    command.add_argument("--out", type=Path, required=True, metavar="DIR")
    _add_method_options(command, default="those in DIR")
    command.add_argument(
        "--metric",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"one or more of {', '.join(METRICS)} (default: those in DIR; at first, the cheap "
        "ones); options follow a colon, as in deletion:protocol=mhe",
    )
    command.add_argument(
        "--target",
        default="predicted",
        metavar="CLASS",
        help="predicted (default), true, or one column's name or number",
    )
    _add_limit(command)
    command.add_argument(
        "--controls",
        action=argparse.BooleanOptionalAction,
        help="add control maps that ignore the model (on by default with relevance_gain)",
    )
    command.add_argument(
        "--redo",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="make a method's or a metric's results again",
    )
    command.add_argument(
        "--drop",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="take a method or a metric out of DIR",
    )
    _add_run_options(command)


def _add_inspect(commands: _Commands) -> None:
    command = commands.add_parser(
        "inspect",
        help="find what a classifier relies on; the same command resumes",
        description="Show what each class is recognised by, and test marks and properties such as "
        "colour by putting them into other images. Writes inspection.html, inspection.json, "
        "findings.csv and predictions.csv into DIR.",
    )
    command.add_argument("dataset", type=Path, metavar="DATASET_ROOT")
    command.add_argument("--out", type=Path, required=True, metavar="DIR")
    command.add_argument(
        "--suspect",
        action="append",
        metavar="PICTURE|python:MODULE:FUNCTION",
        help="also test this: a picture to lay over the images, or a function that edits one",
    )
    command.add_argument(
        "--retest",
        type=Path,
        metavar="DIR",
        help="apply the findings and suspects of this earlier inspection to the model",
    )
    command.add_argument(
        "--fail-above",
        type=float,
        metavar="SHARE",
        help="exit with status 3 if a cue turns more than this share of other images, such as 0.05",
    )
    command.add_argument(
        "--per-class",
        type=_at_least(2),
        default=12,
        metavar="N",
        help="images to explain per class (default: 12)",
    )
    command.add_argument(
        "--method", default=DEFAULT_INSPECTION_METHOD, metavar="NAME", help="default: %(default)s"
    )
    _add_seed(command)
    _add_limit(command)
    _add_run_options(command)


def _add_run_options(command: argparse.ArgumentParser) -> None:
    """Add the options that `evaluate` and `inspect` share."""
    command.add_argument("--retry", action="store_true", help="try again what has failed")

    dataset = command.add_argument_group("the data set")
    dataset.add_argument("--layout", choices=LAYOUTS, help="default: recognised from the files")
    dataset.add_argument(
        "--split", metavar="NAME", help="default: val, or CUB's test; 'all' is every image"
    )
    dataset.add_argument(
        "--annotations",
        type=Path,
        metavar="PATH",
        help="ImageNet's CSV or XML folder, if elsewhere",
    )
    dataset.add_argument(
        "--no-masking", action="store_true", help="on ImageNet-A and -R, keep all 1000 classes"
    )

    workers = command.add_argument_group("the workers")
    workers.add_argument(
        "--ray",
        nargs="?",
        const=True,
        default=False,
        metavar="ADDRESS",
        help="a local Ray, or a cluster",
    )
    workers.add_argument(
        "--workers", type=_at_least(1), metavar="N", help="default: one per GPU, or per four CPUs"
    )
    workers.add_argument(
        "--threads", type=_at_least(1), metavar="N", help="PyTorch's threads in each worker"
    )
    workers.add_argument(
        "--batch-size", type=_at_least(1), default=8, metavar="N", help="images that run together"
    )
    workers.add_argument(
        "--decoders", type=_at_least(0), metavar="N", help="processes that decode images ahead"
    )
    _add_model_options(command, required=True)


def _add_report(commands: _Commands) -> None:
    command = commands.add_parser(
        "report",
        help="write a page, CSV and LaTeX from the results of 'evaluate'",
        description="Write report.html, scores.csv, summary.csv, maps.csv, failures.csv, "
        "tables.tex and a figure of maps into DIR, also while an evaluation is still running.",
    )
    command.add_argument("folder", type=Path, metavar="DIR")
    command.add_argument(
        "--reference", metavar="METHOD", help="for the paired differences (default: the first)"
    )


def _add_funnybirds(commands: _Commands) -> None:
    command = commands.add_parser(
        "funnybirds",
        help="run the FunnyBirds protocols",
        description="Print each method's FunnyBirds scores, for a model trained on that data set. "
        "The published models take --mean 0 --std 1, with their --size.",
    )
    command.add_argument("dataset", type=Path, metavar="DATASET_ROOT")
    command.add_argument("--out", type=Path, metavar="FILE", help="also write the scores as CSV")
    _add_method_options(command, default=_DEFAULT_METHOD)
    _add_limit(command)
    command.add_argument(
        "--published",
        action="store_true",
        help="reproduce the published code, in which the last class always fails the CSDC check",
    )
    _add_model_options(command, required=True)


def _add_limit(command: argparse.ArgumentParser, minimum: int = 1) -> None:
    command.add_argument(
        "--limit",
        type=_at_least(minimum),
        metavar="N",
        help="use only N images, chosen at random by the seed",
    )


def _add_seed(command: argparse.ArgumentParser) -> None:
    command.add_argument("--seed", type=_at_least(0), default=0, help="default: %(default)s")


def _add_method_options(command: argparse.ArgumentParser, default: str) -> None:
    """Add --method, --statistics and --seed. `default` is only shown in the help."""
    command.add_argument(
        "--method",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"one or more of {', '.join(METHODS)} (default: {default}), or your own as "
        "python:MODULE:FACTORY; options follow a colon, as in mhe:preset=paper,n_samples=1000",
    )
    command.add_argument("--statistics", type=Path, metavar="FILE", help="from 'calibrate'")
    _add_seed(command)


def _add_model_options(command: argparse.ArgumentParser, required: bool) -> None:
    """Add the options that choose and load a model. With `required`, --model must be given."""
    default_note = "" if required else " (default: one that suits the method)"
    model = command.add_argument_group("the model")
    model.add_argument(
        "--model",
        required=required,
        metavar="NAME",
        help="a timm name, torchvision:NAME, hf:NAME, open_clip:NAME, onnx:FILE or "
        f"python:MODULE:FUNCTION{default_note}",
    )
    model.add_argument("--checkpoint", type=Path, metavar="FILE", help="fine-tuned weights")
    model.add_argument(
        "--class-names",
        type=Path,
        metavar="PATH",
        help="a text file with one name per line, a JSON file, or a data set whose sorted folder "
        "names are the classes",
    )
    model.add_argument(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="a class of a CLIP or SigLIP model (repeat it), or a question for a language model",
    )
    model.add_argument(
        "--similar-to",
        action="append",
        type=Path,
        metavar="IMAGE",
        help="explain the resemblance of embeddings to this image's; repeat it",
    )
    model.add_argument(
        "--transform",
        metavar="NAME",
        help="the preprocessing: 'imagenet', 'library' for that of the pretrained model, or "
        "python:MODULE:NAME. Your own network, ONNX file or checkpoint needs either this option "
        "or all of --size, --mean and --std",
    )
    model.add_argument(
        "--mean", type=float, nargs="+", help="replaces the model's normalisation, with --std"
    )
    model.add_argument("--std", type=float, nargs="+")
    model.add_argument(
        "--size", type=_parse_size, metavar="N|HxW", help="resize to this, without a crop"
    )
    model.add_argument(
        "--scores",
        choices=("auto", "logits", "probabilities", "sigmoid", "value", "similarity"),
        default="auto",
        help="what the model returns (default: %(default)s)",
    )
    model.add_argument(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="black and white in files of over 8 bits (default: 0 65535, or 0 1 for floats)",
    )
    model.add_argument("--one-at-a-time", action="store_true", help="never give the model a batch")
    model.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="run the model under autocast"
    )
    model.add_argument(
        "--device", default="auto", help="cpu, cuda, mps... (default: the best one present)"
    )


def _at_least(minimum: int) -> Callable[[str], int]:
    """Return an argparse `type` that accepts the whole numbers from `minimum` up."""

    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number of {minimum} or more")
        return int(text)

    return convert


def _parse_size(text: str) -> tuple[int, int]:
    """Return the height and the width for a text such as "224" or "224x320"."""
    height, _, width = text.lower().partition("x")
    if not width:
        width = height
    parse_side = _at_least(1)
    return parse_side(height), parse_side(width)
