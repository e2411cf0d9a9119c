"""Whether a user's method or metric is the one that it was, as far as reading it can tell."""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_VALUES_SAMPLED = 64  # of an array


class CodeIdentity(NamedTuple):
    python: str  # the version whose bytecode it is
    code: str
    values: str  # the numbers and texts that the code reads, which may be mere counters


def code_identity(factory: Any) -> CodeIdentity:
    """Return digests of a function or a class, and of whatever else of the user's it names."""
    parts = [*_parts_of(factory, seen={})]
    code = [part for part in parts if isinstance(part, tuple)]
    texts = (repr(found).encode(errors="replace") for found in (code, parts))
    digests = (hashlib.sha256(text).hexdigest()[:16] for text in texts)
    return CodeIdentity(sysconfig.get_python_version(), *digests)


def _parts_of(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Yield a tuple for each piece of code, and each plain value as it is."""
    if isinstance(value, str | int | float | None):
        yield value
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # which keeps its id from being used again
    if isinstance(value, CodeType):  # and not the source, which a notebook may have lost
        literals = [one for one in value.co_consts if isinstance(one, str | int | float)]
        yield value.co_code, value.co_names, literals
    elif inspect.isclass(value) or (inspect.isroutine(value) and not _is_users(value)):
        yield (getattr(value, "__qualname__", None),)
    for part in _held_by(value):
        yield from _parts_of(part, seen)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [*value]
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, Tensor | np.ndarray):
        flat = value.reshape(-1)
        return flat[:: max(len(flat) // _VALUES_SAMPLED, 1)].tolist()
    if isinstance(value, CodeType):
        return [*value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if not _is_users(value):
        return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_named_by(value)]
    if inspect.isclass(value):
        members = (one for name, one in vars(value).items() if callable(one) or name[:2] != "__")
        return [*value.__bases__, *members]
    return [] if inspect.ismodule(value) else [type(value), getattr(value, "__dict__", None)]


def _named_by(function: FunctionType) -> list[Any]:
    names = [*dict.fromkeys(_names_in(function.__code__))]
    named = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            named.append(cell.cell_contents)
    for module in [value for value in named if inspect.ismodule(value) and _is_users(value)]:
        named += [vars(module).get(name) for name in names]
    # A list that the function appends to is its log, and no setting.
    return [value for value in named if not (isinstance(value, list) and "append" in names)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_users(value: Any) -> bool:
    """Tell whether it was defined outside Python's library, the installed packages and this one."""
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    if not isinstance(name, str) or name.startswith("captum") or name in sys.builtin_module_names:
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_LIBRARIES)
