"""Every metric's score, on a tiny model."""

import pytest
import torch
from captum.attr import Saliency
from toys import TinyViT, Wrapped, images

import captum_metrics as m

X = images(dtype=torch.float64)
MAPS, OTHERS = (images(2, (1, 16, 16), seed, torch.float64) + 0.5 for seed in (1, 2))
BOXES = [torch.tensor([[2, 3, 9, 12]]), torch.tensor([[0, 0, 4, 4], [8, 6, 16, 14]])]
LEVEL = (
    TinyViT().double()(images(8, seed=3).double()).detach().mean(0)
)  # so that no class dominates
WITH_A_MODEL = {
    "dis": {},
    "dis absolute": {"sign": "absolute", "baselines": -1.0},
    "dis sigmoid": {"output": "sigmoid"},
    "average_drop": {},
    "average_increase": {"target": [0, 1]},
    "pnn": {},
    "pnn_parts": {},
    "pnn_sweep": {},
    "deletion": {},
    "deletion mhe": {"protocol": "mhe"},
    "deletion_curve": {},
    "insertion": {},
    "insertion mhe": {"protocol": "mhe"},
    "insertion_curve": {},
    "road": {},
    "road lerf": {"order": "lerf", "score": "confidence"},
    "sensitivity_n": {},
}
WITHOUT = {
    "area": lambda: m.area(MAPS),
    "ehr": lambda: m.ehr(MAPS, BOXES),
    "pointing_game": lambda: m.pointing_game(MAPS, BOXES, tolerance=2),
    "energy_pointing_game": lambda: m.energy_pointing_game(MAPS, BOXES),
    "ssim": lambda: m.ssim(MAPS, MAPS + OTHERS),
    "sanity_check": lambda: m.sanity_check(Saliency, TinyViT().double(), X),
    "sensitivity_n_levels": lambda: torch.tensor(m.sensitivity_n_levels((224, 224))),
    "group_by_confidence": lambda: m.group_by_confidence(
        MAPS.flatten(), X[0, :2].sigmoid().flatten()
    ),
}


def parts(result):
    return result._asdict() if isinstance(result, tuple) else {"score": result}


@pytest.mark.parametrize("name", WITH_A_MODEL)
def test_the_metrics_that_run_the_model(name, check_numbers):
    model = Wrapped(TinyViT().double(), lambda logits: 1.5 * (logits - LEVEL))
    result = getattr(m, name.split()[0])(model, X, MAPS, **WITH_A_MODEL[name])
    check_numbers("metrics", name, parts(result), tolerance=1e-4)


@pytest.mark.parametrize("name", WITHOUT)
def test_the_other_metrics(name, check_numbers):
    check_numbers("metrics", name, parts(WITHOUT[name]()), tolerance=1e-4)
