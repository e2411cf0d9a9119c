"""Draw the manual's pictures, from real weights and the bundled CC0 photos.

By default, those are the JPEG files of the page "Beyond classifiers". With
`--only two-classes`, it is the PNG file at the top of CoIBA's page.
"""

import argparse
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

from captum_coiba import CoIBA
from captum_faithful import Region, cli, load_model, read_image, sample_photo
from captum_faithful.cli.explain import FigureRow, draw_png
from captum_faithful.models.loaded import find_class
from captum_mhe import MHE

from .protocol import RESNET

ESPRESSO = 967  # This is the class's number in ImageNet.
# `captum-faithful explain` draws these pictures, given these arguments.
COMMANDS = {
    "detections": "coffee.jpg --model hf:facebook/detr-resnet-50 --size 224x336",
    "similarity": (
        "both.jpg --model hf:facebook/dinov2-small --similar-to cat.jpg --similar-to coffee.jpg"
    ),
    "prompts": "both.jpg --model hf:google/siglip-base-patch16-224 --prompt 'a cat' --method mhe-e",
    "answer": (
        "both.jpg --model hf:HuggingFaceTB/SmolVLM-256M-Instruct --prompt 'What animal is this?'"
    ),
    "value": (
        "coffee.jpg --model python:benchmarks.gallery:Doubt --scores value --transform imagenet"
    ),
    "against": "coffee.jpg --target espresso --against cup",
}


class Doubt(nn.Module):
    """This regression model returns the entropy of a classifier's prediction, in nats."""

    class_names = ("entropy",)

    def __init__(self) -> None:
        super().__init__()
        self.classifier = load_model(RESNET).module

    def forward(self, images: Tensor) -> Tensor:
        log_probabilities = self.classifier(images).float().log_softmax(1)
        return -(log_probabilities.exp() * log_probabilities).sum(1, keepdim=True)


def photos() -> dict[str, Image.Image]:
    """Return the cat, the coffee, and a collage of both, by the file names in `COMMANDS`."""
    cat = read_image(sample_photo("cat"))
    coffee = read_image(sample_photo("coffee"))
    collage = Image.new("RGB", (400, 400), "gray")
    collage.paste(cat.crop((80, 0, 380, 300)).resize((210, 210)))
    collage.paste(coffee.crop((100, 0, 500, 400)).resize((190, 190)), (210, 210))
    return {"cat.jpg": cat, "coffee.jpg": coffee, "both.jpg": collage}


def draw_region() -> Figure:
    """Explain a region of a segmenter, which is a classifier's head applied at every place."""
    model = load_model(RESNET, size=224)
    network = model.module
    collage = photos()["both.jpg"]

    def segmenter(images: Tensor) -> Tensor:
        channels_last = network.forward_features(images).movedim(1, 3)
        return network.fc(channels_last).movedim(3, 1)

    bottom_right = torch.zeros(224, 224, dtype=torch.bool)
    bottom_right[160:, 160:] = True
    task = Region(segmenter, bottom_right)
    explanation = MHE(task).explain(model.preprocess(collage), target=ESPRESSO, seed=0)
    return task.plot(explanation, image=model.pixels(collage))


def draw_clip() -> Figure:
    """Explain a video that pans from the cat to the cup. The model averages the frames' logits."""
    model = load_model(RESNET, size=128)
    collage = photos()["both.jpg"]
    offsets = (0, 70, 140, 200)
    frames = [collage.crop((offset, offset, offset + 200, offset + 200)) for offset in offsets]

    def video_model(clips: Tensor) -> Tensor:
        frame_logits = model.module(clips.flatten(0, 1))
        return frame_logits.unflatten(0, clips.shape[:2]).mean(1)

    explainer = MHE(video_model, input_axes="BTCHW")
    explanation = explainer.explain(model.preprocess(*frames)[None], target=ESPRESSO, seed=0)
    pixels = torch.stack([model.pixels(frame) for frame in frames])
    return explanation.plot(image=pixels, label="espresso")


# The command line has no options for these tasks.
FIGURES = {"region": draw_region, "clip": draw_clip}


def draw_task(name: str) -> Image.Image:
    """Return one of the pictures in `COMMANDS` or `FIGURES`."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if name in FIGURES:
            FIGURES[name]().savefig(folder / "figure.png", dpi=100)
        else:
            _run_explain(COMMANDS[name], folder)
        (picture,) = folder.glob("*figure.png")
        return read_image(picture)


def draw_two_classes(photo_file: Path, class_names: Sequence[str]) -> bytes:
    """Return a PNG file's content, with CoIBA's map of each class on ViT-B."""
    model = load_model("vit-base", device="cpu")
    photo = read_image(photo_file)
    coiba = CoIBA(model.module)
    entries = []
    for name in class_names:
        target = find_class(name, model.class_names)
        explanation = coiba.explain(model.preprocess(photo), target=target, seed=0)
        entries.append(FigureRow(explanation._row(0), model.pixels(photo), name, model.name))
    return draw_png(entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write into")
    parser.add_argument("--only", nargs="+", default=[*COMMANDS, *FIGURES])
    parser.add_argument("--photo", type=Path, default=sample_photo("coffee"), help="of two-classes")
    parser.add_argument("--classes", nargs=2, default=["espresso", "ladle"], help="of two-classes")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        if name == "two-classes":
            content = draw_two_classes(arguments.photo, arguments.classes)
            (arguments.out / f"{name}.png").write_bytes(content)
        else:
            draw_task(name).save(arguments.out / f"{name}.jpg", quality=88)


def _run_explain(command: str, folder: Path) -> None:
    """Save the photos into the folder, and have `captum-faithful explain` draw into it too."""
    paths = {}
    for file_name, photo in photos().items():
        photo.save(folder / file_name, quality=95)
        paths[file_name] = str(folder / file_name)
    words = [paths.get(word, word) for word in shlex.split(command)]
    cli.main(["explain", *words, "--out", str(folder), "--traceback"])


if __name__ == "__main__":
    main()
