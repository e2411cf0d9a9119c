"""The share of insertion's and deletion's time in the model, and ROAD against grad-cam's."""

from functools import partial

import torch
from pytorch_grad_cam.metrics.road import ROADMostRelevantFirst
from pytorch_grad_cam.utils.model_targets import ClassifierOutputSoftmaxTarget
from torch import Tensor

import captum_metrics as metrics
from captum_faithful import read_image, sample_photo
from captum_faithful.adapters import to_grayscale_cam
from captum_faithful.cam import GradCAM

from .measuring import seconds
from .resnet import load_resnet

LEVELS = (10, 20, 30, 40, 50, 70, 90)


def main() -> None:
    loaded = load_resnet()
    x = loaded.preprocess(*(read_image(sample_photo(name)) for name in ("cat", "coffee")))
    # Without ties, so that both implementations remove the same pixels.
    maps = GradCAM(loaded.module).attribute(x, signed=True)
    in_model: list[float] = []

    def model(images: Tensor) -> Tensor:
        outputs: list[Tensor] = []
        in_model.append(seconds(lambda: outputs.append(loaded.module(images))))
        return outputs[0]

    for metric in (metrics.deletion, metrics.insertion):
        for protocol in ("coiba", "mhe"):
            in_model.clear()
            total = seconds(partial(metric, model, x, maps, protocol=protocol))
            print(f"{metric.__name__}, {protocol}: {sum(in_model) / total:.1%} in the model")

    cams = to_grayscale_cam(maps, sign="raw")
    with torch.no_grad():
        targets = [ClassifierOutputSoftmaxTarget(int(c)) for c in loaded.module(x).argmax(1)]
    theirs = sum(
        seconds(partial(ROADMostRelevantFirst(100 - level), x, cams, targets, loaded.module))
        for level in LEVELS
    )
    ours = seconds(lambda: metrics.road(loaded.module, x, maps, levels=[n / 100 for n in LEVELS]))
    print(
        f"ROAD: {ours / 2:.2f} s an image; grad-cam's {theirs / 2:.2f} s, {theirs / ours:.1f} times"
    )


if __name__ == "__main__":
    main()
