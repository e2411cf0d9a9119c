"""Tokens that are not stored row by row, or have no place: a quick sample of the sweep."""

import pytest
import timm
import torch
import transformers
from toys import Wrapped, images, may_warn
from warned import COLLAPSED, ORDER_IGNORED

from benchmarks.families import Family, wake
from benchmarks.sweep import examine, verdict
from captum_coiba import CoIBA

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "image_size": 64, "patch_size": 8}
UNORDERED = {
    "hiera_tiny_224": {"img_size": (128, 128), "embed_dim": 8, "stages": (1, 1, 2, 1)},
    "nest_tiny": {"img_size": 64},
    "tiny_vit_5m_224": {"embed_dims": [8, 8, 10, 10], "depths": [1, 1, 2, 1]},
    "mambaout_femto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 14, 7)},  # channels as rows
}


@may_warn(ORDER_IGNORED, COLLAPSED)
@pytest.mark.parametrize("name", UNORDERED)
def test_a_planted_square_appears_in_its_place(name):
    def build():
        model = timm.create_model(name, num_classes=4, **UNORDERED[name])
        return model, {"hiera_tiny_224": 128, "nest_tiny": 64}.get(name, 224)

    found = examine(Family(name, build))
    assert [verdict(one) for one in found.values()] == ["right", "right"]
    assert all(len(one["answers"][0]) <= 16 for one in found.values()), "no early stage is chosen"


def test_mobilevits_unfolded_patches_are_folded_back_exactly():
    model = wake(timm.create_model("mobilevit_xxs"), images(2, (3, 128, 128)))
    (plan,) = CoIBA(model).calibrate(images(2, (3, 128, 128)))._plans.values()
    folded = torch.arange(64).view(2, 2, 4, 4).permute(2, 0, 3, 1)
    assert plan.sites[0].tokens.patches == folded.flatten().tolist()


def test_levits_stem_is_not_taken_for_its_stages():
    model = timm.create_model("levit_128s", depth=(1, 1, 1), num_classes=4).eval()
    names = CoIBA(model).calibrate(images(2, (3, 224, 224)))._statistics.names
    assert all(name.startswith("stages") for name in names)


def test_the_sweep_sees_a_transposed_map():
    answers = torch.zeros(2, 14, 14)
    answers[0, 2:5, 8:11] = answers[1, 9:12, 1:4] = 1
    assert verdict({"layer": "", "answers": answers.tolist()}) == "right"
    assert verdict({"layer": "", "answers": answers.mT.tolist()}).startswith("wrong")


def test_tokens_that_are_shuffled_in_every_call_are_never_drawn():
    encoder = transformers.ViTMAEModel(transformers.ViTMAEConfig(mask_ratio=0.0, **SMALL)).eval()
    model, x = Wrapped(encoder, lambda out: out.last_hidden_state[:, 0]), images(2, (3, 64, 64))
    assert all("embeddings" in name for name in CoIBA(model).calibrate(x)._statistics.names)
    norm = next(module for module in encoder.modules() if isinstance(module, torch.nn.LayerNorm))
    with pytest.raises(ValueError, match=r"no fixed place.*These layers have one: .*embeddings"):
        CoIBA(model, norm).attribute(x)


def test_a_detectors_queries_are_never_drawn():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}
    backbone = transformers.ResNetConfig(**sizes, out_features=["stage2"])
    layers = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, **layers)
    detector, x = transformers.DetrForObjectDetection(config).eval(), images(2, (3, 64, 96))
    model = Wrapped(detector, lambda out: {"logits": out.logits[:, 0]})
    assert all("encoder.layers" in name for name in CoIBA(model).calibrate(x)._statistics.names)
    with pytest.raises(ValueError, match="no fixed place"):
        CoIBA(model, detector.model.decoder.layers[1]).attribute(x)
