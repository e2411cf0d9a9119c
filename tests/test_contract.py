"""The rules that every explainer keeps, against Captum's real wrappers."""

import gc
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from captum.attr import LayerAttribution, NoiseTunnel, PerturbationAttribution, visualization
from captum.metrics import infidelity, sensitivity_max
from matplotlib import pyplot
from torch.testing import assert_close
from toys import TinyViT, Wrapped, caught, count, images, may_warn, snapshot
from warned import ORDER_IGNORED, TRAINING_MODE, WEAK_EVIDENCE

from captum_coiba import IBA, CoIBA
from captum_coiba import baselines as rivals
from captum_faithful import cam
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE, Sobol

MASKS = {"n_samples": 96, "grid_size": 4}
NOISE = {"n_updates": 3}
CASES = {
    "mhe": (MHE, MASKS),
    "mhe-paper": (MHE, {**MASKS, "preset": "paper", "epsilon": 0.5}),
    "mhe-e": (MHEe, MASKS),
    "mhe-e-paper": (MHEe, {**MASKS, "preset": "paper"}),
    "mhe-pro": (MHEPro, MASKS),
    "mhe-pro-paper": (MHEPro, {**MASKS, "preset": "paper", "epsilon": 0.5}),
    "rise": (RISE, MASKS),
    "sobol": (Sobol, {"n_designs": 4, "grid_size": 4}),
    "coiba": (CoIBA, NOISE),
    "coiba-paper": (CoIBA, {**NOISE, "preset": "paper", "n_noise_samples": 3}),
    "iba": (IBA, NOISE),
    "rollout": (rivals.AttentionRollout, {}),
    "generic": (rivals.GenericAttention, {}),
    "chefer-lrp": (rivals.CheferLRP, {}),
    "beyond": (rivals.BeyondIntuition, {"n_points": 5}),
    "beyond-token": (rivals.BeyondIntuition, {"n_points": 5, "form": "token"}),
    "iia": (rivals.IIA, {"n_points": 2}),
    "vit-cx": (rivals.ViTCX, {}),
    "legrad": (rivals.LeGrad, {}),
    "fullgrad+": (rivals.FullGradPlus, {}),
    # Signed, since on a random model the ReLU often leaves nothing.
    **{name: (getattr(cam, name), {"signed": True}) for name in cam.__all__},
}
IGNORE_THE_CLASS = (rivals.AttentionRollout, cam.EigenCAM, cam.KPCACAM)


class Case:
    def __init__(self, kind, options):
        self.kind, self.options = kind, options

    def bound(self, model=None, **construction):
        explainer = self.kind(TinyViT() if model is None else model, **construction)
        return partial(explainer.attribute, **self.options, seed=0)


@pytest.fixture(params=CASES)
def case(request):
    return Case(*CASES[request.param])


@pytest.fixture(params=["mhe", "rise", "coiba", "vit-cx"])
def family(request):
    """One of each family, for what their members do with the same code."""
    return Case(*CASES[request.param])


def differ(one, other):
    return not torch.allclose(one, other, rtol=1e-5, atol=1e-9)


def test_is_a_captum_class(case):
    explainer = case.kind(TinyViT())
    assert isinstance(explainer, PerturbationAttribution | LayerAttribution)
    assert " " not in explainer.get_name()
    assert not explainer.multiplies_by_inputs
    assert not explainer.has_convergence_delta()
    with pytest.raises(NotImplementedError):
        explainer.attribute_future(images())


