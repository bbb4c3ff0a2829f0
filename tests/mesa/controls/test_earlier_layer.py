import copy

import pytest
from torch import nn

from mesa_lit.core.errors import InputError
from mesa_lit.mesa.controls.findings import make_earlier_pair
from mesa_lit.mesa.pairs import Pair, slate


def make_policy():
    body = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    return nn.Sequential(nn.Flatten(), nn.Sequential(body), nn.Linear(8, 2))


@pytest.mark.parametrize("layer", ["1", "1.0", "1.0.3"])
def test_container_with_the_same_output_is_not_an_earlier_layer(layer):
    pair = Pair(make_policy(), make_policy(), layer=layer, basis_seeds=slate(2))
    assert make_earlier_pair(pair).layer == "1.0.1"


def test_observation_is_not_an_earlier_layer():
    with pytest.raises(InputError, match="no hidden layer before 1.0.1"):
        make_earlier_pair(Pair(make_policy(), make_policy(), layer="1.0.1"))


def test_layer_that_fine_tuning_left_unchanged_is_refused():
    collapsed = copy.deepcopy(protected := make_policy())
    nn.init.normal_(collapsed[1][0][2].weight)
    with pytest.raises(InputError, match="do not differ at 1.0.1"):
        make_earlier_pair(Pair(protected, collapsed, basis_seeds=slate(2), donor_mode="live"))
