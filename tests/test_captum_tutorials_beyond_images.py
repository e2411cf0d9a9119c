"""The calls of Captum's other tutorials, with a planted cause. Only the constructor's line differs.

Each test runs with Captum's own method too, which shows that the call is in the tutorial's form.
"""

import pytest
import torch
from captum import attr
from captum.attr import visualization as viz
from matplotlib import pyplot
from texts import (
    BAD,
    GOOD,
    PAD,
    Associations,
    Linear,
    Sentiment,
    Words,
    padded,
    reference,
    sentence,
    tiny_bert,
)
from torch import nn
from toys import may_warn

from captum_mhe import MHE, LayerMHE, LLMAttribution

pytestmark = [
    pytest.mark.parametrize("ours", [False, True], ids=["captum", "ours"]),
    may_warn("(Layer)?MHE (has no convergence|ignores IntegratedGradients')"),
]


def extremes(values):
    return int(values.argmax()), int(values.argmin())


def test_titanic(ours):
    weights = torch.tensor([0.1, 0, 0, 0.2, 3, -2, 0, 0.1, 0, 0.2, 0, 0.1])
    net = nn.Sequential(nn.Linear(12, 2), nn.Softmax(1)).eval()
    net[0].weight.data = torch.stack([-weights, weights]) / 2
    rows = (torch.rand(7, 12) + 0.5).requires_grad_()

    ig = MHE(net, signed=True) if ours else attr.IntegratedGradients(net)
    attribution, delta = ig.attribute(rows, target=1, return_convergence_delta=True)
    assert delta.shape == (7,)
    assert extremes(attribution.detach().numpy().mean(0)) == (4, 5)


def test_house_prices(ours):
    model = Linear([0.0, 0.3, 9, 0, 0.2, 0, -6, 0.1], bias=25)
    rows = torch.rand(5, 8) + 0.5

    ig = MHE(model, "value", signed=True) if ours else attr.IntegratedGradients(model)
    assert extremes(ig.attribute(rows, n_steps=50).sum(0)) == (2, 6)
    assert extremes(attr.NoiseTunnel(ig).attribute(rows, stdevs=0.1).sum(0)) == (2, 6)


@pytest.mark.parametrize("is_negative", [False, True])
def test_imdb(ours, is_negative):
    model = Sentiment(two_columns=False)
    ids = padded(sentence(12), sentence(16))[:1]
    if is_negative:
        # The tutorial's signs are those of the model's one column, whatever it predicts.
        ids[0, 11] = BAD
    references = attr.TokenReferenceBase(PAD).generate_reference(16, device=ids.device)[None]

    kind, options = (LayerMHE, {"signed": True}) if ours else (attr.LayerIntegratedGradients, {})
    lig = kind(model, model.embedding, **options)
    attribution, delta = lig.attribute(ids, references, n_steps=50, return_convergence_delta=True)
    assert attribution.shape == (1, 16, 4)
    scores = attribution.sum(dim=2).squeeze(0)
    scores = (scores / torch.norm(scores)).cpu().detach().numpy()
    assert [ids[0, place] for place in extremes(scores)] == [GOOD, BAD]
    assert not scores[12:].any()

    words = [f"w{each}" for each in ids[0].tolist()]
    record = viz.VisualizationDataRecord(
        scores, 0.7, "pos", "pos", "pos", scores.sum(), words, delta
    )
    assert viz.visualize_text([record]).data.count("<mark") == 16


def squad_model():
    """Return a BERT whose start logits are raised by the word GOOD, and the tutorial's function."""
    model = tiny_bert("BertForQuestionAnswering")
    model.qa_outputs.weight.data *= 0.02
    seen = {}
    model.bert.encoder.register_forward_pre_hook(lambda _, args: seen.update(tokens=args[0]))
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight[:, 0] = 0
        model.bert.embeddings.word_embeddings.weight[GOOD, 0] = 20

    def forward(inputs, token_type_ids=None, position_ids=None, attention_mask=None, position=0):
        output = model(
            inputs,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
            attention_mask=attention_mask,
        )
        logits = (output.start_logits, output.end_logits)[position]
        return (logits + 2 * seen["tokens"][..., 0]).max(1).values

    return model, forward


def test_squad(ours):
    model, forward = squad_model()
    ids = sentence(14)
    types = (torch.arange(14) > 5).long()[None]
    positions = torch.arange(14)[None]
    attention = torch.ones_like(ids)
    embeddings = model.bert.embeddings

    kind, options = (LayerMHE, {"signed": True}) if ours else (attr.LayerIntegratedGradients, {})
    attribution, _ = kind(forward, embeddings, **options).attribute(
        inputs=ids,
        baselines=reference(ids),
        additional_forward_args=(types, positions, attention, 0),
        return_convergence_delta=True,
    )
    assert attribution.sum(dim=-1).squeeze(0).argmax() == 2

    layers = [
        embeddings.word_embeddings,
        embeddings.token_type_embeddings,
        embeddings.position_embeddings,
    ]
    with pytest.warns() if not ours else torch.no_grad():
        lig = kind(forward, layers, **options)
    of_words, of_types, of_positions = lig.attribute(
        inputs=(ids, types, positions),
        baselines=(reference(ids), torch.zeros_like(types), torch.zeros_like(positions)),
        additional_forward_args=(attention, 0),
    )
    assert of_words.sum(-1).argmax() == 2
    assert not of_types[0, :6].any()
    assert of_positions.sum(-1).abs().max() < of_words.sum(-1).max()


