"""The pictures of the page "Any model", from real weights and the bundled CC0 photos."""

import argparse
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

from captum_common.score.classes import log_confidences
from captum_faithful import Region, cli, load_model, read_image, sample_photo
from captum_mhe import MHE

RESNET, ESPRESSO = "resnet18.a1_in1k", 967
COMMANDS = {
    "detections": "coffee.jpg --model hf:facebook/detr-resnet-50",
    "similarity": "both.jpg --model hf:facebook/dinov2-small --similar-to cat.jpg "
    "--similar-to coffee.jpg",
    "prompts": "both.jpg --model hf:google/siglip-base-patch16-224 --prompt 'a cat' "
    "--method mhe-e --dtype bfloat16",
    "answer": "both.jpg --model hf:HuggingFaceTB/SmolVLM-256M-Instruct "
    "--prompt 'What animal is this?' --dtype bfloat16",
    "value": "coffee.jpg --model python:benchmarks.gallery:Doubt --scores value "
    "--transform imagenet",
    "against": "coffee.jpg --target espresso --against cup",
}


class Doubt(nn.Module):
    """A regression: the entropy of a classifier's prediction, in nats."""

    class_names = ("entropy",)

    def __init__(self) -> None:
        super().__init__()
        self.classifier = load_model(RESNET).module

    def forward(self, x: Tensor) -> Tensor:
        logs = log_confidences(self.classifier(x))
        return -(logs.exp() * logs).sum(1, keepdim=True)


def photos() -> dict[str, Image.Image]:
    cat, coffee = (read_image(sample_photo(name)) for name in ("cat", "coffee"))
    both = Image.new("RGB", (400, 400), "gray")
    both.paste(cat.crop((80, 0, 380, 300)).resize((210, 210)))
    both.paste(coffee.crop((100, 0, 500, 400)).resize((190, 190)), (210, 210))
    return {"cat.jpg": cat, "coffee.jpg": coffee, "both.jpg": both}


def region() -> Figure:
    """The segmenter is the classifier's head, applied at every place."""
    model, photo = load_model(RESNET, size=224), photos()["both.jpg"]
    network = model.module

    def segmenter(x: Tensor) -> Tensor:
        return network.fc(network.forward_features(x).movedim(1, 3)).movedim(3, 1)

    mask = torch.zeros(224, 224, dtype=torch.bool)
    mask[160:, 160:] = True
    task = Region(segmenter, mask)
    record = MHE(task).explain(model.preprocess(photo), target=ESPRESSO, seed=0)
    return task.plot(record, image=model.pixels(photo))


def clip() -> Figure:
    """The camera pans from the cat to the cup, and the frames' logits are averaged."""
    model, both = load_model(RESNET, size=128), photos()["both.jpg"]
    frames = [both.crop((at, at, at + 200, at + 200)) for at in (0, 70, 140, 200)]

    def video_model(clips: Tensor) -> Tensor:
        return model.module(clips.flatten(0, 1)).unflatten(0, clips.shape[:2]).mean(1)

    explainer = MHE(video_model, input_axes="BTCHW")
    record = explainer.explain(model.preprocess(*frames)[None], target=ESPRESSO, seed=0)
    return record.plot(image=torch.stack([model.pixels(f) for f in frames]), label="espresso")


FIGURES: dict[str, Callable[[], Figure]] = {"region": region, "clip": clip}


def draw(name: str, folder: Path) -> None:
    if name in FIGURES:
        FIGURES[name]().savefig(folder / "figure.png", dpi=100)
        return
    for file, photo in (known := photos()).items():
        photo.save(folder / file, quality=95)
    words = [str(folder / word) if word in known else word for word in shlex.split(COMMANDS[name])]
    cli.main(["explain", *words, "--out", str(folder), "--traceback"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", default=[*COMMANDS, *FIGURES])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            draw(name, Path(folder))
            (picture,) = Path(folder).glob("*figure.png")
            read_image(picture).save(arguments.out / f"{name}.jpg", quality=88)


if __name__ == "__main__":
    main()
