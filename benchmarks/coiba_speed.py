"""CoIBA's time and memory against a plain transcription of what the authors' code does."""

import statistics
from argparse import Namespace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from captum_coiba.statistics import Statistics, load_statistics

from .harness import load, make_parser, sample_images
from .measuring import in_fresh_process, seconds
from .vit import calibrated, load_vit


def transcription(model: nn.Module, known: Statistics, x: Tensor) -> Tensor:
    """Ten iterations of ten whole passes, and `backward()` with the weights trainable."""
    with torch.no_grad():
        target = model(x).logits.argmax(1).repeat(10)
    a = torch.full((len(known.layers[0].mean), 1), 5.0, requires_grad=True)
    optimiser, kls = torch.optim.Adam([a], lr=1), []

    def bottleneck(mu: Tensor, sigma: Tensor, _: nn.Module, __: object, r: Tensor) -> Tensor:
        lam = a.sigmoid()
        if not kls:
            kls.append(softplus(a) + ((1 - lam) ** 2 + (lam * (r - mu) / sigma) ** 2 - 1) / 2)
        return lam * r + (1 - lam) * (mu + sigma * torch.randn_like(r))

    handles = [
        model.get_submodule(name).register_forward_hook(partial(bottleneck, layer.mean, layer.std))
        for name, layer in zip(known.names, known.layers, strict=True)
    ]
    for _ in range(10):
        kls.clear()
        loss = cross_entropy(model(x.repeat(10, 1, 1, 1)).logits, target) + kls[0].mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    for handle in handles:
        handle.remove()
    return kls[0][0].sum(1).detach()


def time_ours(arguments: Namespace) -> tuple[float, float]:
    """Seconds per image, and per forward pass on one image."""
    model = load_vit()
    coiba = calibrated(model, arguments.data, arguments.cache)
    images = [load(model, path) for path in sample_images(arguments.data, "report")[:2]]
    coiba.attribute(images[0], n_updates=1)  # the first call also finds the layers
    ours, passes = [], []
    for x in images * 2:
        ours.append(seconds(partial(coiba.attribute, x)))
        with torch.no_grad():
            passes += [seconds(partial(model.module, x)) for _ in range(3)]
    return statistics.mean(ours), statistics.median(passes)


def time_transcription(arguments: Namespace) -> float:
    model, known = load_vit(), load_statistics(arguments.cache / "CoIBA-32.safetensors")
    images = [load(model, path) for path in sample_images(arguments.data, "report")[:2]]
    return statistics.mean(seconds(partial(transcription, model.module, known, x)) for x in images)


def main() -> None:
    arguments = make_parser(__doc__, "data").parse_args()
    calibrated(load_vit(), arguments.data, arguments.cache)  # so that no peak includes it
    (ours, forward), our_peak = in_fresh_process(time_ours, arguments)
    print(f"CoIBA: {ours:.1f} s an image, {ours / forward:.1f} forward passes, {our_peak:.0f} MB")
    plain, plain_peak = in_fresh_process(time_transcription, arguments)
    print(f"Transcription: {plain:.1f} s an image, {plain_peak:.0f} MB")
    print(f"{plain / ours:.1f} times faster, with {our_peak / plain_peak:.2f} of the peak memory")


if __name__ == "__main__":
    main()
