"""This module borrows the user's model: it sets the model up for one call, and then restores it.

Users often pass a function, such as `lambda x: model(x).logits`, in the place of the model. So this
module also finds the models that such a function uses.
"""

import dis
import functools
import inspect
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import islice
from types import CodeType, FunctionType

import torch
from torch import nn

from .storage import all_modules_of
from .warnings import TrainingModeWarning, warn

# The search for models follows at most this many references in a row, which also ends any cycle.
_SEARCH_DEPTH = 4
# The search reads only the start of a list or a dict, since a long one holds data and not models.
_MOST_ITEMS_SEARCHED = 100

_IN_TRAINING_MODE = TrainingModeWarning(
    "The model is in training mode. It is run in eval mode for this call and put back "
    "afterwards; call model.eval() first to silence this."
)
_INFERENCE_WEIGHTS = (
    "The model's weights were made under torch.inference_mode(), so no gradient can pass "
    "through them. Load it outside that block, or pass copy.deepcopy(model). MHE can do without "
    "gradients."
)

# This maps the id of each borrowed module to the id of the thread that has borrowed it.
_borrowers: dict[int, int] = {}
_borrowers_changed = threading.Condition()


def models_behind(forward_func: object, depth: int = _SEARCH_DEPTH) -> list[nn.Module]:
    """Return the callable itself if it is a module, or else the modules that it refers to.

    The manual promises that these modules run in eval mode. They must be found before the first
    pass, which in training mode would already update a batch norm's statistics. So they are found
    by inspecting the callable, and not by running it.
    """
    if isinstance(forward_func, nn.Module):
        return [forward_func]
    if depth == 0:
        return []
    models = []
    for value in _values_held_by(forward_func):
        models += models_behind(value, depth - 1)
    return list(dict.fromkeys(models))


@contextmanager
def borrowed(models: Sequence[nn.Module], for_gradients: bool = False) -> Iterator[None]:
    """Keep the models in eval mode, and autograd off, until the block ends.

    In eval mode, dropout is off and the statistics of batch norms do not move.

    Args:
        models: The models to borrow.
        for_gradients: Whether code in the block will turn autograd on, to differentiate a pass.
    """
    modules = all_modules_of(models)
    if for_gradients and any(weight.is_inference() for weight in _weights_of(models)):
        raise ValueError(_INFERENCE_WEIGHTS)
    with ExitStack() as stack:
        stack.enter_context(_reserved_for_this_thread(modules))
        stack.enter_context(_in_eval_mode(modules))
        if for_gradients:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(_weights_frozen(models))
            stack.enter_context(_checkpointing_off(modules))
        stack.enter_context(torch.no_grad())
        yield


def put_in_eval_mode(model: nn.Module) -> None:
    """Put the model in eval mode for good, even if its `train` method is not PyTorch's.

    `model.eval()` calls `train(False)` on every module. An exported model refuses that call, and a
    module whose `train` is a training loop would start to train. So such a module, and any module
    that contains it, has its `training` flag set directly.
    """
    if not any(_is_training(module) for module in model.modules()):
        return
    if all(_has_ordinary_train(module) for module in model.modules()):
        model.eval()
        return
    model.training = False
    for child in model.children():
        put_in_eval_mode(child)


def half_precision_of(models: Sequence[nn.Module]) -> torch.dtype | None:
    """Return float16 or bfloat16 if all the floating-point weights have that type, or else None."""
    dtypes = {weight.dtype for weight in _weights_of(models) if weight.is_floating_point()}
    if dtypes in ({torch.float16}, {torch.bfloat16}):
        return dtypes.pop()
    return None


