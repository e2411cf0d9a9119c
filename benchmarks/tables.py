"""Compare MHE with Captum's methods on two tables, by `relevance_gain`.

A small network is trained on each, as in Captum's tutorials: one says who survived the Titanic, and
one prices a district of California. Measurements are standardised, and the baseline is zero.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from captum.attr import IntegratedGradients, KernelShap
from scipy.stats import sem
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from captum_common.seeding import seeded_globally
from captum_metrics import relevance_gain
from captum_mhe import MHE

from .comparison import print_cells
from .protocol import make_parser

N_TEST_ROWS = 200
_WIDTH = 32
_N_TRAINING_STEPS = 400
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 1e-3
# This is the default budget of MHE without gradients, which it never uses up on these tables.
_MANY_QUERIES = 512


class Problem(NamedTuple):
    """A problem is a trained network with rows that it has not seen, and what to explain."""

    network: nn.Module
    rows: Tensor
    output: Any
    target: Tensor | None


def titanic(folder: Path) -> Problem:
    table = pd.read_csv(folder / "titanic.csv")
    labels = torch.tensor(table.pop("survived").to_numpy())
    categories = ["pclass", "sex", "embarked"]
    one_hot = pd.get_dummies(table[categories].astype("category"), dtype=float)
    inputs = pd.concat([_standardised(table.drop(columns=categories)), one_hot], axis=1)
    network, rows = _trained(inputs, labels, 2, cross_entropy)
    return Problem(network, rows, "logits", network(rows).argmax(1))


def california(folder: Path) -> Problem:
    table = pd.read_csv(folder / "california-housing.csv")
    prices = torch.tensor(table.pop("MedHouseVal").to_numpy()).float()[:, None]
    network, rows = _trained(_standardised(table), prices, 1, mse_loss)
    return Problem(network, rows, "value", None)


def _standardised(table: pd.DataFrame) -> pd.DataFrame:
    """Return the columns with a mean of 0 and a variance of 1. An empty cell gets the mean."""
    return ((table - table.mean()) / table.std()).fillna(0)


def _trained(
    table: pd.DataFrame, labels: Tensor, n_outputs: int, loss: Callable[[Tensor, Tensor], Tensor]
) -> tuple[nn.Module, Tensor]:
    """Return a network, and `N_TEST_ROWS` rows that were kept out of its training."""
    inputs = torch.tensor(table.to_numpy()).float()
    order = torch.randperm(len(inputs))
    test = order[:N_TEST_ROWS]
    training = order[N_TEST_ROWS:]
    network = nn.Sequential(
        nn.Linear(inputs.shape[1], _WIDTH),
        nn.ReLU(),
        nn.Linear(_WIDTH, _WIDTH),
        nn.ReLU(),
        nn.Linear(_WIDTH, n_outputs),
    )
    optimiser = torch.optim.Adam(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    for _ in range(_N_TRAINING_STEPS):
        optimiser.zero_grad()
        loss(network(inputs[training]), labels[training]).backward()
        optimiser.step()
    return network.eval().requires_grad_(False), inputs[test]


def methods(problem: Problem) -> dict[str, Callable[[], Tensor]]:
    """Return each method's call. The rivals get the confidence, which is what the score reads."""
    network, rows, output, target = problem
    scores = network if output == "value" else nn.Sequential(network, nn.Softmax(1))
    shap = KernelShap(scores)
    of_scores = MHE(scores, "value", signed=True)
    return {
        "MHE": lambda: MHE(network, output, signed=True).attribute(rows, target=target),
        "MHE of the rivals' function": lambda: of_scores.attribute(rows, target=target),
        "IntegratedGradients": lambda: IntegratedGradients(scores).attribute(rows, target=target),
        "KernelShap": lambda: shap.attribute(rows, target=target, perturbations_per_eval=25),
        f"KernelShap, {_MANY_QUERIES} samples": lambda: shap.attribute(
            rows, target=target, n_samples=_MANY_QUERIES, perturbations_per_eval=_MANY_QUERIES
        ),
    }


def main() -> None:
    arguments = make_parser(__doc__, "data").parse_args()
    torch.set_num_threads(1)
    print_cells(["Table", "Method", "Gain", "MHE's lead", "Milliseconds a row"])
    print_cells(["---"] * 5)
    for name, make_problem in {"Titanic": titanic, "California": california}.items():
        with seeded_globally(0):
            problem = make_problem(arguments.data / "tables")
            _compare(name, problem)


def _compare(name: str, problem: Problem) -> None:
    network, rows, output, target = problem
    gains = {}
    for method, explain in methods(problem).items():
        start = time.process_time()
        attributions = explain()
        milliseconds = 1000 * (time.process_time() - start) / len(rows)
        gains[method] = relevance_gain(network, rows, attributions, target=target, output=output)
        lead = (gains["MHE"] - gains[method]).numpy()
        text = f"{lead.mean():+.4f} ± {sem(lead):.4f}" if lead.any() else ""
        print_cells([name, method, f"{gains[method].mean():.4f}", text, f"{milliseconds:.1f}"])


if __name__ == "__main__":
    main()
