"""From the command line's options to a loaded model and a data set."""

import os
from argparse import Namespace
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from ..datasets import Dataset, read_dataset
from ..images import read_image
from ..models.loaded import LoadedModel
from ..models.loading import load_model
from .terminal import print_message

_SHARED = ("out", "limit", "seed", "retry", "ray", "workers", "threads", "batch_size", "decoders")


def model_from(arguments: Namespace, default: str | None = None) -> LoadedModel:
    if arguments.model is None and (arguments.checkpoint or arguments.prompt):
        raise ValueError("--checkpoint and --prompt need --model, to say which network is meant.")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    names = arguments.class_names
    if names is not None and names.is_dir():
        names = read_dataset(names, layout=getattr(arguments, "layout", None)).class_names
    similar_to = arguments.similar_to or ()
    has_own_transform = (arguments.transform or "").startswith("python:")
    return load_model(
        arguments.model or default or "",
        checkpoint=arguments.checkpoint,
        class_names=names,
        prompts=arguments.prompt,
        similar_to=[read_image(path, pixel_range=arguments.pixel_range) for path in similar_to],
        transform=arguments.transform,
        pixel_range=arguments.pixel_range if has_own_transform else None,
        mean=arguments.mean,
        std=arguments.std,
        size=arguments.size,
        output=arguments.scores,
        one_at_a_time=arguments.one_at_a_time,
        device=arguments.device,
        dtype=arguments.dtype,
    )


def dataset_and_model(arguments: Namespace) -> tuple[Dataset, LoadedModel, dict[str, Any]]:
    """With the options that `evaluate` and `inspect_model` share."""
    layout = {
        name: getattr(arguments, name) for name in ("layout", "split", "annotations", "pixel_range")
    }
    dataset = read_dataset(arguments.dataset, **layout)
    print(f"{len(dataset.samples)} images, laid out as {dataset.layout}", flush=True)
    if arguments.device == "cuda" and torch.cuda.device_count() > 1 and not arguments.ray:
        if find_spec("ray"):
            arguments.ray = True
        else:
            print_message("One GPU is used. With the extra ray, all of them would be.", "warning")
    on_cpu = arguments.device == "cpu"
    if arguments.ray and arguments.device in ("auto", "cuda"):
        arguments.device = "cpu"  # the workers get the GPUs
    shared = {name: getattr(arguments, name) for name in _SHARED}
    model = replace(model_from(arguments), _keeps_to_cpu=on_cpu)
    return dataset, model, shared | {"mask_classes": not arguments.no_masking}
