"""Test whether `LLMAttribution` finds the word of a prompt that decides each of GPT-2's tokens.

Each answer follows from one or two words of its prompt, such as a language from a country. Every
word of the prompt is a part, and is hidden by an ellipsis.
"""

import time
from functools import partial
from typing import Any

import torch
from captum.attr import FeatureAblation, ShapleyValueSampling, TextTemplateInput
from transformers import AutoModelForCausalLM, AutoTokenizer

from captum_common.seeding import seeded_globally
from captum_mhe import MHE, LLMAttribution

from .comparison import print_cells
from .protocol import cached_json, is_selected, make_parser

MODEL = "openai-community/gpt2"
# Each case is a prompt, an answer, and for some of the answer's tokens the word that decides it.
CASES = (
    ("She grew up in France so she speaks fluent", " French", {" French": "France"}),
    ("The capital of Japan is the city of", " Tokyo", {" Tokyo": "Japan"}),
    ("He tuned his violin and began playing the", " violin", {" violin": "violin"}),
    (
        "They visited Italy and Spain and learned to speak",
        " Italian and Spanish",
        {" Italian": "Italy", " Spanish": "Spain"},
    ),
    (
        "We bought apples and milk today and then put away the",
        " apples and milk",
        {" apples": "apples", " milk": "milk"},
    ),
    (
        "Trains go from Germany to Russia and so link the capitals",
        " Berlin and Moscow",
        {" Berlin": "Germany", " Moscow": "Russia"},
    ),
)
METHODS = {
    "MHE": MHE,
    "ShapleyValueSampling": ShapleyValueSampling,
    "FeatureAblation": FeatureAblation,
}


def measure(kind: Any, model: Any, tokenizer: Any, case: Any) -> list[float]:
    """Return how many causes were found, how many there are, the queries, and the seconds."""
    text, answer, causes = case
    words = text.split()
    prompt = TextTemplateInput(" ".join(["{}"] * len(words)), words, ["..."] * len(words))
    passes = []
    start = time.process_time()
    with model.lm_head.register_forward_hook(lambda *_: passes.append(1)), seeded_globally(0):
        explainer = LLMAttribution(kind(model), tokenizer)
        result = explainer.attribute(prompt, answer, forward_in_tokens=False)
    seconds = time.process_time() - start

    tokens = [tokenizer.decode(token) for token in tokenizer.encode(answer)]
    top_parts = dict(zip(tokens, result.token_attr.argmax(1), strict=True))
    n_found = sum(words[top_parts[token]] == word for token, word in causes.items())
    return [n_found, len(causes), len(passes), seconds]


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print_cells(["Method", "Causes found", "Queries a prompt", "Seconds a prompt"])
    print_cells(["---"] * 4)
    for name, kind in METHODS.items():
        if not is_selected(name, arguments):
            continue
        rows = []
        for number, case in enumerate(CASES):
            file = arguments.cache / "prompts" / name / f"{number}.json"
            compute = partial(measure, kind, model, tokenizer, case)
            rows.append(cached_json(file, compute, arguments.again))
        n_found, n_causes, n_queries, seconds = map(sum, zip(*rows, strict=True))
        means = [f"{n_queries / len(CASES):.0f}", f"{seconds / len(CASES):.1f}"]
        print_cells([name, f"{n_found} of {n_causes}", *means])


if __name__ == "__main__":
    main()