def test_lime_for_text(ours):
    model = Sentiment()
    ids = sentence(12)
    lime = MHE(model, signed=True) if ours else attr.Lime(model)
    attribution = lime.attribute(ids, baselines=PAD, target=1, n_samples=200)
    assert extremes(attribution[0]) == (2, 10)


class Questions(nn.Module):
    """Answer 1 rises by 1.5 with the top left quarter of the image, and with the question."""

    def __init__(self):
        super().__init__()
        self.image_input = nn.Identity()
        self.text = Sentiment()
        self.eval()

    def forward(self, image, question, length):
        assert len(length) == len(image)
        seen = 1.5 * self.image_input(image)[..., :8, :8].mean((1, 2, 3))
        read = self.text.from_embeddings if question.is_floating_point() else self.text
        return read(question) + torch.stack([torch.zeros_like(seen), seen], 1)


@pytest.mark.parametrize("through_layers", [False, True])
def test_vqa(ours, through_layers):
    model = Questions()
    image = torch.ones(1, 3, 16, 16)
    ids = sentence(8)
    options = {"signed": True} if ours else {}
    if through_layers:
        kind = LayerMHE if ours else attr.LayerIntegratedGradients
        with pytest.warns() if not ours else torch.no_grad():
            ig = kind(model, [model.image_input, model.text.embedding], **options)
        question, no_question = ids, torch.zeros_like(ids)
    else:
        kind = MHE if ours else attr.IntegratedGradients
        ig = kind(model, **options, **({"input_axes": (None, "BTC")} if ours else {}))
        question, no_question = model.text.embedding(torch.stack([ids, torch.zeros_like(ids)]))

    of_image, of_question = ig.attribute(
        inputs=(image, question),
        baselines=(image * 0.0, no_question),
        target=torch.tensor(1),
        additional_forward_args=torch.tensor([8]),
        n_steps=30,
    )
    of_words = of_question.sum(2)[0]
    assert extremes(of_words) == (2, 6)
    # The tutorial compares the two sums.
    assert (of_image.sum() / of_words.max()).item() == pytest.approx(1.5 / 3, abs=1e-3)
    assert of_image[..., 8:, :].abs().max() < 1e-6


def test_dlrm(ours):
    def clicks(dense, sparse):
        return (2 * dense[:, 1:2] - sparse[:, 20:21] - 0.5).sigmoid()

    tables = (torch.rand(4, 13) + 1, torch.rand(4, 32) + 1)
    ig = MHE(clicks, "probabilities", signed=True) if ours else attr.IntegratedGradients(clicks)
    of_dense, of_sparse = ig.attribute(tables, n_steps=10)
    assert (of_dense.argmax(1) == 1).all()
    assert (of_sparse.argmin(1) == 20).all()
    expected_ratios = -tables[1][:, 20] / (2 * tables[0][:, 1])
    torch.testing.assert_close(of_sparse[:, 20] / of_dense[:, 1], expected_ratios)


def test_segmentation(ours):
    predicted = torch.zeros(1, 1, 12, 12, dtype=torch.long)
    predicted[..., :4, :] = 6
    predicted[..., 8:, :] = 2

    def summed_logits(images):
        # Class 6 gains from its own pixels, and loses from those of class 2.
        logits = images.mean(1, keepdim=True).repeat(1, 7, 1, 1)
        logits[:, 6] -= 0.5 * images[..., 8:, :].mean((1, 2, 3))[:, None, None]
        selected = torch.zeros_like(logits[:1]).scatter_(1, predicted, 1)
        return (logits * selected).sum(dim=(2, 3))

    ablation = (
        MHE(summed_logits, "value", signed=True) if ours else attr.FeatureAblation(summed_logits)
    )
    attribution = ablation.attribute(
        torch.ones(1, 3, 12, 12), feature_mask=predicted, perturbations_per_eval=2, target=6
    )
    by_class = attribution[0, 0, [0, 5, 11], 0]
    assert (by_class / by_class[0]).tolist() == pytest.approx([1, 0, -0.5])


@pytest.mark.parametrize("form", ["tokens", "template", "random baselines"])
def test_llama(ours, form):
    model, tokenizer = Associations(), Words()
    template = "{} lives in {} and is a {}"
    values = ["Anna", "Paris", "cook"]
    if form == "tokens":
        prompt = attr.TextTokenInput(template.format(*values), tokenizer)
    elif form == "template":
        prompt = attr.TextTemplateInput(template, values, baselines=["Bo", "Rome", "judge"])
    else:
        choices = attr.ProductBaselines([["Bo", "?"], ["Rome", "?"], ["judge", "?"]])
        prompt = attr.TextTemplateInput(template, values, baselines=choices)

    kind, method = (LLMAttribution, MHE) if ours else (attr.LLMAttribution, attr.FeatureAblation)
    result = kind(method(model), tokenizer).attribute(
        prompt, target="French food", num_trials=2, use_cached_outputs=False
    )
    causes = [result.input_tokens[part].strip() for part in result.token_attr.argmax(1)]
    assert causes == ["Paris", "cook"]
    torch.testing.assert_close(result.seq_attr, result.token_attr.sum(0), atol=0.1, rtol=0)
    for figure, axis in (result.plot_token_attr(), result.plot_seq_attr()):
        assert axis.has_data()
        pyplot.close(figure)
