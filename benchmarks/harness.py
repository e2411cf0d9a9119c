"""What the benchmarks share: options, images, stored scores, and tables with paired errors."""

import argparse
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from captum_common.storage import write_atomically
from captum_faithful import LoadedModel, read_image
from captum_faithful.cli.index import safe_name
from captum_faithful.images import images_in

Scores = dict[str, float]
Row = dict[str, Scores]  # by image

# Positions in the sorted folder. The defaults were chosen on "tune" alone.
SPLITS = {"report": slice(0, 60), "tune": slice(100, 132), "calibrate": slice(72, 200)}


def make_parser(description: str | None, *folders: str) -> argparse.ArgumentParser:
    """Each of `folders` is an option that defaults to the variable CAPTUM_FAITHFUL_<NAME>."""
    warnings.simplefilter("ignore", UserWarning)
    parser = argparse.ArgumentParser(description=description)
    for name in folders:
        default = os.environ.get(f"CAPTUM_FAITHFUL_{name.upper()}")
        parser.add_argument(f"--{name}", type=Path, default=default, required=default is None)
    parser.add_argument("--cache", type=Path, default=Path(__file__).with_name("cache"))
    parser.add_argument("--rows", nargs="+", help="only the rows of these names")
    parser.add_argument("--again", action="store_true", help="ignore the stored scores")
    return parser


def sample_images(data: Path, split: str) -> list[Path]:
    paths = list(images_in(data / "imagenet"))
    if len(paths) < SPLITS[split].stop:
        raise SystemExit(f"{data / 'imagenet'} needs {SPLITS[split].stop} images or more.")
    return paths[SPLITS[split]]


def load(model: LoadedModel, path: Path) -> Tensor:
    return model.preprocess(read_image(path, upright=False))


def stored_row(
    arguments: argparse.Namespace, name: str, paths: Sequence[Path], score: Callable[[Path], Scores]
) -> Row:
    """Each image's scores, computed once. `name` is "benchmark/row"."""
    benchmark, _, label = name.partition("/")
    row: Row = {}
    for path in paths if not arguments.rows or label in arguments.rows else ():
        file = arguments.cache / benchmark / safe_name(label) / f"{path.name}.json"
        if arguments.again or not file.exists():
            write_atomically(file, json.dumps(score(path)).encode())
        row[path.name] = json.loads(file.read_text())
    return row


def column(row: Row, key: str, images: Sequence[str] | None = None) -> np.ndarray:
    return np.array([row[image].get(key, np.nan) for image in images or row])


def print_table(
    rows: Mapping[str, Row], keys: Sequence[str], images: Sequence[str] | None = None
) -> None:
    """Means in Markdown, for the rows that have all of `images`."""
    print(f"\n| | images | {' | '.join(keys)} |\n|{'---|' * (len(keys) + 2)}")
    for name, row in rows.items():
        if row and row.keys() >= set(images or ()):
            means = [column(row, key, images).mean() for key in keys]
            cells = ["" if np.isnan(m) else f"{m:.0f}" if m > 20 else f"{m:.3f}" for m in means]
            print(f"| {name} | {len(images or row)} | {' | '.join(cells)} |")


def print_paired(rows: Mapping[str, Row], one: str, other: str, *keys: str) -> None:
    """The mean difference, with its standard error, on the images that both rows have."""
    images = [image for image in rows.get(one, {}) if image in rows.get(other, {})]
    for key in keys if len(images) > 1 else ():
        ours, theirs = column(rows[one], key, images), column(rows[other], key, images)
        error = (ours - theirs).std(ddof=1) / len(images) ** 0.5
        print(
            f"{one} - {other}, {key}: {(ours - theirs).mean():+.3f} +- {error:.3f} "
            f"(ratio {ours.mean() / theirs.mean():.2f}, {len(images)} images)"
        )
