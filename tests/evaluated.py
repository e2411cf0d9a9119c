"""Models and methods for evaluations, which other processes can import by name."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
from captum.attr import Saliency
from toys import TinyViT, Wrapped

from captum_faithful import load_model

TOY = ["--model", "python:toys:TinyViT", "--size", "16", "--transform", "imagenet"]
TOY += ["--device", "cpu"]
TOY_RUN = [*TOY, "--threads", "1"]
METHODS = ["mhe:n_samples=48", "coiba:n_updates=2", "random"]
METRICS = ["pnn", "deletion:steps=4", "insertion:steps=4"]


def toy(**options):
    return load_model("python:toys:TinyViT", size=16, transform="imagenet", device="cpu", **options)


def with_classes(n_classes, **options):
    network = TinyViT(**options)
    with torch.random.fork_rng():
        torch.manual_seed(2)
        network.head = torch.nn.Linear(8, n_classes).eval()
    return network


def wide(n_classes, after=lambda logits: logits):
    return load_model(
        Wrapped(with_classes(n_classes), after), size=16, transform="imagenet", device="cpu"
    )


def table(results):
    """Every score, by image, method and metric."""
    scores = [[results.scores(m, metric) for metric in results.metrics] for m in results.methods]
    return np.array(scores).transpose(2, 0, 1)


class Fussy(Saliency):
    """Fails, or kills its process, on bright images for as long as a file says so."""

    def __init__(self, model, orders):
        super().__init__(model)
        self.orders = Path(orders)

    def attribute(self, inputs, target):
        order = self.orders.read_text() if inputs.mean() > 2 and self.orders.exists() else ""
        if order == "die once":
            self.orders.unlink()
        if order.startswith("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if order:
            raise RuntimeError(order)
        return super().attribute(inputs, target)
