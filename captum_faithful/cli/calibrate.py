"""`captum-faithful calibrate`."""

import random
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from tqdm.auto import tqdm

from captum_coiba.statistics_file import FORMAT
from captum_common.files import check_replaceable

from ..images import UnreadableImageError, images_in, read_image
from ..methods.runner import Runner
from .loading import model_from
from .terminal import print_message, printable


def run(arguments: Namespace) -> int:
    if not arguments.folder.is_dir():
        raise ValueError(f"There is no folder {arguments.folder}.")
    if arguments.out.is_dir():
        raise ValueError(f"--out must be a file, but {arguments.out} is a folder.")
    check_replaceable(arguments.out, FORMAT.encode())
    paths = list(images_in(arguments.folder))
    if len(paths) < 2:
        raise ValueError(
            f"Calibration needs two images or more; {arguments.folder} has {len(paths)}."
        )
    if arguments.limit and arguments.limit < len(paths):
        paths = random.Random(arguments.seed).sample(paths, arguments.limit)
    model = model_from(arguments)
    runner = Runner(arguments.variants[0], model)
    if "statistics" not in runner.row.needs:
        raise ValueError(f"Only coiba and iba are calibrated, not {runner.variant.label}.")
    skipped: list[Path] = []

    def inputs() -> Iterator[Tensor]:
        for path in tqdm(paths, unit="image", leave=False):
            try:
                yield model.preprocess(read_image(path, pixel_range=arguments.pixel_range))
            except UnreadableImageError as error:
                print_message(error, "skipped")
                skipped.append(path)

    runner.explainer.calibrate(inputs()).save_statistics(arguments.out)
    print(f"Statistics of {len(paths) - len(skipped)} images are in {printable(arguments.out)}")
    return 1 if skipped else 0