def test_the_constructor_says_where_an_option_of_attribute_belongs(case):
    with pytest.raises(TypeError, match=rf"{case.kind.__name__}\(.*'target'. Pass it to attribute"):
        case.kind(TinyViT(), target=1)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_result_is_a_plain_tensor_and_a_tuple_for_a_tuple(case):
    x = images().contiguous(memory_format=torch.channels_last).requires_grad_()
    attribute = case.bound()
    result = attribute(x)
    assert result.shape == x.shape
    assert result.is_contiguous()
    assert not result.requires_grad
    assert result.isfinite().all()
    assert result.std() > 0
    (again,) = attribute((x,), baselines=(0,))
    assert torch.equal(again, attribute(x, baselines=0))
    if case.kind in (MHE, MHEe, MHEPro):
        assert (result.min(), result.max()) == (0, 1)
        assert torch.equal(result[:, 0], result[:, 2])


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_noise_tunnel_without_noise_changes_nothing(case):
    x, explainer = images(dtype=torch.float64), case.kind(TinyViT().double())
    options = {
        **case.options,
        "seed": 0,
        "target": [1, 2],
        "additional_forward_args": torch.ones(2),
    }
    smoothed = NoiseTunnel(explainer).attribute(x, nt_samples=2, stdevs=0.0, **options)
    assert_close(smoothed, explainer.attribute(x, **options))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_captums_metrics_and_visualisation_take_it(case):
    model, x = TinyViT().double(), images(dtype=torch.float64)
    attribute = case.bound(model)
    result = attribute(x, target=1)

    def perturb(inputs):
        noise = 0.1 * torch.randn_like(inputs)
        return noise, inputs - noise

    assert (infidelity(model, perturb, x, result, target=1, normalize=True) > 0).all()
    still = sensitivity_max(attribute, x, perturb_radius=0.0, n_perturb_samples=2, target=1)
    assert still.max() < 1e-8
    figure, axis = visualization.visualize_image_attr(
        result[0].permute(1, 2, 0).numpy(), use_pyplot=False
    )
    assert np.ptp(axis.images[0].get_array()) > 0.1
    pyplot.close(figure)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_a_seeded_map_ignores_batch_mates_and_chunk_sizes(case):
    x, attribute = images(3, dtype=torch.float64), case.bound(TinyViT().double())
    state = torch.get_rng_state()
    together = attribute(x)
    assert_close(attribute(x[1:2], internal_batch_size=5), together[1:2])
    assert torch.equal(torch.get_rng_state(), state)
    assert differ(together[0], together[1])


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_without_a_seed_torch_governs(family):
    def run(seed):
        torch.manual_seed(seed)
        return family.bound()(images(), seed=None)

    assert torch.equal(run(1), run(1))
    assert differ(run(1), run(2))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_internal_batch_size_caps_every_pass(case):
    model = Wrapped(TinyViT())
    case.bound(model)(images(4), internal_batch_size=3)
    assert max(model.batches) in (2, 3)  # some take one image at a time, once two are examined


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(
    "target",
    [-3, (1,), np.int64(1), torch.tensor([[1]]), [1, -3], [(1,), (1,)], np.array([1, 1])],
    ids=repr,
)
def test_target_forms(family, target):
    attribute = family.bound()
    assert torch.equal(attribute(images(), target=target), attribute(images(), target=1))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_targets_are_per_example_and_default_to_the_prediction(case):
    model, x = TinyViT().double(), images(dtype=torch.float64)
    attribute = case.bound(model)
    assert torch.equal(attribute(x), attribute(x, target=model(x).argmax(1)))
    mixed = attribute(x, target=torch.tensor([0, 3]))
    assert_close(mixed[1:], attribute(x[1:], target=3))
    assert differ(mixed[1:], attribute(x[1:], target=0)) != (case.kind in IGNORE_THE_CLASS)


