"""`captum-faithful evaluate`."""

from argparse import Namespace

from ..datasets import read_dataset
from ..evaluation.run import evaluate
from ..reporting.tables import estimate
from .loading import model_from
from .terminal import print_table, printable


def run(arguments: Namespace) -> int:
    dataset = read_dataset(
        arguments.dataset,
        layout=arguments.layout,
        split=arguments.split,
        annotations=arguments.annotations,
    )
    print(f"{len(dataset.samples)} images, laid out as {dataset.layout}", flush=True)
    if arguments.ray and arguments.device == "auto":
        arguments.device = "cpu"  # the workers get the GPUs
    results = evaluate(
        dataset,
        model_from(arguments),
        arguments.method,
        arguments.metric,
        out=arguments.out,
        limit=arguments.limit,
        seed=arguments.seed,
        target=arguments.target,
        mask_classes=not arguments.no_masking,
        statistics=arguments.statistics,
        retry=arguments.retry,
        ray=arguments.ray,
        workers=arguments.workers,
        threads=arguments.threads,
    )

    def mean(method: str, metric: str) -> str:
        value, _, n = estimate(results.scores(method, metric))
        return f"{value:.3f}" + (f" (n={n})" if n < len(results.images) else "")

    rows = [(method, *(mean(method, m) for m in results.metrics)) for method in results.methods]
    print_table(("method", *results.metrics), rows)
    print(f"For intervals, curves and maps: captum-faithful report {printable(arguments.out)}")
    # What an earlier command left broken, and this one did not ask for, is not its failure.
    asked = (
        {variant.label for variant in arguments.variants} if arguments.method else results.methods
    )
    return int(any(failure.method in (None, *asked) for failure in results.failures))
