"""Measure the time and memory of `evaluate` on many images, with a trivial model and method."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor, nn

import captum_metrics as metrics
from captum_common.maps import resize
from captum_faithful import (
    LoadedModel,
    evaluate,
    load_model,
    read_image,
    register_method,
    sample_photo,
    write_report,
)

from .costs import Stopwatch, in_fresh_process, seconds

N_DISTINCT_IMAGES = 500  # The other files are hard links to these, which saves disk space.


class Trivial(nn.Module):
    """This model's three logits are the channels of the first pixel."""

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 0, 0]


class RedChannel:
    """This method's map is the red of every `step`th pixel.

    With a step of 1, the map is full of detail, and so is costly to store.
    """

    def __init__(self, model: nn.Module, step: int) -> None:
        self.step = step

    def attribute(self, inputs: Tensor, target: int) -> Tensor:
        return inputs[:, :1, :: self.step, :: self.step]


class BareLoop(NamedTuple):
    """A loop without `evaluate` takes these seconds for an image."""

    decoding: float  # This includes the preprocessing.
    method_and_metric: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--size", type=int, default=224, help="of the model's input")
    parser.add_argument("--step", type=int, default=16, help="pixels to a cell of the map")
    arguments = parser.parse_args()
    for n_images in arguments.images:
        with tempfile.TemporaryDirectory() as temporary:
            measure(Path(temporary), n_images, arguments.size, arguments.step)


def measure(folder: Path, n_images: int, size: int, step: int) -> None:
    """Evaluate so many images in an empty folder, and print what that has cost."""
    images = folder / "images"
    out = folder / "out"
    write_images(images, n_images)
    evaluation = in_fresh_process(time_evaluate, images, out, size, step)
    bare = time_bare_loop(images, size, step)
    report_seconds = in_fresh_process(time_report, out).value
    file_bytes = (out / "results.sqlite").stat().st_size

    per_image = evaluation.value / n_images
    overhead = per_image - bare.decoding - bare.method_and_metric
    print(
        f"{n_images} images: {per_image * 1e3:.2f} ms each, of which decoding "
        f"{bare.decoding * 1e3:.2f}, method and metric {bare.method_and_metric * 1e3:.2f}, and the "
        f"runner {overhead * 1e3:.2f}; peak memory {evaluation.peak_mb:.0f} MB; "
        f"file {file_bytes / 1e6:.0f} MB; report {report_seconds:.1f} s"
    )


def write_images(folder: Path, n_images: int) -> None:
    photo = read_image(sample_photo("coffee")).resize((256, 256), Image.Resampling.BILINEAR)
    folder.mkdir()
    for number in range(n_images):
        path = folder / f"{number}.jpg"
        if number < N_DISTINCT_IMAGES:
            photo.rotate(number).save(path)
        else:
            path.hardlink_to(folder / f"{number % N_DISTINCT_IMAGES}.jpg")


def time_evaluate(images: Path, out: Path, size: int, step: int) -> float:
    model = _load_trivial_model(size)
    register_method("red", RedChannel)
    method = f"red:step={step}"
    work = partial(evaluate, images, model, method, "area", out=out, threads=1, show_progress=False)
    return seconds(work)


def time_bare_loop(images: Path, size: int, step: int) -> BareLoop:
    model = _load_trivial_model(size)
    decoding = Stopwatch()
    method_and_metric = Stopwatch()
    for number in range(N_DISTINCT_IMAGES):
        decoding.start()
        image = model.preprocess(read_image(images / f"{number}.jpg"))
        decoding.stop()

        method_and_metric.start()
        target = int(model.module(image).argmax())
        maps = RedChannel(model.module, step).attribute(image, target)
        metrics.area(resize(maps, image.shape[2:]))
        method_and_metric.stop()
    return BareLoop(
        decoding.seconds / N_DISTINCT_IMAGES, method_and_metric.seconds / N_DISTINCT_IMAGES
    )


def time_report(out: Path) -> float:
    return seconds(partial(write_report, out))


def _load_trivial_model(size: int) -> LoadedModel:
    return load_model(Trivial(), size=size, transform="imagenet", device="cpu")


if __name__ == "__main__":
    main()
