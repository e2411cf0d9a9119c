"""`inspect_model` predicts every image, explains some, tests what recurs, and writes the page."""

import os
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from captum_common.checks import check_integer
from captum_common.score.classes import Classes

from ..datasets import Dataset
from ..evaluation.planning import (
    EvaluationPlan,
    as_dataset,
    as_loaded_model,
    choose_variants,
    make_plan,
)
from ..evaluation.results import Results, read_results
from ..evaluation.run import (
    RunOptions,
    Workload,
    complete_results,
    open_executor,
    ray_connection,
    warn_of_failures,
)
from ..evaluation.store import Store, open_store
from ..methods.runner import MethodRunner
from ..methods.table import DEFAULT_INSPECTION_METHOD, Variant, parse_variant
from ..models.loaded import LoadedModel
from .files import Survey, Verdict, write_files
from .findings import Finding, Outcome, finding_of
from .given import GivenSuspect, read_earlier, read_suspects, try_out
from .page import write_inspection
from .selection import Seen, confusions, seen_in, to_explain
from .testing import Tester

# The tests pass about so many images through the model for each map that was made.
_PASSES_PER_MAP = 25


@dataclass(frozen=True)
class Inspection:
    """An inspection is what `inspect_model` returns.

    Attributes:
        findings: The cues that were confirmed, the strongest first.
        page: The HTML file. The other files are beside it.
        results: The predictions and the maps.
        verdict: "shortcut" if there is a finding, "untested" if no class could be searched, and
            otherwise "none confirmed". That says nothing of the classes in `untested`.
        untested: The reason for each class that was not searched, by the class's name.
        suspects: What each of the user's suspects did, whether it was confirmed or not.
        retests: What each cue of the earlier inspection does to this model, likewise.
        failed: Whether a finding, a suspect or a retest turns more than `fail_above`.
    """

    findings: Sequence[Finding]
    page: Path
    results: Results
    verdict: Verdict
    untested: Mapping[str, str]
    suspects: Sequence[Finding]
    retests: Sequence[Finding]
    failed: bool


def inspect_model(
    dataset: str | os.PathLike[str] | Dataset | Any,
    model: str | LoadedModel,
    *,
    out: str | os.PathLike[str],
    suspects: GivenSuspect | Sequence[GivenSuspect] = (),
    retest: str | os.PathLike[str] | None = None,
    fail_above: float | None = None,
    per_class: int = 12,
    method: str = DEFAULT_INSPECTION_METHOD,
    limit: int | None = None,
    seed: int = 0,
    mask_classes: bool = True,
    retry: bool = False,
    ray: bool | str = False,
    workers: int | None = None,
    threads: int | None = None,
    batch_size: int = 8,
    decoders: int | None = None,
    show_progress: bool = True,
) -> Inspection:
    """Find what a classifier relies on beside the object, such as a watermark or a colour cast.

    The same call resumes. The arguments not listed here are those of `evaluate`.

    Args:
        out: The folder for inspection.html and the other files.
        suspects: Cues of your own to test. Each is a picture to lay over the images, its file, a
            function from a PIL image to one, or "python:module:function".
        retest: The folder of an earlier inspection, whose findings and suspects are applied to this
            model. A function that it names is imported.
        fail_above: The largest share of the other images that a finding, a suspect or a retest may
            turn. Beyond it, the result's `failed` is true.
        per_class: The most images of a class to explain. Up to a third are its mistakes.
        method: What makes the maps. The tests need only the model's outputs.
        limit: The size of a seeded sample to predict. None is all.

    Examples:
        >>> for finding in inspect_model("val/", model, out="inspection").findings:
        ...     print(finding)
    """
    check_integer("per_class", per_class, minimum=2)
    if limit is not None:
        check_integer("limit", limit)
    _check_share(fail_above)
    options = RunOptions(retry, ray, workers, threads, batch_size, decoders, show_progress)
    (variant,) = choose_variants([method]).values()
    cues = read_suspects(suspects)
    earlier = [] if retest is None else read_earlier(Path(retest), cues)
    # A suspect that is given again is tested once, as a retest.
    earlier_cues = [outcome.cue for outcome in earlier]
    cues = [cue for cue in cues if cue not in earlier_cues]

    # Loading the model is slow, so it waits until the other arguments have been checked.
    get_model = cache(partial(as_loaded_model, model, bool(ray)))
    dataset = as_dataset(dataset, get_model)
    _check_model(get_model(), earlier)
    plan = make_plan(dataset, get_model(), [], "predicted", mask_classes, seed)
    try_out(cues, plan)
    items = plan.items[:limit]
    if show_progress:
        _announce(plan, variant, len(items), per_class)

    with open_store(Path(out), "inspection") as store, ray_connection(options):
        no_maps = {item.name: () for item in items}
        complete_results(store, plan, Workload(items, no_maps, parse_variant, {}), options)
        results = read_results(out)
        seen = seen_in(results, items)
        if not seen:
            cause = f" {results.failures[0].message}" if results.failures else ""
            raise ValueError(f"No image could be predicted, so there is nothing to inspect.{cause}")

        wanted = [(variant, to_explain(seen, per_class))]
        wanted += [(_against(variant, each[0].label), each) for each in confusions(seen)]
        _explain(store, plan, wanted, options)
        results = warn_of_failures(read_results(out))
        mapped = [(each.label, _with_map(results, each.label, images)) for each, images in wanted]

        with open_executor(store, plan.setup, plan.dataset, options) as executor:
            tester = Tester(store, executor, results, seen, show_progress)
            tested = tester.run(*mapped[0], cues, earlier)
        map_of = {image.place: label for label, images in mapped for image in images}
        survey = Survey(results, seen, map_of, tested, fail_above)
        write_files(survey)
        page = write_inspection(survey)
    return Inspection(
        findings=list(map(finding_of, survey.findings)),
        page=page,
        results=results,
        verdict=survey.verdict,
        untested=survey.untested,
        suspects=list(map(finding_of, survey.of_origin("suspect"))),
        retests=list(map(finding_of, survey.of_origin("retest"))),
        failed=bool(survey.above_the_limit),
    )


