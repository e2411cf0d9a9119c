"""Two checks with real weights: DINOv2 on a mosaic of two photos, and ResNet-18 through ONNX."""

from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn

from captum_coiba import CoIBA
from captum_faithful import Similarity, load_model, read_image, sample_photo
from captum_mhe import MHE

from .harness import load, make_parser, sample_images

N_PAIRS = 3


class ChannelsFirst(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)


def mosaics(data: Path) -> None:
    """The references are the mirrored photos, so that no patch simply matches itself."""
    model = load_model(
        "hf:facebook/dinov2-small", similar_to=[read_image(sample_photo())], size=112, device="cpu"
    )
    encoder, paths = model.module.model, sample_images(data, "report")[: 2 * N_PAIRS]
    shares: dict[str, list[float]] = defaultdict(list)
    for pair in torch.cat([load(model, path) for path in paths]).split(2):
        task, mosaic = Similarity(encoder, pair.flip(3)), torch.cat([*pair], 2)[None]
        coiba = CoIBA(task)
        for side in (0, 1):
            record = MHE(task).explain(mosaic, target=side, seed=0)
            maps = {
                "MHE": record.attribution,
                "MHE's positive effects": record.signed.relu(),
                "CoIBA": coiba.attribute(mosaic, target=side, seed=0),
            }
            for name, heat in maps.items():
                shares[name].append(float(heat.chunk(2, 3)[side].sum() / heat.sum()))
    for name, found in shares.items():
        print(f"{name}, share in the reference's half:", *(f"{share:.2f}" for share in found))


def onnx(data: Path, cache: Path) -> None:
    model, file = load_model("resnet18.a1_in1k", device="cpu"), cache / "resnet18.onnx"
    cache.mkdir(parents=True, exist_ok=True)
    channels_last = nn.Sequential(ChannelsFirst(), model.module).eval()
    torch.onnx.export(channels_last, (torch.zeros(1, 224, 224, 3),), file, dynamo=False)
    exported = load_model(f"onnx:{file}", transform="imagenet", device="cpu")
    for path in sample_images(data, "report")[:3]:
        x = load(model, path)
        maps = [MHE(one.module).attribute(x, seed=0).flatten() for one in (model, exported)]
        print(f"ONNX against PyTorch, correlation: {torch.stack(maps).corrcoef()[0, 1]:.3f}")


def main() -> None:
    arguments = make_parser(__doc__, "data").parse_args()
    mosaics(arguments.data)
    onnx(arguments.data, arguments.cache)


if __name__ == "__main__":
    main()
