import pytest
import torch

from captum_common.layers.responses import Response, arrange, cell_centres
from captum_common.layers.tokens import TokenMap


def test_a_token_is_drawn_in_its_own_cell_and_one_without_a_cell_nowhere():
    tokens = TokenMap("BTD", (1, 6), (2, 2), cells=(None, 3, 0, None, 2, 1))
    drawn = tokens.to_image(torch.arange(6.0).view(1, 6, 1))
    assert drawn[0, 0].tolist() == [[2, 5], [4, 1]]
    assert tokens.n_prefix == 1


def responses_from(order, grid, noise):
    """Two measurements of a class token, and of tokens that show the cells in this order."""
    places = torch.cat([torch.zeros(1, 2), cell_centres(grid)[order]]).double()
    weights = torch.arange(len(places)).clamp(max=1).double()
    return [Response(places + noise * torch.randn_like(places), weights) for _ in range(2)]


@pytest.mark.parametrize(
    ("split", "axes"),
    [((2, 7, 3, 7), (0, 2, 1, 3)), ((7, 2, 7, 3), (1, 3, 0, 2)), ((14, 21), (1, 0))],
)
def test_windows_and_strides_are_recovered_exactly_from_noisy_responses(split, axes):
    order = torch.arange(14 * 21).view(split).permute(axes).flatten()
    found = arrange(responses_from(order, (14, 21), noise=0.1), 2 / 3, None, None)
    assert torch.equal(found.patches, 1 + order.argsort().view(14, 21))


def test_any_other_order_is_recovered_from_sharp_responses_or_not_at_all():
    order = torch.randperm(64)
    found = arrange(responses_from(order, (8, 8), noise=0.01), 1, None, None)
    assert torch.equal(found.patches, 1 + order.argsort().view(8, 8))
    assert arrange(responses_from(order, (8, 8), noise=0.15), 1, None, None) is None
