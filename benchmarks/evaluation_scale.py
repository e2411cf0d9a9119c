"""`evaluate` on 5,000 and 50,000 images, with a trivial model and method: time and memory."""

import argparse
import tempfile
import time
from pathlib import Path

from PIL import Image
from torch import Tensor, nn

import captum_metrics as metrics
from captum_common.maps import resize
from captum_faithful import (
    evaluate,
    load_model,
    read_image,
    register_method,
    sample_photo,
    write_report,
)

from .measuring import in_fresh_process, seconds

N_DISTINCT = 500


class Trivial(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 0, 0]


class RedChannel:
    """A map of every `step`th pixel. With a step of 1 it is full of detail, and costly to store."""

    def __init__(self, model: nn.Module, step: int) -> None:
        self.step = step

    def attribute(self, inputs: Tensor, target: int) -> Tensor:
        return inputs[:, :1, :: self.step, :: self.step]


def make_images(folder: Path, n_images: int) -> None:
    photo = read_image(sample_photo("coffee")).resize((256, 256), Image.Resampling.BILINEAR)
    folder.mkdir()
    for number in range(n_images):
        path = folder / f"{number}.jpg"
        if number < N_DISTINCT:
            photo.rotate(number).save(path)
        else:
            path.hardlink_to(folder / f"{number % N_DISTINCT}.jpg")


def with_runner(folder: Path, size: int, step: int) -> float:
    model, out = (
        load_model(Trivial(), size=size, transform="imagenet", device="cpu"),
        folder.with_suffix(".out"),
    )
    options = {"out": out, "threads": 1, "show_progress": False}
    register_method("red", RedChannel)
    return seconds(lambda: evaluate(folder, model, f"red:step={step}", "area", **options))


def without_runner(folder: Path, size: int, step: int) -> tuple[float, float]:
    """Seconds an image in a bare loop: to decode and preprocess, and for the method and metric."""
    model, decoding, working = (
        load_model(Trivial(), size=size, transform="imagenet", device="cpu"),
        0.0,
        0.0,
    )
    for number in range(N_DISTINCT):
        started = time.perf_counter()
        image = model.preprocess(read_image(folder / f"{number}.jpg"))
        decoded = time.perf_counter()
        maps = RedChannel(model.module, step).attribute(image, int(model.module(image).argmax()))
        metrics.area(resize(maps, image.shape[2:]))
        decoding, working = decoding + decoded - started, working + time.perf_counter() - decoded
    return decoding / N_DISTINCT, working / N_DISTINCT


def report_seconds(out: Path) -> float:
    return seconds(lambda: write_report(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--size", type=int, default=224, help="of the model's input")
    parser.add_argument("--step", type=int, default=16, help="pixels to a cell of the map")
    arguments = parser.parse_args()
    for n_images in arguments.images:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "images")
            make_images(folder, n_images)
            total, memory = in_fresh_process(with_runner, folder, arguments.size, arguments.step)
            decoding, working = without_runner(folder, arguments.size, arguments.step)
            out, each = folder.with_suffix(".out"), total / n_images
            report, _ = in_fresh_process(report_seconds, out)
            stored = (out / "results.sqlite").stat().st_size
            print(
                f"{n_images} images: {each * 1e3:.2f} ms each, of which decoding "
                f"{decoding * 1e3:.2f}, method and metric {working * 1e3:.2f}, and the runner "
                f"{(each - decoding - working) * 1e3:.2f}; peak memory {memory:.0f} MB; "
                f"file {stored / 1e6:.0f} MB; report {report:.1f} s"
            )


if __name__ == "__main__":
    main()
