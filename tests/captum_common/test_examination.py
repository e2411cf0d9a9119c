"""What a model returns, and whether that can be relied on, is measured or refused."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from toys import SUPPORT, Planted, TinyViT, Wrapped, images, may_warn, snapshot
from warned import ORDER_IGNORED, WEAK_EVIDENCE

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_common.runner import default_rows_per_pass, is_out_of_memory
from captum_mhe import MHE

pytestmark = may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
ONES = torch.ones(1, 3, 32, 32)
FEW = {"n_samples": 64, "grid_size": 4, "seed": 0}
EVERY_KIND = pytest.mark.parametrize(
    "work",
    [
        lambda model, x: MHE(model).attribute(x, **FEW),
        lambda model, x: CoIBA(model).attribute(x, n_updates=1),
        lambda model, x: metrics.deletion(model, x, x, steps=2),
    ],
    ids=["mhe", "coiba", "metric"],
)


def confidence(model, x=ONES, output="auto", **options):
    return MHE(model, output).explain(x, **FEW, **options).confidence


@EVERY_KIND
@pytest.mark.parametrize("pack", [tuple, list, lambda pair: (pair[0], {"logits": pair[1]})])
def test_features_beside_logits_are_refused_with_the_wrapper(work, pack):
    model = Wrapped(TinyViT(), lambda logits: pack([logits.repeat(1, 2), logits]))
    with pytest.raises(TypeError, match=r"lambda x: model\(x\)\[1\]"):
        work(model, images())


def test_no_key_of_a_dict_is_favoured():
    with pytest.raises(TypeError, match=r"'embedding'\] for the shape \(1, 9\), or .*'pred'\]"):
        confidence(lambda x: {"embedding": torch.ones(len(x), 9), "pred": Planted()(x)})


@pytest.mark.parametrize("other", [None, torch.tensor(0.3), torch.zeros(1, 4, 2, 2), "text"])
def test_the_only_element_that_could_be_logits_is_read_wherever_it_stands(other):
    found = confidence(lambda x: (other, Planted()(x)))
    assert_close(found, Planted()(ONES).softmax(1).amax(1))


@pytest.mark.parametrize("x", [ONES, 0.1 * ONES, torch.cat([ONES, 0.1 * ONES])])
def test_a_sigmoid_is_refused_whatever_the_batch_and_is_right_once_named(x):
    model = Wrapped(Planted(), lambda logits: logits[:, 1:].sigmoid())
    with pytest.raises(ValueError, match="output='probabilities'"):
        confidence(model, x)
    assert_close(confidence(model, x, "probabilities", target=1), model(x)[:, 0])


def test_logits_that_happen_to_look_like_probabilities_are_still_logits():
    def model(x):
        return torch.tensor([0.3, 0.7]) * (0.5 + x[SUPPORT].flatten(1).mean(1, keepdim=True) / 2)

    assert_close(confidence(model), model(ONES).softmax(1).amax(1))


def test_a_class_at_each_step_competes_within_its_step():
    def model(x):
        return torch.stack([Planted(bias=bias)(x) for bias in (5.0, -1.0, -4.0)], 1)

    assert_close(confidence(model, target=(2, 1)), model(ONES)[:, 2].softmax(1)[:, 1])
    with pytest.raises(ValueError, match=r"target=\(step, class\)"):
        confidence(model)


@EVERY_KIND
def test_dropout_that_stays_on_is_refused(work):
    model = Wrapped(TinyViT(), lambda logits: nn.functional.dropout(logits, 0.5, training=True))
    with pytest.raises(ValueError, match="from call to call"):
        work(model, images())


def with_batch_statistics():
    return nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), TinyViT()).eval()


@EVERY_KIND
@pytest.mark.parametrize("n_images", [1, 2])
def test_batch_statistics_are_refused(work, n_images):
    with pytest.raises(ValueError, match="internal_batch_size=1"):
        work(with_batch_statistics(), images(n_images) + 2)


def test_a_row_at_a_time_gives_each_image_its_own_answer():
    model, x = with_batch_statistics(), images() + 2
    expected = torch.cat([model(image[None]) for image in x]).softmax(1).amax(1)
    assert_close(confidence(model, x, internal_batch_size=1), expected.detach())


@pytest.mark.parametrize("layer", [lambda model: model.blocks[0], lambda model: [model.drop]])
def test_a_layer_is_not_taken_for_the_output(layer):
    model = TinyViT()
    with pytest.raises(TypeError, match="a layer was given"):
        MHE(model, layer(model))


@pytest.mark.parametrize(("shape", "axes"), [((2, 16, 16, 1), "BHWC"), ((2, 50, 6), "BTC")])
def test_other_layouts_are_offered(shape, axes):
    with pytest.raises(ValueError, match=f'input_axes="{axes}"'):
        MHE(nn.Flatten()).attribute(torch.ones(shape))


def test_weights_made_in_inference_mode_are_refused_untouched_and_a_copy_works():
    with torch.inference_mode():
        model = TinyViT()
    before = snapshot(model)
    with pytest.raises(ValueError, match="inference_mode"):
        CoIBA(model).attribute(images())
    assert snapshot(model) == before
    found, expected = (
        CoIBA(one).attribute(images(), n_updates=1, seed=0)
        for one in (copy.deepcopy(model), TinyViT())
    )
    assert_close(found, expected)


@pytest.mark.parametrize("kind", [MHE, CoIBA])
def test_the_constructor_of_integrated_gradients_is_taken(kind):
    with pytest.warns(UserWarning, match="ignores multiply_by_inputs"):
        kind(TinyViT(), multiply_by_inputs=True)


def test_coiba_sends_groups_to_mhe():
    with pytest.raises(TypeError, match="MHEPro take groups"):
        CoIBA(TinyViT()).attribute(images(), feature_mask=torch.zeros(16, 16))


@pytest.mark.parametrize(
    "text", ["Invalid buffer size: 9 GB", "not enough memory: you", "CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_every_platform_has_its_words_for_a_full_memory(text):
    assert is_out_of_memory(RuntimeError(text))


def test_a_pass_with_gradients_is_smaller_on_an_accelerator():
    photo = torch.empty(1, 3, 224, 224, device="meta")
    assert [default_rows_per_pass(photo, gradients=flag) for flag in (False, True)] == [128, 32]