def _values_held_by(holder: object) -> list[object]:
    """Return the values that an object refers to, any of which may be a model or lead to one."""
    if isinstance(holder, dict):
        return _modules_among(holder.values())
    if isinstance(holder, list | tuple):
        return _modules_among(holder)
    if isinstance(holder, functools.partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if inspect.ismethod(holder):
        return [holder.__self__]
    if inspect.isfunction(holder):
        return _values_used_by(holder)
    if inspect.ismodule(holder) or inspect.isclass(holder):
        # Through a Python module or a class, the search would reach unrelated models.
        return []
    attributes = getattr(holder, "__dict__", {})
    return list(attributes.values())


def _modules_among(items: Iterable[object]) -> list[object]:
    """Return the modules in a collection, such as the members of an ensemble."""
    return [item for item in islice(items, _MOST_ITEMS_SEARCHED) if isinstance(item, nn.Module)]


def _values_used_by(function: FunctionType) -> list[object]:
    """Return the values in a function's closure, the globals that it reads, and its defaults."""
    values = []
    for cell in function.__closure__ or ():
        # A cell is empty while the enclosing function has not yet assigned its variable.
        with suppress(ValueError):
            values.append(cell.cell_contents)
    values += [function.__globals__.get(name) for name in _globals_read_by(function.__code__)]
    values += function.__defaults__ or ()
    return values


def _globals_read_by(code: CodeType) -> list[str]:
    """Return the names of the globals that the code reads, also in its nested functions."""
    # Only the bytecode tells a global from an attribute. `co_names` lists both, so `self.model`
    # would lead to an unrelated global called `model`. `inspect.getclosurevars` has that fault in
    # older Pythons, and it does not look into nested functions.
    instructions = dis.get_instructions(code)
    names = [step.argval for step in instructions if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _globals_read_by(constant)
    return names


@contextmanager
def _reserved_for_this_thread(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Wait until no other thread has borrowed any of the modules, and hold them for the block.

    Otherwise one thread's passes would run through the other's hooks. A thread may borrow a module
    that it holds already, and only the outermost block releases it.
    """
    thread = threading.get_ident()
    module_ids = {id(module) for module in modules}

    def are_available() -> bool:
        return all(_borrowers.get(module_id) in (None, thread) for module_id in module_ids)

    with _borrowers_changed:
        _borrowers_changed.wait_for(are_available)
        newly_reserved = module_ids - _borrowers.keys()
        _borrowers.update(dict.fromkeys(newly_reserved, thread))
    try:
        yield
    finally:
        with _borrowers_changed:
            for module_id in newly_reserved:
                del _borrowers[module_id]
            _borrowers_changed.notify_all()


def _in_eval_mode(modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Return a context in which the modules are in eval mode, and warn if they were not."""
    in_training = [module for module in modules if _is_training(module)]
    # A fresh wrapper has training=True even if the model inside it is in eval mode. That changes no
    # result, so we warn only of leaf modules, such as a dropout or a batch norm.
    if any(not list(module.children()) for module in in_training):
        warn(_IN_TRAINING_MODE)
    return _switched_off(in_training, "training")


def _weights_frozen(models: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Return a context in which autograd saves no activations for the weights' gradients."""
    trainable = [weight for weight in _weights_of(models) if weight.requires_grad]
    return _switched_off(trainable, "requires_grad")


def _checkpointing_off(modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Return a context in which timm's and open_clip's models use no gradient checkpoints.

    These models checkpoint even in eval mode, and `torch.autograd.grad` cannot differentiate
    through a reentrant checkpoint.
    """
    checkpointing = [module for module in modules if vars(module).get("grad_checkpointing") is True]
    return _switched_off(checkpointing, "grad_checkpointing")


@contextmanager
def _switched_off(owners: Sequence[object], flag: str) -> Iterator[None]:
    """Set an attribute that is True on all the owners to False, until the block ends."""
    try:
        for owner in owners:
            setattr(owner, flag, False)
        yield
    finally:
        for owner in owners:
            setattr(owner, flag, True)


def _is_training(module: nn.Module) -> bool:
    # A frozen TorchScript module has no such flag.
    return getattr(module, "training", False)


def _has_ordinary_train(module: nn.Module) -> bool:
    """Tell whether the module's `train` is PyTorch's, or an override with the same signature.

    Such an override is worth calling: it may prepare for inference, for example by merging weights.
    """
    is_replaced_on_instance = "train" in vars(module)
    if is_replaced_on_instance:
        return False
    return list(inspect.signature(module.train).parameters) == ["mode"]


def _weights_of(models: Sequence[nn.Module]) -> Iterator[nn.Parameter]:
    for model in models:
        yield from model.parameters()
