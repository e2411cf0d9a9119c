import torch

from captum_common.layers.tokens import TokenMap


def test_a_token_is_drawn_in_its_own_cell_and_one_without_a_cell_nowhere():
    tokens = TokenMap("BTD", (1, 6), (2, 2), cells=(None, 3, 0, None, 2, 1))
    drawn = tokens.to_image(torch.arange(6.0).view(1, 6, 1))
    assert drawn[0, 0].tolist() == [[2, 5], [4, 1]]
    assert tokens.n_prefix == 1
