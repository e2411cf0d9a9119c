"""Time the metrics: the model's share in insertion and deletion, and ROAD against grad-cam's."""

import argparse
from functools import partial

import torch
from pytorch_grad_cam.metrics.road import ROADMostRelevantFirst
from pytorch_grad_cam.utils.model_targets import ClassifierOutputSoftmaxTarget
from torch import Tensor, nn

import captum_metrics as metrics
from captum_faithful import read_image, sample_photo
from captum_faithful.adapters import to_grayscale_cam
from captum_faithful.cam import GradCAM

from .costs import Stopwatch, seconds
from .protocol import load_resnet

REMOVED_PERCENTAGES = (10, 20, 30, 40, 50, 70, 90)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = load_resnet()
    photos = [read_image(sample_photo(name)) for name in ("cat", "coffee")]
    images = model.preprocess(*photos)
    # A signed map has no ties, so both implementations of ROAD remove the same pixels.
    maps = GradCAM(model.module).attribute(images, signed=True)
    time_curves(model.module, images, maps)
    time_road(model.module, images, maps)


def time_curves(network: nn.Module, images: Tensor, maps: Tensor) -> None:
    stopwatch = Stopwatch()

    def timed_network(batch: Tensor) -> Tensor:
        stopwatch.start()
        logits = network(batch)
        stopwatch.stop()
        return logits

    for metric in (metrics.deletion, metrics.insertion):
        for protocol in ("coiba", "mhe"):
            stopwatch.reset()
            total = seconds(partial(metric, timed_network, images, maps, protocol=protocol))
            print(f"{metric.__name__}, {protocol}: {stopwatch.seconds / total:.1%} in the model")


def time_road(network: nn.Module, images: Tensor, maps: Tensor) -> None:
    cams = to_grayscale_cam(maps, sign="raw")
    with torch.no_grad():
        classes = network(images).argmax(1).tolist()
    targets = [ClassifierOutputSoftmaxTarget(predicted) for predicted in classes]
    grad_cam_seconds = 0.0
    for percentage in REMOVED_PERCENTAGES:
        road = ROADMostRelevantFirst(percentile=100 - percentage)
        grad_cam_seconds += seconds(partial(road, images, cams, targets, network))

    levels = [percentage / 100 for percentage in REMOVED_PERCENTAGES]
    our_seconds = seconds(partial(metrics.road, network, images, maps, levels=levels))
    print(
        f"ROAD: {our_seconds / len(images):.2f} s an image; "
        f"grad-cam's {grad_cam_seconds / len(images):.2f} s, "
        f"{grad_cam_seconds / our_seconds:.1f} times"
    )


if __name__ == "__main__":
    main()
