"""LayerMHE, and the wrapper for language models."""

import pytest
import torch
from captum import attr
from texts import PAD, Associations, Sentiment, Words, reference, sentence
from torch import nn
from torch.testing import assert_close
from toys import may_warn
from warned import TRAINING_MODE

from captum_mhe import MHE, LayerMHE, LLMAttribution, MHEe, MHEPro


@pytest.mark.parametrize("is_detached", [False, True])
def test_gradients_are_used_only_where_they_can_be_trusted(is_detached):
    model, ids = Sentiment(), sentence(20)

    def forward(ids):
        embeddings = model.embedding(ids)
        late = embeddings[:, 10:].detach() if is_detached else embeddings[:, 10:]
        return model.from_embeddings(torch.cat([embeddings[:, :10], late], 1))

    record = LayerMHE(forward, model.embedding).explain(ids, PAD, target=1, seed=0)
    assert record.used_gradients.item() is not is_detached
    assert_close(record.effects.sum(-1), model.word_weights[ids], atol=1e-3, rtol=0)


def test_a_feature_mask_in_the_shape_of_the_ids_joins_tokens():
    model, ids = Sentiment(), sentence(5)
    words = torch.tensor([[0, 1, 2, 2, 3]])
    record = LayerMHE(model, model.embedding).explain(ids, reference(ids), 1, feature_mask=words)
    assert record.effects.sum(-1)[0, 2:4].tolist() == pytest.approx([3 - 2, 3 - 2], abs=1e-4)


@may_warn(TRAINING_MODE)
def test_the_model_is_left_as_found():
    model = Sentiment().train()
    LayerMHE(lambda ids: model(ids), model.embedding).attribute(sentence(20), PAD)
    assert model.embedding.training
    assert model.embedding.weight.requires_grad
    assert model.embedding.weight.grad is None
    assert not model.embedding._forward_hooks


def test_layers_that_cannot_be_blended_are_refused():
    model, ids = Sentiment(), sentence(6)
    passes_ids = nn.Identity().eval()
    cases = {
        "gave 0 tensors": (model, nn.Linear(1, 1).eval()),
        "gave 2 tensors": (lambda ids: model(ids) + model(ids), model.embedding),
        "cannot be blended": (lambda ids: model(passes_ids(ids)), passes_ids),
        "first axis must be the batch": (lambda ids: model(ids.T), model.embedding),
    }
    for words, (forward, layer) in cases.items():
        with pytest.raises(ValueError, match=words):
            LayerMHE(forward, layer).attribute(ids, PAD)
    with pytest.raises(ValueError, match="no default baseline"):
        LayerMHE(model, model.embedding).attribute(ids)
    with pytest.raises(ValueError, match="swaps whole tokens"):
        LayerMHE(model, nn.EmbeddingBag(3, 2))
    with pytest.raises(TypeError, match="layer must be a module"):
        LayerMHE(model, "embedding")


def explain_prompt(method, n_words, target, **options):
    """Return the effects of a prompt's words on each token, and the number of queries."""
    model = Associations()
    words = ["Paris", *["and"] * (n_words - 2), "cook"]
    prompt = attr.TextTemplateInput(" ".join(["{}"] * n_words), words, ["?"] * n_words)
    explainer = LLMAttribution(method(model), Words())
    result = explainer.attribute(prompt, target, forward_in_tokens=False, **options)
    return result.token_attr, model.n_calls


@pytest.mark.parametrize("target", ["French", "French food"])
def test_a_short_prompt_gets_exact_shapley_values_of_the_log_probability(target):
    effects, n_queries = explain_prompt(MHE, 5, target)
    assert_close(effects, explain_prompt(attr.ShapleyValues, 5, target)[0], atol=1e-4, rtol=0)
    assert n_queries == 2**5 + 1


@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
@pytest.mark.parametrize("n_words", [6, 24])
def test_a_long_prompt_takes_fewer_queries_than_shapley_value_sampling(kind, n_words):
    effects, n_queries = explain_prompt(kind, n_words, "French food", seed=0)
    sampled_effects, their_queries = explain_prompt(
        attr.ShapleyValueSampling, n_words, "French food"
    )
    assert_close(effects, sampled_effects, atol=0.3, rtol=0)
    assert n_queries < 0.6 * their_queries


def test_the_wrapper_leaves_the_users_explainer_alone_and_refuses_what_has_no_meaning():
    model = Associations()
    method = MHE(model)
    explainer = LLMAttribution(method, Words())
    prompt = attr.TextTemplateInput("in {} a {}", ["Paris", "cook"])
    explainer.attribute(prompt, "French", use_cached_outputs=False)
    assert (method.forward_func, method.output) == (model, "auto")
    with pytest.raises(TypeError, match="TextTemplateInput"):
        explainer.attribute(prompt, "French", baselines=0)
    with pytest.raises(TypeError, match="needs no layer"):
        LLMAttribution(LayerMHE(model, model), Words())
