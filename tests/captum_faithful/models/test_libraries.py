"""A photo's file gives the logits of each library's own pipeline."""

import json
import pickle
from argparse import Namespace

import numpy as np
import open_clip
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image, ImageDraw
from torch.testing import assert_close
from toys import TinyViT, may_warn

from captum_faithful import load_model, read_image, sample_photo
from captum_faithful.datasets import Annotation, Box
from captum_faithful.datasets.samples import boxes_in_input

PHOTO = sample_photo("coffee")
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}


def logits(loaded):
    found = loaded.module(loaded.preprocess(read_image(PHOTO)))
    return getattr(found, "logits", found)


def assert_runs_as(loaded, x, expected):
    assert_close(loaded.preprocess(read_image(PHOTO)), x, atol=1e-6, rtol=0)
    assert_close(logits(loaded), expected, atol=1e-4, rtol=0)
    # What is ours: the picture, the boxes, and that it can go to another process.
    own, image = (
        pickle.loads(pickle.dumps(loaded._preprocessing)),
        Image.new("RGB", (300, 200), "blue"),
    )
    ImageDraw.Draw(image).rectangle((120, 60, 179, 129), "red")
    (box,) = boxes_in_input(Annotation((), (Box("", 120, 60, 180, 130),)), image.size, own)
    red, _, blue = own.pixels(image)
    rows, columns = (red - blue > 0.1).nonzero().T
    assert np.allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)


def timm_folder(folder, architecture="test_resnet", n_classes=3, **config):
    model = timm.create_model(architecture, num_classes=n_classes, pretrained_cfg_overlay=config)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return f"local-dir:{folder}"


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"crop_pct": 1.0, "interpolation": "bilinear"},
        {"crop_pct": 0.8, "interpolation": "nearest"},
        {"crop_mode": "squash"},
        {"crop_mode": "border"},
        {"crop_mode": "border", "crop_pct": 1.0, **HALVES},
        {"input_size": (3, 64, 96)},
        {"input_size": (3, 97, 97), "mean": (0, 0, 0), "std": (1, 1, 1)},
    ],
)
def test_timm(tmp_path, config):
    name = timm_folder(tmp_path, **config)
    theirs = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    x = transform(Image.open(PHOTO))[None]
    for given in (name, theirs):
        assert_runs_as(load_model(given, device="cpu"), x, theirs(x))


def test_timms_labels_as_a_dict_and_through_transformers(tmp_path):
    name, file = timm_folder(tmp_path), tmp_path / "config.json"
    labels = {"2": "c", "0": "a", "1": "b"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"label_names": labels}))
    assert load_model(name).class_names == ("a", "b", "c")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"label_names": ["a", "b", "c"]}))
    wrapped = load_model(f"hf:{tmp_path}")
    assert wrapped.class_names == ("a", "b", "c")
    assert_close(logits(wrapped), logits(load_model(name)))


def test_a_clip_tower_is_no_classifier():
    tower = timm.create_model("vit_xsmall_patch16_clip_224", depth=1)
    with pytest.raises(ValueError, match="image tower of a CLIP"):
        load_model(tower)
    tower.reset_classifier(5)
    assert len(load_model(tower, transform="library").class_names) == 5


def test_a_checkpoint_of_timms_train_script(tmp_path):
    raw, averaged = (timm.create_model("test_vit", num_classes=3, img_size=64) for _ in range(2))
    args = Namespace(model="test_vit", img_size=64, input_size=None, crop_pct=0.7, mean=[0.2] * 3)
    content = {"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}
    torch.save({"arch": "test_vit", "args": args, **content}, file := tmp_path / "last.pth.tar")
    timm.models.load_checkpoint(raw.eval(), str(file))
    config = timm.data.resolve_data_config(vars(args), model=raw)
    x = timm.data.create_transform(**config)(Image.open(PHOTO))[None]
    assert_runs_as(load_model("test_vit", checkpoint=file), x, raw(x))

    torch.save(averaged.state_dict(), file)
    with pytest.raises(ValueError, match=r"pos_embed.*--size"):
        load_model("test_vit", checkpoint=file)
    assert_close(
        load_model("test_vit", checkpoint=file, size=64, transform="library").module(x), raw(x)
    )


@pytest.mark.parametrize(
    "name",
    [
        *("resnet18", "resnet50", "inception_v3", "efficientnet_b1", "efficientnet_b2"),
        *("efficientnet_v2_l", "convnext_tiny", "swin_v2_t", "maxvit_t"),
    ],
)
def test_torchvision(name, monkeypatch):
    """Each one's real preprocessing, before a toy network."""
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: TinyViT(patch=32))
    x = torchvision.models.get_model_weights(name).DEFAULT.transforms()(Image.open(PHOTO))[None]
    assert_runs_as(load_model(f"torchvision:{name}"), x, TinyViT(patch=32)(x))


def test_transform_input_is_not_chosen_in_silence(tmp_path):
    theirs = torchvision.models.googlenet(aux_logits=False, init_weights=False)
    torch.save(theirs.state_dict(), tmp_path / "own.pt")
    with pytest.raises(ValueError, match="transform_input"):
        load_model("torchvision:googlenet", checkpoint=tmp_path / "own.pt")


