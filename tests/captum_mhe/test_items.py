"""The MHE family on tables, token ids and tuples."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from texts import BAD, CLS, GOOD, PAD, Linear, Sentiment, padded, reference, sentence, tiny_bert
from torch.testing import assert_close
from toys import may_warn
from warned import DISAGREEMENT, WEAK_EVIDENCE

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_faithful.warnings import NoSignalWarning
from captum_mhe import MHE, LayerMHE, MHEe, MHEPro, fit_confidence
from captum_mhe.baselines import RISE

PATHS = {"exact": (6, None), "gradients": (40, True), "values": (40, False)}


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("output", ["value", "logits"])
@pytest.mark.parametrize("path", PATHS)
@given(seed=st.integers(0, 1000))
def test_a_linear_models_effects_are_exact(path, output, seed):
    n_columns, gradients = PATHS[path]
    generator = torch.Generator().manual_seed(seed)
    weights, row, baseline = torch.randn(3, n_columns, generator=generator, dtype=torch.float64)
    explainer = MHE(Linear(weights, bias=0.5), output, signed=True)
    options = {"gradients": gradients, "n_samples": 130, "fit": False, "seed": seed}
    record = explainer.explain(row[None], baseline, **options)
    expected = (weights * (row - baseline))[None]
    assert_close(record.effects, expected, atol=1e-3, rtol=0)
    assert record.effect_error.max() < 1e-3
    assert_close(record.attribution, expected / expected.abs().max(), atol=1e-3, rtol=0)


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("options", [{"preset": "paper"}, {"gradients": False}, {}])
@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
def test_every_method_finds_a_planted_column_and_a_planted_word(kind, options):
    options = {"target": 1, "n_samples": 600, "seed": 0, **options}
    weights = torch.zeros(20).index_fill(0, torch.tensor(7), 5)
    record = kind(Linear(weights, bias=-3)).explain(torch.ones(1, 20), **options)
    assert record.mask.argmax() == 7
    assert_close(record.effects[0], weights, atol=1e-3, rtol=0)
    model, ids = Sentiment(), sentence(20)
    record = kind(model).explain(ids, reference(ids), **options)
    assert record.mask[0, 2] > 0.9
    assert_close(record.effects[0, 1:], model.word_weights[ids[0, 1:]], atol=1e-3, rtol=0)


@pytest.mark.parametrize("join", [torch.maximum, torch.minimum], ids=["either", "both"])
@pytest.mark.parametrize("path", PATHS)
def test_either_suffices_and_both_are_needed_show_both_columns(path, join):
    n_columns, gradients = PATHS[path]

    def model(rows):
        return 8 * join(rows[:, 1:2], rows[:, 4:5]) - 4

    options = {"gradients": None if gradients else gradients, "seed": 0}
    record = MHE(model, "logits").explain(torch.ones(1, n_columns), **options)
    largest, columns = record.signed[0].topk(3)
    assert set(columns[:2].tolist()) == {1, 4}
    assert largest[1] > 0.5
    assert largest[2] < 0.15


def test_the_mask_keeps_opposite_weights_alike_and_the_signed_map_tells_them_apart():
    explainer = MHE(Linear([5.0, -5.0, 0.0]), "value", signed=True)
    row = torch.ones(1, 3)
    assert explainer.attribute(row).tolist() == [[1, -1, 0]]
    assert explainer.attribute(row, signed=False).tolist() == [[1, 1, 0]]


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("output", ["logits", "value"])
@pytest.mark.parametrize("through_layer", [False, True])
def test_a_sentence_gets_the_same_record_alone_and_in_a_padded_batch(through_layer, output):
    bert = tiny_bert().double()

    def forward(ids, attention_mask):
        return bert(ids, attention_mask).logits

    explainer = MHE(forward, output)
    if through_layer:
        explainer = LayerMHE(forward, bert.bert.embeddings, output=output)

    def explain(ids):
        return explainer.explain(ids, reference(ids), 1, ids != PAD, n_samples=100, seed=0)

    sentences = [sentence(n_tokens, seed=n_tokens) for n_tokens in (13, 5, 19)]
    together = explain(padded(*sentences))
    assert together.used_gradients.tolist() == [through_layer, False, through_layer]
    for number, ids in enumerate(sentences):
        alone = explain(ids)
        for field in ("mask", "signed", "effects", "effect_error", "standard_error"):
            values = getattr(together, field)[number]
            assert_close(values[: ids.shape[1]], getattr(alone, field)[0], atol=1e-4, rtol=0)
            assert not values[ids.shape[1] :].any()
            assert not values[0].any()
        assert_close(together.area[number], alone.area[0])


def test_padding_costs_no_query():
    ids = sentence(5)
    long_ids = padded(ids, sentence(300))[:1]
    records = [MHE(Sentiment()).explain(each, reference(each)) for each in (ids, long_ids)]
    assert records[0].n_queries == records[1].n_queries <= 2**4 + 25


def test_the_explained_input_keeps_whole_tokens_and_the_confidence():
    model, ids = Sentiment(), sentence(30)
    record = MHE(model).explain(ids, reference(ids), seed=0)
    assert record.explained_input.equal(torch.where(record.mask >= 0.5, ids, reference(ids)))
    assert {CLS, GOOD, BAD} <= set(record.explained_input[0].tolist())
    assert (record.explained_input == PAD).sum() > 10
    confidence = model(record.explained_input).softmax(1)[0, record.target]
    assert_close(confidence, record.explained_confidence)
    assert (confidence - record.confidence).abs() <= 0.02
    assert metrics.dis(model, ids, record.mask, reference(ids)) <= 0.02


def test_another_methods_map_of_tokens_is_fitted():
    model, ids = Sentiment(), sentence(12)
    weak_map = model.word_weights[ids].abs() ** 4
    assert metrics.dis(model, ids, weak_map, PAD) > 0.1
    assert metrics.dis(model, ids, fit_confidence(model, ids, weak_map, PAD), PAD) <= 0.02


def test_huge_ids_and_half_precision_leave_the_ids_intact():
    ids = torch.tensor([[2**60 + 1, 2**60 + 2, 7]])
    scale = Linear(torch.ones(1)).half()

    def model(tokens, table):
        assert set(tokens.flatten().tolist()) <= {*ids[0].tolist(), 0}
        return scale(table) + 2 * (tokens == 2**60 + 2).any(1, keepdim=True)

    inputs = (ids, torch.ones(1, 1, dtype=torch.half))
    effects = MHE(model, "value").explain(inputs, (0, None)).effects
    assert torch.cat(effects, 1)[0].tolist() == pytest.approx([0, 2, 0, 1], abs=0.01)


def test_a_feature_mask_joins_columns_and_holds_across_tensors():
    seen = []

    def model(first, second):
        seen.append(torch.cat([first, second], 1))
        return seen[-1] @ torch.tensor([1.0, 2, 4, 8, 16])

    inputs = (torch.ones(1, 3), torch.ones(1, 2))
    masks = (torch.tensor([0, 0, 7]), torch.tensor([[7, 3]]))
    first, second = MHE(model, "value").explain(inputs, feature_mask=masks).effects
    assert_close(torch.cat([first, second], 1), torch.tensor([[3.0, 3, 12, 12, 16]]))
    first, second = MHE(model, "value").explain(inputs, feature_mask=(masks[0], None)).effects
    assert_close(torch.cat([first, second], 1), torch.tensor([[3.0, 3, 4, 8, 16]]))


def test_an_image_and_ids_are_explained_in_one_run():
    text = Sentiment(two_columns=False)

    def model(image, ids):
        return text(ids) + image[:, :2, :2].mean((1, 2, 3))[:, None]

    inputs = (torch.ones(1, 16, 16, 3), sentence(6))
    explainer = MHE(model, "value", input_axes=("BHWC", None))
    record = explainer.explain(inputs, (None, PAD), seed=0)
    of_image, of_ids = record.effects
    assert_close(of_ids, text.word_weights[inputs[1]], atol=1e-3, rtol=0)
    assert of_image[:, :2, :2].sum() == pytest.approx(1, abs=1e-3)
    assert of_image.abs().sum() == pytest.approx(1, abs=1e-2)
    options = {"output": "value", "input_axes": ("BHWC", None)}
    dis = metrics.dis(model, inputs, record.mask, (None, PAD), **options)
    assert_close(dis, (record.confidence - record.explained_confidence).abs())


def test_a_few_causes_are_found_among_more_columns_than_queries():
    weights = torch.zeros(2000).index_copy(0, torch.tensor([5, 900]), torch.tensor([2.0, -1.0]))
    explainer = MHE(Linear(weights), "value", signed=True)
    signed = explainer.attribute(torch.ones(1, 2000), gradients=False, seed=0)
    assert_close(signed[0], weights / 2, atol=0.02, rtol=0)


def test_too_few_queries_for_many_causes_are_warned_of():
    explainer = MHE(Linear(torch.randn(600)), "value", signed=True)
    with pytest.warns(match=DISAGREEMENT):
        explainer.attribute(torch.ones(1, 600), gradients=False, n_samples=150, seed=0)


@pytest.mark.parametrize("gradients", [True, False])
def test_the_effects_standard_error_is_about_their_spread_between_seeds(gradients):
    weights = torch.randn(24, 8)

    def model(rows):
        return (rows @ weights / 2).tanh().sum(1)

    explainer = MHE(model, "value")
    records = [
        explainer.explain(torch.ones(1, 24), gradients=gradients, fit=False, seed=seed)
        for seed in range(8)
    ]
    spread = torch.cat([record.effects for record in records]).std(0).mean()
    error = torch.cat([record.effect_error for record in records]).mean()
    assert 1 / 2 < error / spread < 2


def test_a_long_text_goes_through_the_model_a_few_rows_at_a_time():
    model, n_rows = Sentiment(), []
    model.register_forward_pre_hook(lambda _, args: n_rows.append(len(args[0])))
    ids = sentence(512)
    signed = LayerMHE(model, model.embedding, signed=True).attribute(ids, PAD, target=1).sum(-1)
    assert_close(signed, model.word_weights[ids] / 3, atol=1e-3, rtol=0)
    n_rows.clear()
    assert MHE(model, signed=True).attribute(ids, PAD, target=1, seed=0).argmax() == 2
    assert max(n_rows) == 3


def test_a_forests_certainty_is_refused_and_its_probability_is_explained_as_a_value():
    def forest(rows):
        votes = (rows[:, :2] > 0.5).float() @ torch.tensor([0.9, 0.1])
        return torch.stack([1 - votes, votes], 1)

    with pytest.raises(ValueError, match=r"exactly 0 or 1.*output='value'"):
        MHE(forest, signed=True).attribute(torch.ones(1, 3))
    record = MHE(forest, "value").explain(torch.ones(1, 3), target=1)
    assert_close(record.effects, torch.tensor([[0.9, 0.1, 0]]))


def test_effects_that_cancel_and_a_table_that_is_needed_whole_raise_no_warning():
    record = MHE(Linear([5.0, -5.0, 0.0]), signed=True).explain(torch.ones(1, 3))
    assert_close(record.effects, torch.tensor([[5.0, -5, 0]]))
    record = MHE(Linear(torch.rand(100)), "value").explain(torch.ones(1, 100), seed=0)
    assert_close(record.explained_confidence, record.confidence, atol=0, rtol=0.021)


def test_too_many_columns_are_refused_before_the_model_runs():
    with pytest.raises(ValueError, match=r"2049 .* feature_mask"):
        MHE(lambda _: 1 / 0).attribute(torch.ones(1, 2049))


def test_an_example_that_equals_its_baseline_gets_zeros_and_a_warning():
    rows = torch.tensor([[0.0, 0], [0, 1]])
    with pytest.warns(NoSignalWarning):
        signed = MHE(Linear([1.0, 2.0]), "value", signed=True).attribute(rows)
    assert signed.tolist() == [[0, 0], [0, 1]]


TABLE = torch.ones(2, 3)
IDS = torch.ones(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        (IDS, {}, "no default baseline"),
        (IDS, {"baselines": 0.5}, "must be ids too"),
        (IDS, {"baselines": 0, "gradients": True}, "LayerMHE"),
        ((TABLE, IDS), {}, r"inputs\[1\] holds integers"),
        ((TABLE, IDS), {"baselines": 0}, "an entry for each of the 2"),
        ((TABLE, TABLE[:1]), {}, "same examples"),
        ((TABLE, "text"), {}, "additional_forward_args"),
        ((TABLE, torch.ones(2, 5, 4)), {}, "input_axes"),
        (TABLE, {"baselines": torch.zeros(2)}, "do not fit"),
        (TABLE / 0, {}, "Fill in what is missing"),
        (TABLE, {"grid_size": 2}, "feature_mask"),
        (TABLE, {"feature_mask": torch.arange(4)}, "does not broadcast"),
        (torch.eye(3), {"preset": "paper"}, "fewer than two"),
        (TABLE[:0], {}, "non-empty"),
    ],
)
def test_bad_inputs_are_refused_with_the_remedy(inputs, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        MHE(lambda rows, *_: 5 * rows.float()).attribute(inputs, **options)


@pytest.mark.parametrize("kind", [CoIBA, RISE])
@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        (TABLE, r"MHE\(model, signed=True\).attribute\(rows\)"),
        (IDS, r"MHE\(model\).attribute\(ids, baselines=pad_id\).*LayerMHE"),
        ((TABLE, TABLE), r"MHE\(model\).attribute\(\(first, second\)"),
    ],
)
def test_a_method_for_images_names_the_mhe_call(kind, inputs, call):
    with pytest.raises(ValueError, match=call):
        kind(Sentiment()).attribute(inputs)


def test_a_table_is_drawn_as_bars_in_the_order_of_their_size():
    record = MHE(Linear([1.0, -3.0, 2.0]), "value").explain(torch.tensor([[2.0, 1, 2]]))
    figure = record.plot(names=["age", "$price$", "rooms"])
    axis = figure.axes[0]
    labels = [label.get_text() for label in axis.get_yticklabels()]
    assert labels == ["rooms = 2", "$price$ = 1", "age = 2"]
    assert [bar.get_width() for bar in axis.patches] == pytest.approx([4, -3, 2])
    with pytest.raises(ValueError, match="3 names"):
        record.plot(names=["age"])
    pyplot.close(figure)


@pytest.mark.parametrize("through_layer", [False, True])
def test_a_text_is_drawn_as_coloured_words_without_its_padding(through_layer):
    model, ids = Sentiment(), padded(sentence(5), sentence(8))[:1]
    explainer = LayerMHE(model, model.embedding) if through_layer else MHE(model)
    words = ["[CLS]", "a", "good", "bad", r"$\frac$", *["[PAD]"] * 3]
    figure = explainer.explain(ids, reference(ids), target=1).plot(names=words)
    figure.canvas.draw()
    texts = figure.axes[0].texts
    colours = {text.get_text(): text.get_bbox_patch().get_facecolor() for text in texts}
    assert list(colours) == words[:5]
    redness = {word: red - blue for word, (red, _, blue, _) in colours.items()}
    assert redness["good"] > 0.2
    assert redness["bad"] < -0.2
    pyplot.close(figure)
