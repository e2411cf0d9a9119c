"""Compare CoIBA on ViT-B with LeGrad and with FullGrad+."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_coiba.baselines import FullGradPlus, LeGrad
from captum_faithful import (
    LoadedModel,
    Results,
    load_model,
    read_dataset,
    read_image,
    register_method,
    register_metric,
)
from captum_faithful.datasets import Sample

from .comparison import (
    CURVE_TITLES,
    Curves,
    Row,
    draw_sheet,
    evaluate_method,
    make_row,
    print_paired,
    print_table,
    row_folder,
)
from .protocol import (
    SPLITS,
    cached_json,
    imagenet_samples,
    is_selected,
    load_inputs,
    load_vit,
    make_parser,
    photo_statistics,
)

N_IMAGES = 40
N_FEW_IMAGES = 12  # The variants, the stability and SigLIP are measured on these alone.
N_SHEET_IMAGES = 24
# The baseline -1 is black for both models, whose mean and std are 0.5.
DELETION = "deletion:baselines=-1.0,steps=7"
INSERTION = "insertion:steps=7"
GAIN = "relevance_gain:steps=4"
PAIRED_TITLES = ("ins - del", "relevance_gain", "in box")
SHEET_ROWS = ("CoIBA", "LeGrad")
STABILITY_TITLES = ("seeds", "contrast")
_METHOD = "candidate"  # Each row's explainer is registered under this name in its turn.


class Candidate(NamedTuple):
    """A candidate says how a row's explainer is built, and how many images it explains."""

    explainer_class: Callable[[nn.Module], Any]
    n_images: int
    calibrates_on_photos: bool = False


CANDIDATES = {
    "CoIBA": Candidate(CoIBA, N_IMAGES),
    "LeGrad": Candidate(LeGrad, N_IMAGES),
    "FullGrad+": Candidate(FullGradPlus, N_IMAGES),
    "CoIBA, bfloat16": Candidate(partial(CoIBA, dtype="bfloat16"), N_FEW_IMAGES),
    "CoIBA, 32 photos": Candidate(CoIBA, N_FEW_IMAGES, calibrates_on_photos=True),
}


class Trial:
    """A trial measures one candidate. Its measurements share a results folder, and so the maps."""

    def __init__(self, name: str, model: LoadedModel, arguments: argparse.Namespace) -> None:
        self._model = model
        self._arguments = arguments
        self._out = row_folder(arguments, "coiba", name)
        self._candidate = CANDIDATES[name]

    def quality(self, samples: Sequence[Sample]) -> Row:
        """Return the areas under the curves, the gain, and how much of the map is in the box."""
        prefix = "bfloat16_" if self._arguments.bfloat16 else ""
        curves = Curves(prefix + DELETION, prefix + INSERTION)
        gain = prefix + GAIN
        results = self._evaluate([*curves, gain], samples)
        columns = {
            **curves.columns(results, _METHOD),
            "relevance_gain": results.scores(_METHOD, gain),
        }
        row = make_row(columns, results, samples)
        for sample in samples:
            heat = results.map(_METHOD, sample.name)
            row[sample.name]["in box"] = share_of_top_fifth_in_box(heat, sample)
        return row

    def stability(self, samples: Sequence[Sample]) -> Row:
        """Return how well two seeds' maps agree, and how well the maps tell classes apart."""
        results = self._evaluate(["seed_agreement"], samples)
        row = make_row({"seeds": results.scores(_METHOD, "seed_agreement")}, results, samples)
        file = self._out / f"contrast-{self._arguments.split}.json"
        contrasts = cached_json(file, partial(self._class_contrasts, samples), again=False)
        for sample, contrast in zip(samples, contrasts, strict=True):
            row[sample.name]["contrast"] = contrast
        return row

    def maps(self, samples: Sequence[Sample]) -> list[Tensor]:
        results = self._evaluate(["area"], samples)
        return [results.map(_METHOD, sample.name) for sample in samples]

    def _statistics_file(self) -> Path | None:
        if not self._candidate.calibrates_on_photos:
            return None
        return photo_statistics(self._model, self._arguments)

    def _evaluate(self, metric_names: Sequence[str], samples: Sequence[Sample]) -> Results:
        factory = partial(build_explainer, self._candidate, self._statistics_file())
        register_method(_METHOD, factory)
        return evaluate_method(_METHOD, metric_names, self._model, samples, self._out)

    def _class_contrasts(self, samples: Sequence[Sample]) -> list[float]:
        """Call the metric directly, since `evaluate` would put other images into the mosaics."""
        network = self._model.module
        images = load_inputs(self._model, *samples)
        with torch.no_grad():
            classes = logits_of(network, images, self._arguments.bfloat16).argmax(1)
        explainer = build_explainer(self._candidate, self._statistics_file(), network)
        return metrics.class_contrast(explainer.attribute, images, classes, seed=0).tolist()


