"""The model-based metrics on tables, token ids and tuples."""

import pytest
import torch
from texts import PAD, Linear, Sentiment, padded, reference, sentence
from torch.testing import assert_close

import captum_metrics as m

FIVE = [m.dis, m.pnn, m.deletion, m.insertion, m.relevance_gain]
WEIGHTS = torch.tensor([1.0, 4.0, 2.0, 3.0])


def test_the_scores_of_a_table_by_hand():
    arguments = (Linear(WEIGHTS), torch.ones(1, 4), WEIGHTS[None])
    options = {"output": "similarity"}
    # Without the 0 to 4 best columns the value is 10, 6, 3, 1, 0. With them it is 0, 4, 7, 9, 10.
    assert m.deletion(*arguments, steps=4, **options) == pytest.approx((5 + 6 + 3 + 1) / 4)
    assert m.insertion(*arguments, steps=4, **options) == pytest.approx((4 + 7 + 9 + 5) / 4)
    gain = (9 + 7 + 4 - 6 - 3 - 1) / 4
    assert m.relevance_gain(*arguments, steps=4, **options) == pytest.approx(gain)
    # S is the weights over their peak, so the weakest column keeps a quarter.
    assert m.dis(*arguments, **options) == pytest.approx(10 - 30 / 4)


def test_tokens_are_kept_or_hidden_whole():
    model, ids = Sentiment(two_columns=False), sentence(5)
    mask = torch.tensor([[0, 0.4, 1, 0.6, 0.4]])
    hidden_weight = model.word_weights[ids[0, [1, 4]]].sum().abs()
    assert_close(m.dis(model, ids, mask, reference(ids), output="value")[0], hidden_weight)


@pytest.mark.parametrize("metric", FIVE)
def test_a_sentence_scores_the_same_alone_and_in_a_padded_batch(metric):
    model = Sentiment()
    sentences = [sentence(n_tokens, seed=n_tokens) for n_tokens in (6, 40, 11)]

    def score(ids):
        # The padding gets a high attribution, which must not count.
        attributions = model.word_weights[ids].masked_fill(ids == PAD, 9)
        return metric(model, ids, attributions, reference(ids), target=1)

    assert_close(score(padded(*sentences)), torch.cat([score(ids) for ids in sentences]))


@pytest.mark.parametrize("metric", FIVE)
def test_a_tuple_scores_as_the_table_that_it_splits(metric):
    model = Linear(WEIGHTS, bias=-5)
    rows, attributions = torch.rand(2, 3, 4) + 0.5
    whole = metric(model, rows, attributions, target=1)
    split = metric(
        lambda *parts: model(torch.cat(parts, 1)),
        rows.split([1, 3], 1),
        attributions.split([1, 3], 1),
        target=1,
    )
    assert_close(split, whole)


@pytest.mark.parametrize("metric", FIVE)
def test_attributions_of_embeddings_are_summed_for_each_token(metric):
    model, ids = Sentiment(), sentence(9)
    attributions = torch.randn(1, 9, 4)
    assert_close(
        metric(model, ids, attributions, PAD), metric(model, ids, attributions.sum(2), PAD)
    )


def test_with_one_column_signed_attributions_are_of_the_column_and_a_mask_of_the_prediction():
    model, row = Linear([2.0, -1, 0.5]), torch.tensor([[-1.0, 1, 1]])
    for attributions, target in (([[-2, -1, 0.5]], 1), ([[1, 0.5, 0.0]], [0])):
        arguments = (model, row, torch.tensor(attributions))
        assert m.relevance_gain(*arguments) == m.relevance_gain(*arguments, target=target) > 0


def test_what_needs_an_image_says_so():
    arguments = (Linear(WEIGHTS), torch.ones(1, 4), WEIGHTS[None])
    for metric in (m.road, m.sensitivity_n):
        with pytest.raises(ValueError, match="needs one batch of images"):
            metric(*arguments)
    with pytest.raises(ValueError, match="maps of images"):
        m.area(WEIGHTS[None])
    with pytest.raises(ValueError, match="fills must be one of 'baseline', not 'blur'"):
        m.relevance_gain(*arguments, fills="blur")
    with pytest.raises(ValueError, match=r"inputs' shape \(1, 4\)"):
        m.dis(*arguments[:2], torch.ones(1, 3))
