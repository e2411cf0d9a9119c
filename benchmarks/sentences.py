"""Compare the rankings of words that MHE and Captum's methods give for DistilBERT on SST-2.

Every method hides a token with [PAD]. The score uses a removal that none of them has seen: tokens
are deleted, so that the sentence gets shorter. It is the predicted class's log-odds with only the
top tokens left, minus its log-odds with just those deleted, averaged over several shares.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from captum.attr import KernelShap, LayerIntegratedGradients, Lime, ShapleyValueSampling
from scipy.stats import sem
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from captum_common.seeding import seeded_globally
from captum_mhe import MHE, LayerMHE

from .comparison import print_cells
from .protocol import cached_json, is_selected, make_parser

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The defaults were chosen on the sentences from number 500 on.
N_SENTENCES = 100
TOP_SHARES = (0.1, 0.2, 0.3, 0.5)
_ROWS_PER_PASS = 64


class Sentence:
    """This holds one sentence, and the model as a function of its tokens between the markers."""

    def __init__(self, model: Any, tokenizer: Any, text: str) -> None:
        self.embeddings = model.distilbert.embeddings
        self.ids = tokenizer(text, return_tensors="pt").input_ids
        self.tokens = self.ids[:, 1:-1]
        self.pad_id = tokenizer.pad_token_id
        self.reference = self._with_markers(torch.full_like(self.tokens, self.pad_id))
        self.n_queries = 0
        self._model = model
        self.target = int(self.logits(self.ids).argmax())

    def logits(self, ids: Tensor) -> Tensor:
        self.n_queries += len(ids)
        return self._model(ids).logits

    def log_odds(self, tokens: Tensor) -> Tensor:
        logits = self.logits(self._with_markers(tokens))
        return logits[:, self.target] - logits[:, 1 - self.target]

    def score(self, attributions: Tensor) -> float:
        """Return the score of one attribution for each token between the markers."""
        ranks = attributions.flatten().argsort(descending=True, stable=True).argsort()
        gaps = []
        for share in TOP_SHARES:
            is_top = ranks < max(round(share * len(ranks)), 1)
            with_top = self.log_odds(self.tokens[:, is_top])
            gaps.append(float(with_top - self.log_odds(self.tokens[:, ~is_top])))
        return float(np.mean(gaps))

    def _with_markers(self, tokens: Tensor) -> Tensor:
        ids = self.ids.expand(len(tokens), -1)
        return torch.cat([ids[:, :1], tokens, ids[:, -1:]], 1)


# A method is given a sentence and the number of queries that MHE has made on its ids.
Method = Callable[[Sentence, int], Tensor]


def on_ids(sentence: Sentence, _budget: int) -> Tensor:
    explainer = MHE(sentence.logits, signed=True)
    return explainer.attribute(sentence.ids, sentence.reference, sentence.target)[:, 1:-1]


def on_embeddings(kind: Any, sentence: Sentence, _budget: int, **options: Any) -> Tensor:
    explainer = kind(sentence.logits, sentence.embeddings, **options)
    return explainer.attribute(sentence.ids, sentence.reference, sentence.target).sum(-1)[:, 1:-1]


def by_sampling(kind: Any, sentence: Sentence, budget: int) -> Tensor:
    """Run one of Captum's black-box methods, on the log-odds and with no query for a marker."""
    # A sample of ShapleyValueSampling is a permutation, which costs a query for each token.
    n_samples = round(budget / sentence.tokens.numel()) if kind is ShapleyValueSampling else budget
    return kind(sentence.log_odds).attribute(
        sentence.tokens, sentence.pad_id, n_samples=n_samples, perturbations_per_eval=_ROWS_PER_PASS
    )


METHODS: dict[str, Method] = {
    "MHE": on_ids,
    "LayerMHE": partial(on_embeddings, LayerMHE, signed=True),
    "LayerIntegratedGradients": partial(on_embeddings, LayerIntegratedGradients),
    "KernelShap": partial(by_sampling, KernelShap),
    "Lime": partial(by_sampling, Lime),
    "ShapleyValueSampling": partial(by_sampling, ShapleyValueSampling),
}


def measure(method: Method, sentence: Sentence, budget: int, seed: int) -> list[float]:
    """Return the score, the number of queries and the seconds of processor time."""
    sentence.n_queries = 0
    start = time.process_time()
    with seeded_globally(seed):
        attributions = method(sentence, budget)
    costs = [sentence.n_queries, time.process_time() - start]
    return [sentence.score(attributions), *costs]


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--limit", type=int, default=N_SENTENCES)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    lines = (arguments.data / "text/sst2-dev-600.tsv").read_text(encoding="utf-8").splitlines()

    # The first two rows always run, since the others are compared with them.
    names = [*list(METHODS)[:2], *(n for n in list(METHODS)[2:] if is_selected(n, arguments))]
    rows: dict[str, list[list[float]]] = {name: [] for name in names}
    for number, line in enumerate(lines[: arguments.limit]):
        sentence = Sentence(model, tokenizer, line.partition("\t")[0])
        for name in names:
            budget = 0 if name == "MHE" else int(rows["MHE"][-1][1])
            compute = partial(measure, METHODS[name], sentence, budget, seed=number)
            file = arguments.cache / "sentences" / name / f"{number}.json"
            rows[name].append(cached_json(file, compute, arguments.again))
    _print_table({name: np.array(row).T for name, row in rows.items()})


def _print_table(columns: dict[str, np.ndarray]) -> None:
    print_cells(["Method", "Score", "Queries", "Seconds", "LayerMHE's lead", "MHE's lead"])
    print_cells(["---"] * 6)
    for name, (scores, queries, seconds) in columns.items():
        leads = [columns[ours][0] - scores for ours in ("LayerMHE", "MHE")]
        texts = [f"{lead.mean():+.2f} ± {sem(lead):.2f}" if lead.any() else "" for lead in leads]
        means = [f"{scores.mean():.2f}", f"{queries.mean():.0f}", f"{seconds.mean():.1f}"]
        print_cells([name, *means, *texts])


if __name__ == "__main__":
    main()