@may_warn(ORDER_IGNORED)
@pytest.mark.parametrize(
    ("target", "words"),
    [
        (4, "out of range"),
        (True, "integer"),
        (1.0, "integer"),
        ([1], "2 examples"),
        ((0, 1), "list"),
    ],
)
def test_bad_targets(family, target, words):
    with pytest.raises((TypeError, ValueError), match=words):
        family.bound()(images(), target=target)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_additional_arguments_follow_their_example(case):
    x, attribute = images(dtype=torch.float64), case.bound(TinyViT().double())
    both = attribute(x, None, 1, torch.tensor([1.0, -1.0]))
    assert_close(both[1:], attribute(x[1:], None, 1, (-1.0,)))
    if case.kind not in (Sobol, *IGNORE_THE_CLASS):  # Sobol's indices ignore the sign
        assert differ(both[1:], attribute(x[1:], target=1))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(
    ("after", "output"),
    [
        (lambda z: {"logits": z}, "auto"),
        (lambda z: SimpleNamespace(logits=z), "auto"),
        (lambda z: (z, z.sum()), "auto"),
        (lambda z: z[..., None, None], "logits"),
        (lambda z: z.log_softmax(1), "auto"),
        (lambda z: z.softmax(1), "auto"),
        (lambda z: z.softmax(1), "probabilities"),
        (lambda z: {"scores": z}, lambda out: out["scores"].softmax(1)),
    ],
)
def test_outputs_that_mean_the_same_give_the_same_map(family, after, output):
    model, x = TinyViT().double(), images(dtype=torch.float64)
    assert_close(family.bound(Wrapped(model, after), output=output)(x), family.bound(model)(x))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(
    ("after", "output"),
    [
        (lambda z: z[:, :1], "auto"),
        (lambda z: z[:, 0], "auto"),
        (lambda z: z[:, 0].squeeze(), "sigmoid"),
        (lambda z: z[:, 0].sigmoid(), "probabilities"),
    ],
)
def test_one_logit_is_two_classes(family, after, output):
    model, x = TinyViT().double(), images(dtype=torch.float64)
    two = Wrapped(model, lambda z: torch.stack([0 * z[:, 0], z[:, 0]], dim=1))
    options = {"target": [0, 1], **({"epsilon": 9} if family.kind is MHE else {})}
    one = family.bound(Wrapped(model, after), output=output)(x, **options)
    if family.kind is MHE:
        options["distance"] = "l4" if output == "auto" else "target"
    assert_close(one, family.bound(two)(x, **options))


@may_warn(ORDER_IGNORED)
@pytest.mark.parametrize(
    ("after", "words"),
    [
        (lambda z: {"a": z, "b": z}, r"lambda x: model\(x\)\['a'\]"),
        (lambda z: z[..., None, None].expand(-1, -1, 4, 4), "segmentation"),
        (lambda z: SimpleNamespace(last_hidden_state=z), "classifier head"),
        (lambda z: z * torch.nan, "NaN"),
        (lambda z: z.argmax(1), "not labels"),
    ],
)
def test_unusable_outputs(family, after, words):
    with pytest.raises((TypeError, ValueError), match=words):
        family.bound(Wrapped(TinyViT(), after))(images())


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_a_sigmoid_that_nobody_has_named_is_refused(family):
    with pytest.raises(ValueError, match="output='probabilities'"):
        family.bound(Wrapped(TinyViT(), torch.sigmoid))(images())


def test_a_constant_model_warns_once_and_gives_zeros(case):
    with caught() as texts:
        result = case.bound(Wrapped(TinyViT(), lambda z: 0 * z + torch.arange(4.0)))(images(3))
    assert count(texts, "no signal") == 1
    assert not result.any()


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_a_target_logit_of_minus_200_still_gives_a_map(case):
    model = Wrapped(TinyViT(), lambda z: z - 200 * torch.eye(4)[0])
    result = case.bound(model)(images(), target=0)
    assert result.isfinite().all()
    assert (result.flatten(1).std(1) > 0).all()


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_keywords_of_other_methods(case):
    attribute = case.bound()
    with pytest.warns(UserWarning, match="ignores IntegratedGradients' n_steps and method"):
        result = attribute(images(), n_steps=5, method="x", return_convergence_delta=False)
    assert torch.equal(result, attribute(images()))
    with pytest.warns(UserWarning, match="no convergence delta"):
        again, delta = attribute(images(), return_convergence_delta=True)
    assert torch.equal(again, result)
    assert delta.isnan().tolist() == [True, True]
    with pytest.raises(ValueError, match="no convergence delta"):
        NoiseTunnel(case.kind(TinyViT())).attribute(images(), return_convergence_delta=True)
    with pytest.raises(TypeError, match=r"equivalent is (grid_size|layer)"):
        attribute(images(), sliding_window_shapes=(3, 4, 4))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ((images(), "a caption"), "additional_forward_args"),
        (images()[0], "unsqueeze"),
        (images().to(torch.uint8), "floating point"),
        (images().numpy(), "must be a tensor"),
        (images() * torch.inf, "infinite"),
        (images()[:0], "non-empty"),
    ],
)
def test_bad_inputs(family, inputs, words):
    with pytest.raises((TypeError, ValueError), match=words):
        family.bound()(inputs)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize("shape", [(1, 1, 28, 28), (2, 4, 17, 45)])