def hf_folder(folder, processor="ViT", options=None, **config):
    small = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ResNetConfig(**small, id2label={0: "a", 1: "b"}, **config)
    (model := transformers.ResNetForImageClassification(config).eval()).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**options or {}).save_pretrained(folder)
    return model, transformers.AutoImageProcessor.from_pretrained(folder)


@pytest.mark.parametrize(
    ("processor", "options"),
    [
        *((name, {}) for name in ("ViT", "Bit", "ConvNext", "DeiT", "CLIP", "Levit", "PoolFormer")),
        ("EfficientNet", {"include_top": True}),
        ("MobileViT", {}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
    ],
)
def test_transformers(tmp_path, processor, options):
    theirs, steps = hf_folder(tmp_path, processor, options)
    x = steps(Image.open(PHOTO), return_tensors="pt").pixel_values.float()
    for given in (f"hf:{tmp_path}", type(theirs).from_pretrained(tmp_path)):
        assert_runs_as(loaded := load_model(given, device="cpu"), x, theirs(x).logits)
        assert loaded.class_names == ("a", "b")


def test_another_size_or_normalisation_keeps_the_order_of_the_channels(tmp_path):
    hf_folder(tmp_path, "MobileViT")
    loaded = load_model(f"hf:{tmp_path}", size=32, mean=0.5, std=0.25)
    x = loaded.preprocess(Image.new("RGB", (50, 20), "red"))
    assert_close(x.mean((0, 2, 3)), torch.tensor([-2.0, -2, 2]))


@pytest.mark.parametrize(
    ("problem", "output"), [("multi_label_classification", "sigmoid"), ("regression", "value")]
)
def test_the_problem_type_tells_the_output(tmp_path, problem, output):
    hf_folder(tmp_path, problem_type=problem)
    assert load_model(f"hf:{tmp_path}").output == output


def test_what_transformers_cannot_run_as_a_classifier_is_named(tmp_path):
    model, _ = hf_folder(tmp_path, "Siglip2")
    with pytest.raises(TypeError, match="fixed resolution"):
        load_model(f"hf:{tmp_path}")
    model.resnet.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no trained classifier head"):
        load_model(f"hf:{tmp_path}")


def test_a_file_that_transformers_saved_is_a_checkpoint(tmp_path):
    def saved(folder, n_classes):
        small = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
        config = transformers.ViTConfig(**small, num_hidden_layers=1, num_labels=n_classes)
        transformers.ViTForImageClassification(config).save_pretrained(folder)
        transformers.ViTImageProcessor().save_pretrained(folder)
        return f"hf:{folder}"

    base, tuned = saved(tmp_path / "base", 2), saved(tmp_path / "tuned", 5)
    file = tmp_path / "tuned/model.safetensors"
    assert_close(
        logits(load_model(base, checkpoint=file, transform="library")), logits(load_model(tuned))
    )
    weights = {
        k: v.clone()
        for k, v in safetensors.torch.load_file(file).items()
        if "query" not in k and "q_proj" not in k
    }
    torch.save(weights, tmp_path / "part.pt")
    with pytest.raises(ValueError, match="2 missing"):
        load_model(base, checkpoint=tmp_path / "part.pt")


VISION = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1}
CLIP = {"embed_dim": 8, "vision_cfg": VISION, "text_cfg": {"width": 8, "heads": 2, "layers": 1}}


def clip_folder(folder, **preprocessing):
    config = {"model_cfg": CLIP, "preprocess_cfg": preprocessing}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    weights = open_clip.CLIP(**CLIP).state_dict()
    safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


@pytest.mark.parametrize("more", [{}, {"interpolation": "bilinear"}, HALVES])
@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
def test_open_clip(tmp_path, mode, more):
    name = clip_folder(tmp_path, resize_mode=mode, **more)
    theirs, _, transform = open_clip.create_model_and_transforms(name)
    x = transform(Image.open(PHOTO))[None]
    expected = theirs.eval().get_logits(x, open_clip.get_tokenizer(name)(["a", "b"]))[0]
    for given in (f"open_clip:{name}", theirs):
        assert_runs_as(load_model(given, prompts=["a", "b"], device="cpu"), x, expected)


def test_an_open_clip_folder_without_weights_is_refused(tmp_path):
    name = clip_folder(tmp_path)
    (tmp_path / "open_clip_model.safetensors").unlink()
    with pytest.raises(ValueError, match="pass a checkpoint"):
        load_model(f"open_clip:{name}", prompts=["a", "b"])


@may_warn("QuickGELU mismatch")
@pytest.mark.parametrize(("name", "quick"), [("ViT-B-32", False), ("ViT-B-32/openai", True)])
def test_a_checkpoint_gets_quick_gelu_only_if_its_origin_is_named(
    name, quick, tmp_path, monkeypatch
):
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32", CLIP)
    theirs = open_clip.CLIP(**CLIP, quick_gelu=quick).eval()
    torch.save(theirs.state_dict(), tmp_path / "own.pt")
    loaded = load_model(
        f"open_clip:{name}", checkpoint=tmp_path / "own.pt", transform="library", prompts=["a", "b"]
    )
    x = loaded.preprocess(read_image(PHOTO))
    assert_close(logits(loaded), theirs.get_logits(x, open_clip.tokenize(["a", "b"]))[0])