def _check_share(fail_above: Any) -> None:
    is_share = isinstance(fail_above, Real) and 0 <= float(fail_above) < 1
    if fail_above is not None and not is_share:
        raise ValueError(
            f"fail_above is a share from 0 to below 1, such as 0.05 for 5%, not {fail_above!r}."
        )


def _check_model(model: LoadedModel, earlier: Sequence[Outcome]) -> None:
    if not isinstance(model._score, Classes):
        raise ValueError("An inspection is for classifiers. For values, use explain or evaluate.")
    for outcome in earlier:
        if outcome.class_name not in model.class_names:
            raise ValueError(
                f"The earlier inspection is about the class {outcome.class_name!r}, which this "
                "model does not have. Give both models the same class names."
            )


def _with_map(results: Results, method: str, images: Sequence[Seen]) -> list[Seen]:
    has_map = np.isfinite(results.diagnostics(method)["seconds"])
    return [image for image in images if has_map[image.place]]


def _against(variant: Variant, rival: int) -> Variant:
    """Return a method that explains why the prediction, and not the rival class."""
    able = variant if variant.method.has_explain else parse_variant(DEFAULT_INSPECTION_METHOD)
    return replace(able, options={**able.options, "against": rival})


def _explain(
    store: Store,
    plan: EvaluationPlan,
    groups: Sequence[tuple[Variant, Sequence[Seen]]],
    options: RunOptions,
) -> None:
    variants = {variant.label: variant for variant, _ in groups}
    methods = defaultdict(list)
    items = {image.item.name: image.item for _, images in groups for image in images}
    for variant, images in groups:
        for image in images:
            methods[image.item.name].append(variant.label)
    wanted = Workload([*items.values()], methods, variants.__getitem__, {})
    complete_results(store, plan._replace(checked=True), wanted, options)


def _announce(plan: EvaluationPlan, variant: Variant, n_images: int, per_class: int) -> None:
    """Print how long the inspection will take, judged by one prediction and one map."""
    model = plan.setup.model
    runner = MethodRunner(variant, plan.setup.model)
    n_classes = len({*plan.setup.class_indices.values()}) or len(model.class_names)
    n_maps = min(n_classes * per_class, n_images)
    # An error here will come again in the run itself, which names its image.
    with warnings.catch_warnings(), suppress(ValueError):
        warnings.simplefilter("ignore")
        runner.prepare()
        started = time.perf_counter()
        x = plan.setup.read_input(plan.items[0].sample)
        target = plan.setup.predict_class(x)
        predicted = time.perf_counter()
        runner.run(x, target, plan.setup.seed)
        n_passes = n_images + _PASSES_PER_MAP * n_maps
        seconds = n_passes * (predicted - started) + n_maps * (time.perf_counter() - predicted)
        print(
            f"{model._input_description}\n"
            f"Predicting {n_images} images, and explaining up to {per_class} of each class "
            f"({n_maps} at the most). From the start, that takes about {seconds / 60 + 0.5:.0f} "
            "min in one process, with the tests.",
            file=sys.stderr,
        )
