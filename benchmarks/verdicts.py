"""Judging a claim: that a paired difference is positive, or that it is small.

It "held" or "did not hold" if the whole 95% interval agrees, and otherwise "cannot be told".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from captum_faithful import Results
from captum_faithful.reporting.tables import estimate

SMALL = 0.05
_FEWEST_IMAGES = 4  # for a verdict


class Claim(NamedTuple):
    source: str
    text: str
    measure: str
    values: np.ndarray  # one difference per image
    is_of_no_effect: bool = False

    def verdict(self) -> str:
        mean, margin, n = estimate(self.values)
        if n < _FEWEST_IMAGES:
            held = refuted = False
        elif self.is_of_no_effect:
            held, refuted = abs(mean) + margin < SMALL, abs(mean) - margin > SMALL
        else:
            held, refuted = mean > margin, -mean > margin
        return "**held**" if held else "**did not hold**" if refuted else "cannot be told"

    def __str__(self) -> str:
        mean, margin, n = estimate(self.values)
        figure = f"{mean:+.3f} ± {margin:.3f}" if n > 1 else "too few images"
        return (
            f"| {self.source} | {self.text} | {self.measure} | {figure} | {n} | {self.verdict()} |"
        )


class Scores(NamedTuple):
    """One experiment. A list of methods stands for their mean."""

    results: Results
    curves: Sequence[str]

    def __call__(self, methods: str | Sequence[str], metric: str) -> np.ndarray:
        if not isinstance(methods, str):
            return np.nanmean([self(method, metric) for method in methods], axis=0)
        if metric == "gain":
            return self(methods, self.curves[1]) - self(methods, self.curves[0])
        if metric in ("p_dec", "n_inc", "n_mid"):
            names, parts = self.results.parts(methods, "pnn")
            return parts[:, names.index(metric)]
        if metric in ("acceptance_rate", "bottleneck_confidence"):
            return self.results.diagnostics(methods)[metric]
        return self.results.scores(methods, metric)

    def lead(self, one: str | Sequence[str], other: str | Sequence[str], metric: str) -> np.ndarray:
        return self(one, metric) - self(other, metric)
