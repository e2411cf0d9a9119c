"""`captum-faithful inspect`."""

from argparse import Namespace

from ..inspection.run import inspect_model
from .loading import dataset_and_model
from .terminal import printable


def run(arguments: Namespace) -> int:
    dataset, model, shared = dataset_and_model(arguments)
    found = inspect_model(
        dataset, model, per_class=arguments.per_class, method=arguments.method, **shared
    )
    for finding in found.findings:
        print(printable(finding))
    verdict = "" if found.findings else "No shortcut was confirmed. "
    print(f"{verdict}The page is {printable(found.page)}; findings.csv is beside it.")
    return int(bool(found.results.failures))
