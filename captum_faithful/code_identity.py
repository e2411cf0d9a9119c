"""This module tells whether a user's method or metric has changed since it was last used.

Starting from a function or a class, it follows every reference to the user's other code and data,
and hashes all that it finds. Of a library's function or class, only the name is hashed. Results
files hold these digests, so the order and the form of the hashed parts must not change.
"""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
# An array may be as large as a model's weights, so only about this many of its values are read.
_VALUES_PER_ARRAY = 64


class CodeIdentity(NamedTuple):
    """An identity is a fingerprint of a function or a class, and of whatever that refers to.

    Attributes:
        python: The version of Python. Another version compiles the same source differently.
        code: A digest of the bytecode.
        values: A digest of the bytecode and of the numbers and strings that the code reads, such
            as global variables. Results may stay the same when this digest changes, since one of
            those numbers may only count calls, for example.
    """

    python: str
    code: str
    values: str


def code_identity(definition: Callable[..., Any]) -> CodeIdentity:
    """Return the identity of a function or a class."""
    all_parts = list(_parts_of(definition, visited={}))
    # `_parts_of` yields a tuple only for code. A tuple of the user's is yielded element by element.
    code_parts = [part for part in all_parts if isinstance(part, tuple)]
    return CodeIdentity(
        python=sysconfig.get_python_version(),
        code=_digest(code_parts),
        values=_digest(all_parts),
    )


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]


def _parts_of(value: object, visited: dict[int, object]) -> Iterator[object]:
    """Yield the parts that identify a value: tuples for code, and plain values as they are."""
    if isinstance(value, str | int | float | None):
        yield value
        return
    if id(value) in visited:
        return
    # Holding on to the value keeps Python from giving its id to another object.
    visited[id(value)] = value

    if isinstance(value, CodeType):
        # The bytecode is hashed because the source may be unavailable, as in a notebook.
        literals = [const for const in value.co_consts if isinstance(const, str | int | float)]
        yield (value.co_code, value.co_names, literals)
    elif inspect.isclass(value) or _is_library_function(value):
        yield (getattr(value, "__qualname__", None),)

    for child in _children_of(value):
        yield from _parts_of(child, visited)


def _children_of(value: object) -> list[object]:
    """Return the objects that a value holds or refers to."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, Tensor | np.ndarray):
        flat = value.reshape(-1)
        step = max(len(flat) // _VALUES_PER_ARRAY, 1)
        return flat[::step].tolist()
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if _is_defined_by_user(value):
        return _children_of_user_object(value)
    if callable(value) and hasattr(value, "__wrapped__"):
        # A library's decorator may wrap a function of the user's.
        return [value.__wrapped__]
    return []


def _children_of_user_object(value: object) -> list[object]:
    """Return what a user's function, class or instance refers to."""
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_variables_of(value)]
    if inspect.isclass(value):
        members = [
            member
            for name, member in vars(value).items()
            if callable(member) or not name.startswith("__")
        ]
        return [*value.__bases__, *members]
    if inspect.ismodule(value):
        # A module's member matters only if a function uses it, and `_variables_of` finds those.
        return []
    return [type(value), getattr(value, "__dict__", None)]


def _variables_of(function: FunctionType) -> list[object]:
    """Return the values of the global and enclosing variables that a function names."""
    names = list(dict.fromkeys(_names_in(function.__code__)))
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)

    # Bytecode has `helpers.scale` as two separate names, so each name is looked up in each module.
    modules = [value for value in values if inspect.ismodule(value) and _is_defined_by_user(value)]
    for module in modules:
        values += [vars(module).get(name) for name in names]

    if "append" in names:
        # If a function calls `append`, its lists are taken to be logs. They are left out, since
        # they would change the identity with every call.
        return [value for value in values if not isinstance(value, list)]
    return values


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in some code, and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_library_function(value: object) -> bool:
    return inspect.isroutine(value) and not _is_defined_by_user(value)


def _is_defined_by_user(value: object) -> bool:
    """Tell whether a value comes from outside Python, the installed packages and this package."""
    module_name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    if not isinstance(module_name, str):
        return False
    if module_name.startswith("captum") or module_name in sys.builtin_module_names:
        return False
    module = sys.modules.get(module_name)
    path = getattr(module, "__file__", None) or ""
    return not path.startswith(_LIBRARY_FOLDERS)
