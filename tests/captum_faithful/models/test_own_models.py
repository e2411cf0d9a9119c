"""A user's own model gets the input that their own loop gives it, or is refused."""

import pickle

import pytest
import timm
import torch
import transformers
from layouts import photos
from torch import nn
from torch.testing import assert_close
from torchvision import transforms
from toys import TinyViT, Wrapped, images, may_warn
from warned import FIRST_SEEN

from captum_common.storage import weights_digest
from captum_faithful import evaluate, load_model, read_image, sample_photo

PHOTO = read_image(sample_photo("coffee"))
PLAIN = {"size": 16, "mean": 0, "std": 1}
LEGACY_EXPORT = may_warn(
    "You are using the legacy TorchScript", "The feature will be removed", "Using len"
)
DEPRECATED = pytest.mark.filterwarnings("ignore")  # PyTorch's, of TorchScript and quantisation


def steps(*before, mean=0.4):
    return transforms.Compose([*before, transforms.ToTensor(), transforms.Normalize(mean, 0.3)])


@pytest.mark.parametrize("told", [{}, {"size": 16}, {"mean": 0, "std": 1}, {"size": 16, "std": 1}])
def test_an_own_network_is_never_fed_on_a_guess(told):
    with pytest.raises(ValueError, match="--mean 0 --std 1"):
        load_model(TinyViT(), **told)


def test_nor_is_a_checkpoint_or_a_new_head(tmp_path):
    tuned = timm.create_model("test_resnet")
    torch.save(tuned.state_dict(), tmp_path / "tuned.pt")
    tuned.reset_classifier(2)
    for name, options in [("test_resnet", {"checkpoint": tmp_path / "tuned.pt"}), (tuned, {})]:
        with pytest.raises(ValueError, match="--transform library"):
            load_model(name, **options)


@pytest.mark.parametrize(
    ("channels", "transform"),
    [
        (3, steps(transforms.Resize(20), transforms.CenterCrop((12, 16)))),
        (1, steps(transforms.Resize((16, 16)), transforms.Grayscale())),
        (3, lambda image: 255 * steps(transforms.Resize((16, 16)), mean=0)(image).flip(0)),
    ],
)
def test_the_users_transform_is_what_the_model_gets(channels, transform):
    model = load_model(TinyViT(channels), transform=transform, device="cpu")
    assert model.preprocess(PHOTO).equal(transform(PHOTO)[None])
    mean_colour = transforms.ToTensor()(PHOTO).mean().item()
    assert model.pixels(PHOTO).mean().item() == pytest.approx(mean_colour, abs=0.08)


@pytest.mark.parametrize(
    "step", [lambda x: x**3, lambda x: 1 - x, lambda x: (x - x.mean()) / x.std()]
)
def test_a_transform_that_is_no_mean_and_std_is_still_what_the_model_gets(step, tmp_path):
    def transform(image):
        return step(transforms.ToTensor()(image.resize((16, 16))))

    model, folder = load_model(TinyViT(), transform=transform), photos(tmp_path / "photos", 2)
    results = evaluate(folder, model, "saliency", "area", out=tmp_path)
    x = torch.stack([transform(read_image(folder / name)) for name in results.images])
    assert results.confidences == pytest.approx(TinyViT()(x).softmax(1).amax(1).tolist(), abs=1e-5)
    own = model._preprocessing
    assert_close(own.from_pixels(own.to_unclamped_pixels(x)), x)
    with pytest.raises(ValueError, match="fixed mean and std"):
        evaluate(folder, model, "saliency", "deletion:baselines=black", out=tmp_path)


@pytest.mark.parametrize("channels", [3, 1])
def test_a_transform_is_measured_once(channels):
    red_images = []

    def transform(image):
        if image.getpixel((0, 0)) == (255, 0, 0):  # Each measurement shows it one red image.
            red_images.append(image)
        return steps(transforms.Resize((16, 16)))(image)

    load_model(TinyViT(channels), transform=transform)
    assert len(red_images) == 1


def test_imagenets_preprocessing_has_a_short_name():
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    cropped = transforms.CenterCrop(224)(transforms.Resize(256)(PHOTO))
    found = load_model(TinyViT(patch=32), transform="imagenet", device="cpu").preprocess(PHOTO)
    assert_close(found[0], normalise(transforms.ToTensor()(cropped)), atol=0.02, rtol=0)


def test_a_transform_without_a_size_needs_one_and_a_grey_network_gets_grey():
    digit, network = (
        PHOTO.resize((28, 28)).convert("L"),
        nn.Sequential(nn.Flatten(), nn.Linear(784, 3)),
    )
    with pytest.raises(ValueError, match="a size of its own"):
        load_model(network, transform=steps())
    model = load_model(network, transform=steps(), size=28, device="cpu")
    assert model.preprocess(digit).equal(steps()(digit)[None])


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (steps(transforms.Resize((16, 16)), transforms.RandomHorizontalFlip()), "another result"),
        (transforms.Resize((16, 16)), "float tensor"),
        ("ImageNet-21k", "must be a function"),
    ],
)
def test_transforms_that_cannot_be_relied_on(transform, words):
    with pytest.raises(ValueError, match=words):
        load_model(TinyViT(), transform=transform)


def linear():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(768, 3)).eval()


