"""`captum-faithful evaluate`."""

from argparse import Namespace
from collections import Counter

import numpy as np

from ..evaluation.database import connected
from ..evaluation.results import Results, read_problems
from ..evaluation.run import evaluate
from ..reporting.columns import headline, report_columns
from ..reporting.tables import estimate
from ..reporting.verdicts import accuracy_sentence, unbeaten_controls
from .loading import dataset_and_model
from .terminal import print_message, print_table, printable


def run(arguments: Namespace) -> int:
    dataset, model, shared = dataset_and_model(arguments)
    print(model._input_description, flush=True)
    own = {
        name: getattr(arguments, name)
        for name in ("controls", "target", "statistics", "redo", "drop")
    }
    results = evaluate(dataset, model, arguments.method, arguments.metric, **shared, **own)
    _print_summary(results)
    print(f"For intervals, curves and maps: captum-faithful report {printable(arguments.out)}")
    # What an earlier command left broken, and this one did not ask for, is not its failure.
    asked = (
        {variant.label for variant in arguments.variants} if arguments.method else results.methods
    )
    return int(any(failure.method in (None, *asked) for failure in results.failures))


def _print_summary(results: Results) -> None:
    """The report's means, with a row per score, and what the methods warned of."""
    diagnostics = {method: results.diagnostics(method) for method in results.methods}

    def mean(values: np.ndarray) -> str:
        value, _, n = estimate(values)
        return f"{value:.3f}" + (f" (n={n})" if n < len(results.images) else "")

    columns = report_columns(results, diagnostics)
    rows = [
        (
            column.title,
            "higher" if column.higher_is_better else "lower",
            *map(mean, column.values.values()),
        )
        for column in columns
    ]
    if accuracy := accuracy_sentence(results):
        print(accuracy)
    print_table(("score", "better", *results.methods), rows)
    for sentence in unbeaten_controls([headline(columns)]):
        print(printable(sentence))
    with connected(results.path) as db:
        warned = {
            (method, image)
            for image, method, metric, _ in read_problems(db, "warning")
            if method and not metric
        }
    for method, count in sorted(Counter(method for method, _ in warned).items()):
        print_message(f"{count} of the maps of {method} have warnings. See the report.", "warning")
