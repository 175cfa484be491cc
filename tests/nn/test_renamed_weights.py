"""Weights of older run folders get the names that today's layers have."""

import json
from pathlib import Path

from gtrxl.formats import runs

FORMATS = Path(__file__).parents[1] / "formats"


def test_a_gtrxls_weights_move_with_their_optimiser_state_and_no_others_do():
    params, muon = "learner/variables/params", "learner/opt_state/inner_states/adam/0/mu"
    moves = {
        f"{params}/core/layers_1/attention/Wq": f"{params}/core/layers_1/attention/Wq",
        f"{params}/core/layers_1/attention/u": f"{params}/core/layers_1/attention/position/u",
        f"{muon}/core/layers_1/attention/scale": f"{muon}/core/layers_1/norm1/scale",
        f"{muon}/core/layers_1/attention/position/W": f"{muon}/core/layers_1/attention/position/W",
        f"{params}/own/layers_1/attention/bias": f"{params}/own/layers_1/attention/bias",
    }
    upgraded = runs.upgraded_checkpoint(2, {"arrays": moves})["arrays"]
    assert upgraded == {new: new for new in moves.values()}


def test_the_same_weights_stay_frozen():
    config = json.loads((FORMATS / "v2/config.json").read_text())
    config["freeze"] = ["encoder", "core/layers_0/attention", "core.layers_1.attention.Wr"]
    assert runs.upgraded_config(config)["freeze"] == [
        "encoder",
        "core/layers_0/attention",
        "core/layers_0/norm1",
        "core/layers_1/attention/position/Wr",
    ]
