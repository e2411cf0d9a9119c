"""Whether new results may join the stored ones: only if the same method or metric made both.

A label such as "mhe" outlives the algorithm behind it. So each label is stored with an identity.
A user's code that has changed is refused. Ours changes with every release, mostly without any
effect on a given method, so a few of the stored results are made again and compared. The same is
done if a user's code is unchanged, but a value that it reads is not.
"""

import hashlib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from captum_common.storage import product_digest

from ..code_identity import code_identity
from ..methods.table import Variant
from .batches import ImageResult, ImageWork, Item, Job
from .database import StoredMap
from .scoring import Metric
from .store import Store

Redo = Callable[[Sequence[ImageWork]], Iterator[ImageResult]]
Identity = dict[str, str]  # a user's has the fields of `CodeIdentity`
_MAPS_REMADE = 3
_SCORES_REMADE = 16
_SHARE_OF_RANGE = 0.02  # by which other hardware may move a result
_SMALLEST_CHANGE = 1e-3  # of a score


def identities(
    variants: Iterable[Variant], metrics: Iterable[Metric], versions: Mapping[str, str]
) -> dict[str, Identity]:
    """Return one for each method and each metric, by its label."""
    libraries = product_digest(), versions.get("captum"), versions.get("grad-cam")
    ours = {"product": _digest(libraries)}
    found = {}
    for variant in variants:
        factory = variant.method.load()
        preset = getattr(factory, "_PRESETS", {}).get(variant.options.get("preset", "fast"))
        code = code_identity(factory)._asdict() if variant.method.constructor is None else ours
        found[variant.label] = code | {"preset": _digest(preset)}
    for metric in metrics:
        function = metric.row.function
        found[metric.label] = code_identity(function)._asdict() if callable(function) else ours
    return found


def is_users(identity: Identity | None) -> bool:
    return "code" in (identity or {})


def _digest(value: object) -> str:
    without_addresses = re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
    return hashlib.sha256(without_addresses.encode()).hexdigest()[:16]


def check_poolable(
    label: str,
    before: Identity | None,
    now: Identity,
    store: Store,
    items: Mapping[str, Item],
    redo: Redo,
) -> None:
    """Refuse a label's stored results, whose identity was another or is not recorded."""
    come_out_alike = _same_maps if label in store.methods else _same_scores
    if before is not None and _is_other_code(before, now):
        cause = "its code has changed"
    elif not (tasks := _tasks(label, store, items)):
        cause = "none of their images is left to show that it has not changed"
    elif come_out_alike(label, tasks, store, redo):
        return
    else:
        cause = "it has changed, and now gives other results for the same images"
    raise ValueError(
        f"New results of {label} cannot join those in this folder, since {cause}. Make them all "
        f"again with redo={label!r} (--redo {shlex.quote(label)}), or choose another --out. "
        "Nothing was altered, and the stored results can still be read."
    )


def _is_other_code(before: Identity, now: Identity) -> bool:
    if is_users(before) and is_users(now):
        return before["python"] == now["python"] and before["code"] != now["code"]
    return is_users(before) or is_users(now)


def _tasks(label: str, store: Store, items: Mapping[str, Item]) -> list[ImageWork]:
    """Return some of the label's stored work, with the maps that it made or scored."""
    is_method = label in store.methods
    examples = [pair for pair in store.examples(label, most=1000) if pair[0] in items]
    return [
        store.task(items[name], {method: [] if is_method else [label]})
        for name, method in examples[: _MAPS_REMADE if is_method else _SCORES_REMADE]
    ]


def _same_maps(label: str, tasks: Sequence[ImageWork], store: Store, redo: Redo) -> bool:
    stored = {task.item.name: task.jobs[0].stored for task in tasks}
    anew = [task._replace(jobs=[Job(label, [], None)]) for task in tasks]
    return all(
        label in done.maps and _is_close(done.maps[label].stored, stored[done.name])
        for done in [*redo(anew)]
    )


def _is_close(new: StoredMap, old: StoredMap | None) -> bool:
    assert old is not None, "the images were chosen for having a map"
    size = max(new.height, old.height), max(new.width, old.width)
    first, second = (one.unpack().at_size(size) for one in (new, old))
    return bool((first - second).abs().max() <= _SHARE_OF_RANGE * second.abs().max())


def _same_scores(label: str, tasks: Sequence[ImageWork], store: Store, redo: Redo) -> bool:
    pairs = [
        (score.value, store.score(done.name, method, label))
        for done in redo(tasks)
        for (method, _), score in done.scores.items()
    ]
    if len(pairs) < len(tasks):
        return False
    new, old = np.array(pairs).T
    return np.allclose(new, old, _SHARE_OF_RANGE, _SMALLEST_CHANGE, equal_nan=True)