def test_any_channels_and_aspect_ratio(case, shape):
    result = case.bound(TinyViT(channels=shape[1]))(images(shape[0], shape[1:]))
    assert result.shape == shape
    assert (result.flatten(1).std(1) > 0).all()


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_nearly_the_float32_map(family, dtype):
    x = images(dtype=dtype)
    explainer = family.kind(TinyViT().to(dtype))
    half = explainer.attribute(x, **family.options, seed=0)
    full = family.bound()(x.float())
    assert half.numpy().dtype == np.float32
    assert torch.corrcoef(torch.stack([half.flatten(), full.flatten()]))[0, 1] > 0.6
    assert NoiseTunnel(explainer).attribute(x, nt_samples=1, **family.options).std() > 0


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_modes(case, mode):
    model = TinyViT()
    attribute = case.bound(model)
    with mode():
        inside = attribute(images(), None, torch.tensor([0, 1]), torch.tensor(2.0))
    assert torch.equal(inside, case.bound(model)(images(), None, [0, 1], 2.0))
    assert torch.equal(inside, attribute(images(), None, [0, 1], 2.0))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize("closure", [False, True])
def test_the_model_is_left_as_found(case, closure):
    model, x = TinyViT(), images()
    expected = case.bound(model)(x)
    model.train()
    model.blocks[0].eval()
    model.head.weight.grad = torch.ones_like(model.head.weight)
    model.embed.requires_grad_(False)
    before, ensemble = snapshot(model), {"only": model}
    with caught() as texts:
        result = case.bound((lambda x: ensemble["only"](x)) if closure else model)(x)
    assert count(texts, "training mode") == 1
    assert snapshot(model) == before
    assert torch.equal(result, expected)


@may_warn(TRAINING_MODE)
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [1, 3, 7])
def test_the_model_is_left_as_found_after_an_error(family, error, failing_call):
    def fail(output):
        if len(model.batches) >= failing_call:
            raise error("on purpose")
        return output

    model = Wrapped(TinyViT(), fail).train()
    before = snapshot(model)
    with pytest.raises(error, match="on purpose"):
        family.bound(model)(images(), internal_batch_size=16)
    assert snapshot(model) == before


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_nothing_keeps_an_explainer_alive(case):
    model = TinyViT()
    explainer = case.kind(model)
    explainer.attribute(images(), **case.options)
    reference = weakref.ref(explainer)
    del explainer
    gc.collect()
    assert reference() is None


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_the_callers_tensors_survive_a_model_that_works_in_place(case):
    model, x, baselines = TinyViT(), images(), torch.zeros(2, 3, 16, 16)
    result = case.bound(lambda x: model(x.mul_(2).add_(1)))(x, baselines)
    assert torch.equal(x, images())
    assert not baselines.any()
    assert torch.equal(result, case.bound(lambda x: model(x * 2 + 1))(x, baselines))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_a_shared_matrix_is_never_tiled_into_more_classes(family):
    model, text = TinyViT(), torch.randn(5, 4)

    def clip(x, text):
        return model(x) @ text.T

    expected = family.bound(lambda x: clip(x, text))(images())
    assert torch.equal(family.bound(clip)(images(), additional_forward_args=text), expected)
    # With as many prompts as images it looks per-example, even in chunks that are all alike.
    with pytest.raises(ValueError, match="close over it"):
        family.bound(clip)(images(4), additional_forward_args=text[:4], internal_batch_size=2)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_progress_goes_to_stderr(family, capsys):
    family.bound()(images(), show_progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_an_accelerator_with_a_cpu_target(case):
    device = torch.accelerator.current_accelerator()
    x = images().to(device)
    result = case.bound(TinyViT().to(device))(x, target=torch.tensor([0, 1]), internal_batch_size=5)
    assert result.device == x.device
    assert result.std() > 0
