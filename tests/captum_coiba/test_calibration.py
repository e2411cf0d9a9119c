"""Statistics: measuring them, making them up, and keeping them in a file."""

import json
import os
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import FIXTURES
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from toys import TinyViT, Wrapped, caught, count, images, may_warn
from warned import ORDER_IGNORED

from captum_coiba import CoIBA
from captum_coiba.statistics import RunningMoments, load_statistics, save_statistics

PHOTOS = images(10, seed=1)


def map_of(explainer):
    return explainer.attribute(images(), seed=0)


@pytest.fixture
def saved(tmp_path):
    CoIBA(TinyViT()).calibrate(PHOTOS).save_statistics(tmp_path / "statistics")
    return tmp_path / "statistics"


@given(st.lists(st.integers(1, 5), min_size=2, max_size=5), st.floats(0, 1e4))
def test_streamed_moments_equal_those_of_the_whole(sizes, offset):
    values = images(sum(sizes), (3, 2)) + offset
    values[:, 0, 0] = 0
    moments = RunningMoments()
    for batch in values.split(sizes):
        moments.add(batch)
    mean, std, active = moments.result()
    assert_close(mean, values.double().mean(0).float())
    assert_close(std, values.double().std(0).clamp(min=0.01).float())
    assert active.flatten().tolist() == [False] + [True] * 5


def test_any_iterable_calibrates_alike():
    labelled = TensorDataset(PHOTOS, torch.arange(10))
    expected = map_of(CoIBA(TinyViT()).calibrate(PHOTOS))
    for source in (DataLoader(labelled, 3), labelled, iter(PHOTOS.split(4)), list(PHOTOS)):
        assert_close(map_of(CoIBA(TinyViT()).calibrate(source)), expected, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (PHOTOS[:1], "two images"),
        ([], "two images"),
        ("folder", "DataLoader"),
        ([PHOTOS, PHOTOS[..., :8]], "share one shape"),
    ],
)
def test_a_failed_calibration_keeps_the_earlier_one(source, words):
    explainer = CoIBA(TinyViT()).calibrate(PHOTOS)
    expected = map_of(explainer)
    with pytest.raises((TypeError, ValueError), match=words):
        explainer.calibrate(source)
    assert torch.equal(map_of(explainer), expected)


def test_statistics_without_variance_give_a_finite_map_and_a_warning():
    explainer = CoIBA(TinyViT()).calibrate(torch.zeros(4, 3, 16, 16))
    with pytest.warns(UserWarning, match="do not fit this input"):
        assert map_of(explainer).isfinite().all()


def test_saved_statistics_serve_a_wrapped_or_half_precision_copy(saved):
    expected = map_of(CoIBA(TinyViT()).calibrate(PHOTOS))
    assert torch.equal(map_of(CoIBA(Wrapped(TinyViT())).load_statistics(saved)), expected)
    half = CoIBA(TinyViT().bfloat16()).load_statistics(saved).explain(images())
    assert half.n_calibration_images == 10


def test_statistics_for_something_else_name_both_sides(saved):
    with pytest.raises(ValueError, match=r"\(3, 16, 16\).*\(3, 8, 8\)"):
        CoIBA(TinyViT()).load_statistics(saved).attribute(images(1, (3, 8, 8)))
    with pytest.raises(ValueError, match=r"blocks.1.norm1.*blocks.1.norm2"):
        map_of(CoIBA(TinyViT(), site="mlp").load_statistics(saved))
    other = TinyViT()
    other.embed.reset_parameters()
    with pytest.raises(ValueError, match="for other weights"):
        map_of(CoIBA(other).load_statistics(saved))


def test_damaged_foreign_and_newer_files(saved, tmp_path):
    content, tensors = saved.read_bytes(), safetensors.torch.load_file(saved)
    with safetensors.safe_open(saved, "pt") as file:
        metadata = file.metadata()
    torch.save(tensors, tmp_path / "pickled")
    flipped = content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]
    for bad, words in [
        (b"", "damaged"),
        (content[:-9], "damaged"),
        (flipped, "damaged"),
        ((tmp_path / "pickled").read_bytes(), "not a statistics file"),
        (safetensors.torch.save(tensors), "holds no statistics"),
        (safetensors.torch.save(tensors, metadata | {"version": "3"}), "Upgrade"),
        (safetensors.torch.save(tensors, metadata | {"layers": json.dumps([*"abc"])}), "damaged"),
    ]:
        (tmp_path / "bad").write_bytes(bad)
        with pytest.raises(ValueError, match=words):
            CoIBA(TinyViT()).load_statistics(tmp_path / "bad")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        CoIBA(TinyViT()).calibrate(images(3)).save_statistics(saved)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [saved.name]


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_opens_whole(version):
    stored = load_statistics(path := FIXTURES / f"statistics-v{version}.safetensors")
    explainer = CoIBA(TinyViT()).calibrate(PHOTOS)
    assert (stored.names, stored.input_shape) == (("blocks.1.norm1", "blocks.2.norm1"), (3, 16, 16))
    assert (stored.n_images, stored.synthetic) == (10, False)
    assert_close(stored.layers, explainer._statistics.layers)
    assert_close(stored.response, explainer._statistics.response if version > 1 else None)
    loaded = CoIBA(TinyViT()).load_statistics(path)
    assert_close(map_of(loaded), map_of(explainer), rtol=1e-2, atol=1e-5)


class Adapted(torch.nn.Module):
    """A low-rank adapter, whose scale is no weight."""

    def __init__(self, base):
        super().__init__()
        self.base, self.scale = base, 1.0
        self.down = torch.nn.Parameter(torch.linspace(-1, 1, 8))

    def forward(self, x):
        return self.base(x) + self.scale * (x @ self.down)[..., None] * self.down.flip(0)


@may_warn(ORDER_IGNORED)
def test_statistics_are_not_silently_reused_once_an_adapter_is_disabled(tmp_path):
    model = TinyViT()
    adapter = model.blocks[0].mlp = Adapted(model.blocks[0].mlp)
    given, own = CoIBA(model).calibrate(PHOTOS), CoIBA(model)
    given.save_statistics(tmp_path / "statistics")
    with caught() as texts:
        map_of(given), map_of(own)
    assert count(texts, "answers otherwise") == 0
    adapter.scale = 0.0
    assert torch.equal(map_of(own), map_of(CoIBA(model)))
    for stale in (given, CoIBA(model).load_statistics(tmp_path / "statistics")):
        with pytest.raises(ValueError, match=r"answers otherwise.*calibrate again"):
            map_of(stale)


def test_a_file_supplies_the_layers_if_the_user_chose_none(tmp_path):
    model, path = TinyViT(), tmp_path / "statistics"
    chosen = CoIBA(model, site="mlp").calibrate(images(4, seed=1))
    chosen.save_statistics(path)
    found = CoIBA(model).load_statistics(path).explain(images(), seed=0)
    assert found.layers == ("blocks.1.norm2", "blocks.2.norm2")
    assert torch.equal(found.attribution, chosen.attribute(images(), seed=0))


def test_the_zeros_that_apples_gpu_left_in_a_file_are_refused(tmp_path):
    stored = load_statistics(FIXTURES / "statistics-v2.safetensors")
    zeros = [layer._replace(mean=0 * layer.mean) for layer in stored.layers]
    save_statistics(replace(stored, layers=zeros), tmp_path / "zeros")
    with pytest.raises(ValueError, match="only zeros"):
        load_statistics(tmp_path / "zeros")
