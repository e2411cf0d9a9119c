"""The commands and their options."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from ..limits import MOST_PIXELS
from ..methods import METHODS, find_name, parse_variant
from .terminal import complain


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message.rstrip('.')}. See '{self.prog} --help'.")
        self.exit(2)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="captum-faithful", description="Explain image classifiers.")
    parser.add_argument("--version", action="version", version=version("captum-faithful"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_explain(commands)
    _add_calibrate(commands)
    arguments, extra = parser.parse_known_args(argv)
    command = commands.choices[arguments.command]

    # Images may also come after the options, where `--method` would take them for methods.
    names = [arguments.method] if isinstance(arguments.method, str) else arguments.method or ["mhe"]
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
    add("--limit", type=_at_least(2), metavar="N", help="use a seeded sample of so many images")
    add("--seed", type=_at_least(0), default=0, help="default: %(default)s")
    _add_model_options(command, required=True)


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
    command.add_argument("--traceback", action="store_true", help="show where an error came from")
    add = command.add_argument_group("the model").add_argument
    add(
        "--model",
        required=required,
        metavar="NAME",
        help="a timm name, torchvision:NAME, hf:NAME, open_clip:NAME or python:MODULE:FUNCTION"
        + ("" if required else " (default: one that suits the method)"),
    )
    add("--checkpoint", type=Path, metavar="FILE", help="fine-tuned weights")
    add("--class-names", type=Path, metavar="FILE", help="one name per line, or JSON")
    add(
        "--prompt", action="append", metavar="TEXT", help="a class of an open_clip model; repeat it"
    )
    add("--mean", type=float, nargs="+", help="replaces the model's normalisation, with --std")
    add("--std", type=float, nargs="+")
    add("--size", type=_size, metavar="N|HxW", help="resize to this, without a crop")
    add(
        "--scores",
        choices=("auto", "logits", "probabilities", "sigmoid"),
        default="auto",
        help="what the model returns (default: %(default)s)",
    )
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
