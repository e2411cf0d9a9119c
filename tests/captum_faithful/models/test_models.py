"""Models by name, fine-tuned checkpoints, finding a class and zero-shot CLIP."""

import json
import sys
from pathlib import Path

import open_clip
import pytest
import safetensors.torch
import timm
import torch
from architectures import tiny_clip
from torch.testing import assert_close
from toys import TinyViT, images, may_warn
from warned import ORDER_IGNORED, WEAK_EVIDENCE, prints

from captum_faithful import ZeroShotClassifier, load_model, read_image, sample_photo
from captum_faithful.cli import main
from captum_faithful.models.loaded import find_class
from captum_mhe import MHE

TOY = "python:toys:TinyViT"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w: w,
        lambda w: {f"module.{k}": v for k, v in w.items()},
        lambda w: {
            "epoch": 3,
            "state_dict": {"loss.weight": torch.ones(4)}
            | {f"model._orig_mod.{k}": v for k, v in w.items()},
        },
    ],
)
def test_checkpoints(tmp_path, wrap):
    tuned = TinyViT()
    tuned.head.reset_parameters()
    torch.save(wrap(tuned.state_dict()), tmp_path / "tuned.ckpt")
    loaded = load_model(
        TOY, checkpoint=tmp_path / "tuned.ckpt", size=16, transform="imagenet", device="cpu"
    )
    assert_close(loaded.module(images()), tuned(images()))


def test_a_checkpoint_with_other_classes(tmp_path):
    tuned = timm.create_model("test_resnet", num_classes=3).eval()
    safetensors.torch.save_file(tuned.state_dict(), tmp_path / "tuned.safetensors")
    loaded = load_model(
        "test_resnet", checkpoint=tmp_path / "tuned.safetensors", transform="library", device="cpu"
    )
    assert loaded.class_names == ("class 0", "class 1", "class 2")
    assert_close(loaded.module(images()), tuned(images()))


def test_bad_checkpoints(tmp_path):
    class Runs:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for content, words in [
        (TinyViT(depth=2).state_dict(), r"12 missing \(blocks.2"),
        (TinyViT(depth=4).state_dict(), "12 unexpected"),
        (TinyViT(patch=2).state_dict(), "another shape"),
        (
            {f"backbone.{k}": v for k, v in TinyViT().state_dict().items()}
            | {"fc.bias": torch.ones(2)},
            r"1 unexpected \(.*fc.bias",
        ),
        (Runs(), "more than weights"),
        ([1, 2], "no state dict"),
    ]:
        torch.save(content, tmp_path / "bad.pt")
        with pytest.raises(ValueError, match=words):
            load_model(TOY, checkpoint=tmp_path / "bad.pt", size=16, transform="imagenet")
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r'pip install ".\[hf\]"'):
        load_model("hf:google/vit-base-patch16-224")


def test_a_headless_timm_model_is_refused():
    with pytest.raises(ValueError, match="classifier head"):
        MHE(timm.create_model("test_resnet", num_classes=0)).attribute(images())


def test_finding_a_class():
    names = ["tabby, tabby cat", "tiger cat", "crane", "crane"]
    assert [find_class(word, names) for word in ("Tabby", "tiger_cat", "3")] == [0, 1, 3]
    assert find_class("2", ["1", "10", "11", "2"]) == 3
    for word, words in [("crane", "2 classes"), ("cat", r"1 \(tiger cat\)"), ("4", "0 to 3")]:
        with pytest.raises(ValueError, match=words):
            find_class(word, names)


@may_warn(*WEAK_EVIDENCE)
def test_zero_shot_is_clips_own_logits_with_the_text_encoded_once():
    clip, prompts, x, calls = tiny_clip((16, 16)), ["a dog", "a cat", "a car"], images(3), []
    expected, _ = clip.get_logits(x, open_clip.tokenize(prompts, 33))
    clip.token_embedding.register_forward_hook(lambda *_: calls.append(1))
    classifier = ZeroShotClassifier(clip, prompts)
    assert_close(classifier(x), expected)
    record = MHE(classifier).explain(x, n_samples=64, fit=False)
    assert_close(record.confidence, expected.softmax(1).amax(1))
    assert calls == [1]
    with pytest.raises(ValueError, match="two or more"):
        ZeroShotClassifier(clip, "a dog")


@prints(ORDER_IGNORED, *WEAK_EVIDENCE)
def test_an_open_clip_model_by_name(tmp_path, capsys):
    vision = {"image_size": 16, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2}
    config = {
        "embed_dim": 8,
        "vision_cfg": vision,
        "text_cfg": {"width": 8, "heads": 2, "layers": 1},
    }
    clip = open_clip.CLIP(**config).eval()
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    safetensors.torch.save_file(clip.state_dict(), tmp_path / "open_clip_model.safetensors")
    loaded = load_model(f"open_clip:local-dir:{tmp_path}", prompts=["a", "b"], device="cpu")
    x = loaded.preprocess(read_image(sample_photo()))
    assert loaded.class_names == ("a", "b")
    assert_close(loaded.module(x), clip.get_logits(x, open_clip.tokenize(["a", "b"]))[0])
    words = ["--prompt", "a dog", "--prompt", "a cat", "--target", "a cat", "--out", str(tmp_path)]
    assert main(["explain", "--model", loaded.name, "--method", "mhe", "coiba", *words]) == 0
    assert capsys.readouterr().out.count(" a cat ") == 2
