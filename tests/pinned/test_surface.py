"""The released names, arguments, record fields and flags. They may be added to, and no more."""

import argparse
import dataclasses
import importlib
import inspect
from operator import attrgetter

import pytest
import torch
from toys import Planted

from captum_faithful import method_names
from captum_faithful.cli import main
from captum_mhe import MHE

MODULES = (
    *("captum_mhe", "captum_mhe.baselines", "captum_coiba", "captum_coiba.baselines"),
    *("captum_metrics", "metrics", "captum_faithful", "captum_faithful.datasets"),
    *("captum_faithful.cam", "captum_faithful.adapters"),
)


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in listed
    ]


def is_ours(value):
    return value.__module__.startswith(("captum_", "metrics"))


def members(kind):
    if issubclass(kind, tuple):
        fields = list(kind._fields)
    else:
        fields = (
            [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        )
    owners = filter(is_ours, kind.__mro__)
    return [n for n in dict.fromkeys(fields + [n for o in owners for n in vars(o)]) if n[0] != "_"]


def surface(module):
    """For a function its parameters; for a class its members, and its methods' parameters."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.isclass(value):
            found[name] = parameters(value) if is_ours(value) else []
            continue
        found[name] = members(value)
        for member in found[name] + ["__init__"] * (not dataclasses.is_dataclass(value)):
            if inspect.isfunction(method := getattr(value, member, None)) and is_ours(method):
                found[f"{name}.{member}"] = parameters(method)
    return found


@pytest.mark.parametrize("name", MODULES)
def test_the_names_and_their_arguments(name, stored):
    module = importlib.import_module(name)
    now = surface(module)
    for path, released in stored("surface", name.replace("captum_metrics", "metrics"), now).items():
        assert [entry for entry in released if entry not in now[path]] == [], path
        value = attrgetter(path)(module)
        if inspect.isclass(value):
            continue
        by_position = [entry for entry in released if entry[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[path][: len(by_position)] == by_position, path
        assert all(entry in released for entry in now[path] if entry[2] == "required"), path


def test_the_kept_samples():
    x = torch.ones(1, 3, 32, 32)
    for preset in ("fast", "paper"):
        ((trace,),) = MHE(Planted()).explain(x, preset=preset, keep_samples=True, seed=0).samples
        n_steps, n_proposals, n_cells = trace.masks.shape
        for part in (trace.distance, trace.log_odds[..., 0], trace.accepted):
            assert part.shape == (n_steps, n_proposals)
        assert trace.visited.shape[::2] == (n_steps, n_cells)


def test_the_methods_names(stored):
    assert set(stored("surface", "methods", method_names())) <= set(method_names())


def test_the_command_lines_flags(stored, monkeypatch):
    class Built(BaseException):
        pass

    def stop(parser, *_):
        raise Built(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
    with pytest.raises(Built) as built:
        main([])
    (commands,) = (action for action in built.value.args[0]._actions if action.dest == "command")
    now = {
        f"{command} {'/'.join(action.option_strings) or action.dest}": [
            *(type(action).__name__, action.nargs, str(action.default), action.required),
            list(action.choices or ()),
        ]
        for command, parser in commands.choices.items()
        for action in parser._actions
    }
    for flag, (*form, choices) in stored("surface", "flags", now).items():
        assert now[flag][:-1] == form, flag
        assert set(choices) <= set(now[flag][-1]), flag