def main() -> None:
    arguments = parse_arguments()
    samples = imagenet_samples(arguments.data, arguments.split)
    if arguments.siglip:
        model = load_siglip(arguments.data)
        samples = samples[:N_FEW_IMAGES]
        arguments.cache /= "siglip"
    else:
        model = load_vit()
    register_bfloat16_metrics()

    names = [name for name in CANDIDATES if is_selected(name, arguments)]
    trials = {name: Trial(name, model, arguments) for name in names}
    if arguments.sheet:
        shown = samples[:N_SHEET_IMAGES]
        maps = {name: trials[name].maps(shown) for name in SHEET_ROWS}
        draw_sheet(model, shown, maps).savefig(arguments.sheet, dpi=100)
        return

    quality = {}
    for name, trial in trials.items():
        quality[name] = trial.quality(samples[: CANDIDATES[name].n_images])
    print_table(quality, (*CURVE_TITLES, "relevance_gain", "in box"))
    for name in names:
        if name != "CoIBA":
            print_paired(quality, "CoIBA", name, *PAIRED_TITLES)
    if "CoIBA" in trials:
        stability = trials["CoIBA"].stability(samples[:N_FEW_IMAGES])
        print_table({"CoIBA": stability}, STABILITY_TITLES)


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--split", choices=SPLITS, default="report")
    parser.add_argument("--sheet", type=Path, help="only draw the first maps, into this JPEG file")
    parser.add_argument("--siglip", action="store_true", help="on its image tower, zero-shot")
    parser.add_argument("--bfloat16", action="store_true", help="for scoring the maps")
    arguments = parser.parse_args()
    if arguments.sheet and arguments.rows:
        parser.error("--sheet draws CoIBA and LeGrad, so leave --rows out")
    return arguments


def load_siglip(data: Path) -> LoadedModel:
    """Load SigLIP as a zero-shot classifier: a softmax over the first 100 images' classes."""
    dataset = read_dataset(data / "imagenet")
    labels = [sample.annotation().labels[0] for sample in dataset.samples[:100]]
    class_names = sorted({dataset.classes[label].name for label in labels})
    # An ImageNet class's name lists synonyms between commas.
    nouns = [name.split(",")[0].lower() for name in class_names]
    prompts = [f"This is a photo of a {noun}." for noun in nouns]
    model = load_model(
        "hf:google/siglip-base-patch16-224", prompts=prompts, output="logits", device="cpu"
    )
    # The explainers ask the network itself, and SigLIP would tell them to take a sigmoid.
    model.module.output_kind = "logits"
    return model


def build_explainer(candidate: Candidate, statistics: Path | None, network: nn.Module) -> Any:
    explainer = candidate.explainer_class(network)
    if statistics is not None:
        explainer.load_statistics(statistics)
    return explainer


def share_of_top_fifth_in_box(heat: Tensor, sample: Sample) -> float:
    """Return the share of the top fifth of a map's pixels that lies in any of the sample's boxes.

    The map is square, and covers the whole photo.
    """
    width, height = read_image(sample.path, upright=False).size
    top_pixels = heat.flatten().topk(heat.numel() // 5).indices
    rows, columns = torch.unravel_index(top_pixels, heat.shape)
    # The boxes refer to the photo's own pixels, so the centres of the map's are taken there.
    x = (columns + 0.5) / len(heat) * width
    y = (rows + 0.5) / len(heat) * height
    is_inside = torch.zeros(len(top_pixels), dtype=torch.bool)
    for box in sample.annotation().boxes:
        is_inside |= (box.x0 <= x) & (x < box.x1) & (box.y0 <= y) & (y < box.y1)
    return float(is_inside.float().mean())


def register_bfloat16_metrics() -> None:
    """Register metrics that run the model in bfloat16, while the maps are made in float32."""
    for metric in (metrics.deletion, metrics.insertion, metrics.relevance_gain):
        register_metric(
            f"bfloat16_{metric.__name__}",
            partial(score_in_bfloat16, metric),
            higher_is_better=metric is not metrics.deletion,
        )


def score_in_bfloat16(
    metric: Callable[..., Tensor],
    network: nn.Module,
    inputs: Tensor,
    attributions: Tensor,
    target: Tensor,
    **options: Any,
) -> Tensor:
    """Score the class that is predicted in bfloat16. The `target` from float32 is not used."""
    return metric(partial(logits_of, network, in_bfloat16=True), inputs, attributions, **options)


def logits_of(network: nn.Module, images: Tensor, in_bfloat16: bool) -> Tensor:
    with torch.autocast("cpu", enabled=in_bfloat16):
        output = network(images)
    # A Hugging Face model wraps its logits in a record.
    logits = output if isinstance(output, Tensor) else output.logits
    return logits.float()


if __name__ == "__main__":
    main()
