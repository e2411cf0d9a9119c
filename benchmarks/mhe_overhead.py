"""What the MHE family costs besides the model: time and peak memory."""

import argparse
import time
import warnings
from functools import partial

import torch
from torch import Tensor

from captum_faithful import load_model, read_image, sample_photo
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE

from .measuring import in_fresh_process, seconds


def trivial(x: Tensor) -> Tensor:
    return 2 * torch.stack([x[:, 0, 60, 60], x[:, 0, 150, 120], x[:, 0, 20, 200]], dim=1)


def run_trivial(kind: type, **options: object) -> None:
    x = 1 + torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    kind(trivial).attribute(x, seed=0, **options)


def share_in_the_model() -> None:
    model = load_model("resnet18.a1_in1k", device="cpu")
    x, clock = model.preprocess(read_image(sample_photo())), []
    with torch.no_grad():
        for size in (1, 4, 8, 16, 32):
            batch = x.repeat(size, 1, 1, 1).contiguous(memory_format=torch.channels_last)
            best = min(seconds(partial(model.module, batch)) for _ in range(3))
            print(f"ResNet-18 alone, batches of {size}: {1e3 * best / size:.1f} ms a query")
    model.module.register_forward_pre_hook(lambda *_: clock.append(-time.perf_counter()))
    model.module.register_forward_hook(lambda *_: clock.append(time.perf_counter()))
    for kind in (MHE, MHEe, MHEPro):
        clock.clear()
        total = seconds(partial(kind(model.module).attribute, x, seed=0))
        print(f"{kind.get_name()}: {total:.1f} s, {sum(clock) / total:.1%} of it in the model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["trivial", "memory", "share"])
    parts = parser.parse_args().parts
    warnings.simplefilter("ignore", UserWarning)
    runs = [(MHE, 512, {}), (MHEe, 512, {}), (MHEPro, 1024, {}), (RISE, 4000, {})]
    runs.append((MHE, 4000, {"preset": "paper"}))
    for kind, n_samples, options in runs:
        name, work = (
            " ".join([kind.get_name(), *options.values()]),
            partial(run_trivial, kind, **options),
        )
        if "trivial" in parts:
            best = min(seconds(partial(work, n_samples=n_samples)) for _ in range(3))
            print(f"{name}: {1e3 * best / n_samples:.2f} ms a query with a trivial model")
        if "memory" in parts:
            few, many = (
                in_fresh_process(seconds, partial(work, n_samples=n)) for n in (n_samples, 20_000)
            )
            print(
                f"{name}: {few[1]:.0f} MB; 20,000 queries take {many[0] / few[0]:.0f} times the "
                f"time and {many[1] / few[1]:.2f} times the memory"
            )
    if "share" in parts:
        share_in_the_model()


if __name__ == "__main__":
    main()
