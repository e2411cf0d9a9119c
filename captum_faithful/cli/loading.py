"""From the command line's model options to a loaded model."""

import os
from argparse import Namespace

from ..images import read_image
from ..models.loading import LoadedModel, load_model


def model_from(arguments: Namespace, default: str | None = None) -> LoadedModel:
    if arguments.model is None and (arguments.checkpoint or arguments.prompt):
        raise ValueError("--checkpoint and --prompt need --model, to say which network is meant.")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return load_model(
        arguments.model or default or "",
        checkpoint=arguments.checkpoint,
        class_names=arguments.class_names,
        prompts=arguments.prompt,
        similar_to=[read_image(path) for path in arguments.similar_to or ()],
        mean=arguments.mean,
        std=arguments.std,
        size=arguments.size,
        output=arguments.scores,
        device=arguments.device,
        dtype=arguments.dtype,
    )