@DEPRECATED
@pytest.mark.parametrize(
    "convert",
    [
        torch.ao.quantization.quantize_dynamic,
        lambda network: torch.jit.trace(network, images()),
        lambda network: torch.export.export(network, (images(1),)).module(),
        lambda network: lambda x: (x, network(x))[1],
    ],
    ids=["quantised", "script", "exported for one image", "function"],
)
def test_converted_models_are_evaluated_as_the_original_is(convert, tmp_path):
    folder = photos(tmp_path / "photos", 2)
    found, expected = (
        evaluate(folder, load_model(one, **PLAIN), "mhe:n_samples=32", "dis", out=tmp_path / out)
        for out, one in {"converted": convert(linear()), "original": linear()}.items()
    )
    assert found.failures == []
    assert found.confidences == pytest.approx(expected.confidences, abs=0.01)


def test_a_train_that_prepares_for_inference_is_called():
    class Merging(Wrapped):
        def train(self, mode=True):
            self.after = (lambda logits: logits) if mode else torch.neg
            return super().train(mode)

    assert_close(load_model(Merging(TinyViT()), **PLAIN).module(images()), -TinyViT()(images()))


def test_a_train_that_starts_training_is_never_called():
    class Trainer(Wrapped):
        def train(self, settings=None):
            raise AssertionError("a training run has begun")

    network = Trainer(TinyViT().train())
    load_model(network, **PLAIN)
    assert not any(module.training for module in network.modules())


@may_warn(FIRST_SEEN)
def test_a_model_with_batch_statistics_runs_one_at_a_time(tmp_path):
    network = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), TinyViT())
    with pytest.raises(ValueError, match="one_at_a_time=True"):
        load_model(network, **PLAIN)
    model = load_model(network, **PLAIN, one_at_a_time=True, device="cpu")
    results = evaluate(photos(tmp_path / "photos", 3), model, "saliency", "area", out=tmp_path)
    alone = [network(model.preprocess(read_image(tmp_path / "photos" / n))) for n in results.images]
    assert results.confidences == pytest.approx(torch.cat(alone).softmax(1).amax(1).tolist())


def test_a_large_column_is_a_logit_only_if_two_classes_are_named():
    network = Wrapped(TinyViT(), lambda logits: logits[:, :1] + 40)
    with pytest.raises(ValueError, match="--scores value"):
        load_model(network, **PLAIN)
    assert load_model(network, **PLAIN, class_names=["no", "yes"]).output == "logits"
    with pytest.raises(ValueError, match="--scores probabilities"):
        load_model(lambda x: (network(x) - 40).sigmoid(), **PLAIN, class_names=["no", "yes"])


def test_a_timm_checkpoint_of_one_channel(tmp_path):
    tuned = timm.create_model("test_resnet", in_chans=1, num_classes=3).eval()
    torch.save(tuned.state_dict(), tmp_path / "grey.pt")
    model = load_model("test_resnet", checkpoint=tmp_path / "grey.pt", **PLAIN, device="cpu")
    x = transforms.ToTensor()(transforms.Resize((16, 16))(PHOTO.convert("L")))[None]
    assert_close(model.module(model.preprocess(PHOTO)), tuned(x))
    assert model._title == "test_resnet (grey.pt)"


@LEGACY_EXPORT
def test_an_onnx_file_with_dynamic_axes_external_weights_and_two_outputs(tmp_path):
    onnx, digests = pytest.importorskip("onnx"), []
    for scale in (1, 2):
        network = Wrapped(linear(), lambda logits: (2 * logits, logits))
        network.model[1].weight.data *= scale
        file = tmp_path / f"{scale}/model.onnx"
        file.parent.mkdir()
        names = {"input_names": ["x"], "output_names": ["features", "scores"]}
        axes = {"x": dict(enumerate(["batch", "num_channels", "height", "width"]))}
        torch.onnx.export(
            network.eval(), (images(),), file, dynamic_axes=axes, **names, dynamo=False
        )
        onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights")
        with pytest.raises(ValueError, match="#scores"):
            load_model(f"onnx:{file}", **PLAIN)
        module = pickle.loads(pickle.dumps(load_model(f"onnx:{file}#scores", **PLAIN).module))
        assert_close(module(images(3)), network(images(3))[1].detach())
        digests.append(weights_digest(module))
    assert digests[0] != digests[1]


def test_dtype_is_how_a_hugging_face_model_is_loaded(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    model = load_model(f"hf:{tmp_path}", dtype="bfloat16")
    assert {weights.dtype for weights in model.module.parameters()} == {torch.bfloat16}


def test_a_detector_whose_processor_has_one_size_gets_that_size(tmp_path):
    stages = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "out_indices": [2, 3, 4]}
    config = transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(**stages, embedding_size=8),
        **dict.fromkeys(("encoder_hidden_dim", "d_model", "encoder_ffn_dim"), 16),
        encoder_in_channels=[8] * 3,
        decoder_in_channels=[16] * 3,
        decoder_layers=1,
        num_queries=3,
    )
    transformers.RTDetrForObjectDetection(config).save_pretrained(tmp_path)
    processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 64})
    processor.save_pretrained(tmp_path)
    preprocessing = load_model(f"hf:{tmp_path}")._preprocessing.fitted_to(PHOTO)
    assert_close(preprocessing(PHOTO), processor(PHOTO, return_tensors="pt").pixel_values[0])
