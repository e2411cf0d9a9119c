"""The rules of docs/architecture.md that the import linter cannot see."""

import inspect
import re
import tokenize
from dataclasses import fields
from pathlib import Path

import pytest

from captum_coiba.explainers import CoIBA
from captum_coiba.presets import BottleneckCall
from captum_mhe.baselines.rise import RISE, RISECall
from captum_mhe.baselines.sobol import Sobol, SobolCall
from captum_mhe.explainers import MHE
from captum_mhe.presets import MHECall

ROOT = Path(__file__).parents[1]


def files_with(pattern):
    sources = (path for path in ROOT.glob("captum_*/**/*.py"))
    found = (path for path in sources if re.search(pattern, path.read_text(encoding="utf-8")))
    return {path.relative_to(ROOT).as_posix() for path in found}


def test_only_the_score_squashes_a_models_output():
    of_other_things = {
        "captum_coiba/balanced.py",  # attention
        "captum_coiba/objective.py",  # gates
        "captum_coiba/optimise.py",  # gates
        "captum_faithful/cam.py",  # ScoreCAM's weights, over channels
        "captum_mhe/gradient.py",  # soft masks
    }
    found = files_with(r"(?m)^(?!\s*>>>).*(\.|log)(softmax|sigmoid|logit|logsumexp)\(")
    assert found - of_other_things == {
        "captum_common/score/classes.py",
        "captum_common/score/readings.py",
    }


def test_only_the_runner_calls_a_model():
    # The others have wrappers round the model, which the runner calls.
    wrappers = {"captum_common/examination.py", "captum_mhe/trust.py", "captum_mhe/layer.py"}
    callers = {"captum_common/runner.py", *wrappers}
    assert files_with(r"(forward_func|\.module)\(") == callers


def test_nothing_asks_for_the_type_of_its_features():
    assert files_with(r"isinstance\(.*\b(Grid|Groups|Items|Features)\b") == set()


def test_no_sampler_or_estimator_knows_the_kind_of_its_inputs():
    names = ("guided", "paper", "metropolis", "exact", "regression", "gradient", "itemwise", "tone")
    samplers_and_estimators = {f"captum_mhe/{name}.py" for name in names}
    assert files_with("holds_images|is_continuous|PackedBatch") & samplers_and_estimators == set()


def test_the_runner_knows_nothing_of_images():
    with tokenize.open(ROOT / "captum_common/runner.py") as file:
        tokens = list(tokenize.generate_tokens(file.readline))
    names = {token.string for token in tokens if token.type == tokenize.NAME}
    assert [name for name in names if re.search("(?i)image|pixel|channel|axes|^batch$", name)] == []


def test_arguments_travel_in_typed_records():
    assert files_with(r"\blocals\(\)") == set()


@pytest.mark.parametrize(
    ("kind", "record"),
    [(MHE, MHECall), (CoIBA, BottleneckCall), (RISE, RISECall), (Sobol, SobolCall)],
)
def test_the_record_of_a_call_has_every_option_of_attribute_with_the_same_default(kind, record):
    parameters = inspect.signature(kind.attribute).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    assert defaults.items() <= {field.name: field.default for field in fields(record)}.items()
