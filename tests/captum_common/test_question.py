"""`Question`, and the readings that it gives."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images

from captum_common.arguments import Call
from captum_common.model_state import models_behind
from captum_common.question import Question
from captum_common.warnings import NoSignalWarning

X = images(3, dtype=torch.float64)
model = TinyViT()  # a global that the functions below do not use


def test_a_reading_is_the_softmax_of_its_target():
    network = TinyViT().double()
    clean, halved = network(X).detach(), network(X / 2).detach()
    with Question(network, Call(X, target=[0, 1, 3], internal_batch_size=2)) as question:
        question.read_clean()
        reading = question.read_altered(lambda rows: X[rows] / 2, question.batch.examples)
    own = question.batch.examples, torch.tensor([0, 1, 3])
    assert_close(reading.value, halved.softmax(1)[own])
    assert_close(reading.log_weight, halved.log_softmax(1)[own])
    assert_close(reading.drop(reading), (reading.value > 0.5).double() - reading.value)
    assert_close(reading.native, halved[own])
    assert_close(reading.distance, (halved.softmax(1) - clean.softmax(1)).norm(4, dim=1))
    assert torch.equal(reading.predicted, halved.argmax(1) == own[1])


def test_parts_keep_their_own_targets_arguments_counts_and_warnings():
    network, scales = Wrapped(TinyViT().double()), torch.tensor([1.0, 2.0, 3.0])

    def work():
        with Question(network, Call(X, None, [0, 1, 3], scales)) as question:
            *_, last = question.parts(2)
            reading = last.read(last.runner.run(last.batch.inputs.clone()))
            last.note(NoSignalWarning("Odd."))
            assert_close(reading.native, 3 * network.model(X)[2:, 3])
            assert question.runner.n_queries.tolist() == [0, 0, 1]

    with pytest.warns(NoSignalWarning, match=r"Odd\. \(Examples: 2\.\)"):
        work()


def test_an_attribute_is_not_taken_for_the_global_of_its_name():
    holder = SimpleNamespace(model=TinyViT())
    assert models_behind(lambda x: holder.model(x)) == [holder.model]
    assert models_behind(lambda x: [model(row) for row in x]) == [model]
