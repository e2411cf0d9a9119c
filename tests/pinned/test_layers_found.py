"""The layers and the grid that each family of models gets by default."""

import pytest
from architectures import ARCHITECTURES
from toys import images, may_warn

from captum_coiba import IBA, CoIBA
from captum_faithful.cam import GradCAM


# Only the places matter here, and not what random weights make of them.
@may_warn("The (target's score|activations|confidence|model's outputs)", "There is no signal")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_default_layers(name, stored):
    model = ARCHITECTURES[name].build().eval()
    x = images(2, (3, *ARCHITECTURES[name].size))
    order = [own for own, _ in model.named_modules()]
    found = {"GradCAM": list(GradCAM(model).attribute(x[:1], resolution="layer").shape[2:])}
    for kind in (CoIBA, IBA):
        record = kind(model).calibrate(x).explain(x[:1], n_updates=1, seed=0)
        # transformers renames the modules on the way to its blocks from release to release.
        layers = [
            _from_the_last_number(layer) if "transformers" in name else layer
            for layer in record.layers
        ]
        assert sorted(record.layers, key=order.index) == list(record.layers)
        found[kind.__name__] = [layers, list(record.grid_size), record.n_prefix_tokens, record.axes]
    assert found == stored("layers", name, found)


def _from_the_last_number(layer):
    parts = layer.split(".")
    return ".".join(parts[max(i for i, part in enumerate(parts) if part.isdigit()) :])
