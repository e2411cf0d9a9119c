"""Compare CoIBA's time and memory with a plain transcription of what the authors' code does."""

from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from captum_coiba import CoIBA
from captum_coiba.statistics import Statistics, load_statistics
from captum_faithful import LoadedModel

from .costs import counted, in_fresh_process, seconds
from .protocol import (
    imagenet_samples,
    is_selected,
    load_inputs,
    load_vit,
    make_parser,
    photo_statistics,
)

N_IMAGES = 2
# The authors' code has these settings.
N_ITERATIONS = 10
N_NOISE_SAMPLES = 10
FIRST_GATE_LOGIT = 5.0


class Timing(NamedTuple):
    """CoIBA takes `map_seconds` for an image, and the bare model takes `pass_seconds`.

    The first call also finds the layers, and passes `first_rows` through the model in all.
    """

    map_seconds: float
    pass_seconds: float
    first_rows: int


def main() -> None:
    arguments = make_parser(__doc__, "data").parse_args()
    coiba = in_fresh_process(time_coiba, arguments.data)
    map_seconds, pass_seconds, first_rows = coiba.value
    print(
        f"CoIBA: {map_seconds:.1f} s an image, {map_seconds / pass_seconds:.1f} forward passes, "
        f"{coiba.peak_mb:.0f} MB. The first call takes {first_rows} rows."
    )
    if not is_selected("Transcription", arguments):
        return
    # The calibration is done in this process, so that the peak of memory does not include it.
    statistics_file = photo_statistics(load_vit(), arguments)
    transcribed = in_fresh_process(time_transcription, arguments.data, statistics_file)
    print(f"Transcription: {transcribed.value:.1f} s an image, {transcribed.peak_mb:.0f} MB")
    speed_ratio = transcribed.value / map_seconds
    memory_ratio = coiba.peak_mb / transcribed.peak_mb
    print(f"{speed_ratio:.1f} times faster, with {memory_ratio:.2f} of the peak memory")


def time_coiba(data: Path) -> Timing:
    model = load_vit()
    coiba = CoIBA(model.module)
    images = _load_images(model, data)
    with counted(model.module, reads=None) as first_call:
        coiba.attribute(images[0])
    map_seconds = []
    pass_seconds = []
    for image in images + images:
        map_seconds.append(seconds(partial(coiba.attribute, image)))
        with torch.no_grad():
            pass_seconds += [seconds(partial(model.module, image)) for _ in range(3)]
    return Timing(mean(map_seconds), median(pass_seconds), first_call["rows"])


def time_transcription(data: Path, statistics_file: Path) -> float:
    """Return the transcription's mean seconds for an image."""
    model = load_vit()
    explain = partial(transcription, model.module, load_statistics(statistics_file))
    return mean(seconds(partial(explain, image)) for image in _load_images(model, data))


def transcription(network: nn.Module, statistics: Statistics, image: Tensor) -> Tensor:
    """Return the information in each token, computed as the authors' code computes it.

    Every iteration runs the whole network on every noise sample, and calls `backward()` with the
    weights trainable.
    """
    with torch.no_grad():
        targets = network(image).logits.argmax(1).repeat(N_NOISE_SAMPLES)
    n_tokens = len(statistics.layers[0].mean)
    gate_logits = torch.full((n_tokens, 1), FIRST_GATE_LOGIT, requires_grad=True)
    optimiser = torch.optim.Adam([gate_logits], lr=1)
    information = None  # The first bottleneck of each pass sets it, as only that one pays for it.

    def bottleneck(
        mu: Tensor, sigma: Tensor, module: nn.Module, inputs: object, tokens: Tensor
    ) -> Tensor:
        """Mix the tokens with noise from N(mu, sigma), in the share that the gates give."""
        nonlocal information
        kept = gate_logits.sigmoid()
        if information is None:
            # This is the KL divergence of the mixture from the noise. softplus is -log(1 - kept).
            variance = (1 - kept) ** 2
            squared_shift = (kept * (tokens - mu) / sigma) ** 2
            information = softplus(gate_logits) + (variance + squared_shift - 1) / 2
        return kept * tokens + (1 - kept) * (mu + sigma * torch.randn_like(tokens))

    handles = []
    for name, layer in zip(statistics.names, statistics.layers, strict=True):
        hook = partial(bottleneck, layer.mean, layer.std)
        handles.append(network.get_submodule(name).register_forward_hook(hook))
    for _ in range(N_ITERATIONS):
        information = None
        logits = network(image.repeat(N_NOISE_SAMPLES, 1, 1, 1)).logits
        loss = cross_entropy(logits, targets) + information.mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    for handle in handles:
        handle.remove()
    return information[0].sum(1).detach()


def _load_images(model: LoadedModel, data: Path) -> list[Tensor]:
    samples = imagenet_samples(data, "report")[:N_IMAGES]
    return [load_inputs(model, sample) for sample in samples]


if __name__ == "__main__":
    main()
