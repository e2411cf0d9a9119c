"""Without a calibration, the noise comes from the example itself."""

import pytest
import torch
from colours import RED, Around, ColourCNN, ColourViT, peaks_in, scene
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images, may_warn
from warned import ORDER_IGNORED

from captum_coiba import IBA, CoIBA
from captum_coiba.shuffling import shuffled
from captum_faithful.warnings import CalibrationWarning, NoSignalWarning


@given(rows=st.integers(16, 24), columns=st.integers(16, 24))
def test_the_copy_holds_every_block_once_and_whole(rows, columns):
    image = torch.arange(16.0 * rows * columns).view(1, 1, 4 * rows, 4 * columns)

    def blocks(x):
        return torch.nn.functional.unfold(x, 4, stride=4)[0].T

    moved = blocks(shuffled(image))
    assert torch.equal(moved[moved[:, 0].argsort()], blocks(image))
    assert (moved == blocks(image)).all(1).float().mean() < 0.05


@may_warn(ORDER_IGNORED)
@pytest.mark.parametrize("kind", [CoIBA, IBA])
@pytest.mark.parametrize("network", [ColourCNN, TinyViT])
@pytest.mark.parametrize("highest", [1, 255])
def test_the_map_does_not_depend_on_the_pixels_units(kind, network, highest):
    mean = highest * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = highest * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    inner = network().double()
    takes_pixels = Around(lambda net, x: net((x - mean) / std), inner)
    x = scene().double()
    expected = kind(inner).attribute(x, seed=0)
    assert_close(kind(takes_pixels).attribute(x * std + mean, seed=0), expected)


@pytest.mark.parametrize("kind", [CoIBA, IBA])
def test_a_first_call_finds_the_cause_and_does_not_warn(kind):
    assert peaks_in(kind(ColourCNN()).attribute(scene(), seed=0), RED)


@may_warn(ORDER_IGNORED)
def test_the_noise_has_each_channels_mean_and_spread_over_the_copys_patches():
    model = TinyViT().double()
    x = images(2, dtype=torch.float64)
    outputs = []
    with model.blocks[1].norm1.register_forward_hook(lambda *call: outputs.append(call[2][:, 1:])):
        model(x)
        model(shuffled(x))
    clean, copy = outputs
    spread = copy.std(1, correction=0, keepdim=True)
    spread = spread.maximum(spread.mean(2, keepdim=True) / 2)
    u = (clean - copy.mean(1, keepdim=True)) / spread

    record = CoIBA(model).explain(x, preset="paper", n_updates=2, seed=0)
    kept = record.kept.flatten(1)[..., None]
    nats = -(1 - kept).log() + ((1 - kept) ** 2 + (kept * u) ** 2 - 1) / 2
    assert_close(record.bits.flatten(1), nats.sum(2) / torch.tensor(2.0).double().log())


@may_warn(ORDER_IGNORED)
def test_a_first_call_takes_24_rows_and_a_later_one_8():
    model = Wrapped(ColourViT())
    explainer = CoIBA(model)
    explainer.attribute(scene())
    assert sum(model.batches) <= 24
    model.batches.clear()
    explainer.attribute(scene())
    assert sum(model.batches) == 8


@pytest.mark.parametrize("kind", [CoIBA, IBA])
def test_a_blank_image_gets_no_map_and_its_batch_mate_does(kind):
    blank = torch.tensor([3.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 64, 64)
    with pytest.warns(NoSignalWarning, match=r"one flat colour.*Examples: 1"):
        maps = kind(ColourCNN()).attribute(torch.cat([scene(), blank]), seed=0)
    assert peaks_in(maps, RED)
    assert not maps[1].any()


def test_a_model_that_reads_only_colour_gets_its_map_and_a_message():
    def mean_redness(network, x):
        redness = network.stages[:1](network.stem(x))[:, 0].mean((1, 2))
        return torch.stack([torch.zeros_like(redness), 20 + 20 * redness], dim=1)

    with pytest.warns(CalibrationWarning, match=r"reads colour.*calibrate"):
        attribution = CoIBA(Around(mean_redness, ColourCNN())).attribute(scene(), seed=0)
    assert peaks_in(attribution, RED)


def test_the_picture_says_what_share_of_the_information_was_needed():
    explainer = CoIBA(ColourCNN())
    record = explainer.explain(scene(), seed=0)
    nearly_open = explainer.explain(scene(), seed=0, preset="paper", n_updates=1, lr=1e-6)
    assert nearly_open.information_share == pytest.approx(1, abs=1e-3)
    assert 0 < record.information_share < record.bits.sum() / nearly_open.bits.sum() + 1e-3
    title = record._row(0).evidence_title
    assert f"{float(record.information_share):.0%} of the image's" in title


def test_there_is_nothing_to_save_without_a_calibration(tmp_path):
    explainer = CoIBA(ColourCNN())
    explainer.attribute(scene())
    with pytest.raises(ValueError, match=r"Call calibrate"):
        explainer.save_statistics(tmp_path / "statistics")
