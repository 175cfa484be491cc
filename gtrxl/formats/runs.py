"""Run folders of versions 1 and 2, as today's."""

import copy
import re
from typing import Any

VERSION = 3

_SECTIONS = ("env", "rollout", "inputs", "encoder", "core", "actor_critic", "ppo", "eval")


def upgraded_config(table: Any) -> Any:
    """If `table` is the config.json of an older run, the settings that mean the same today.

    Such a file holds every setting of its time, `tensorboard` among them, and none that is newer.
    """
    whole = isinstance(table, dict) and all(isinstance(table.get(s), dict) for s in _SECTIONS)
    if not whole or "tensorboard" not in table or "text_features" in table["env"]:
        return table
    new = copy.deepcopy(table)
    new["env"]["text_features"] = 0
    new["inputs"]["normalize_prev_rewards"] = False
    if new.get("network") or new["encoder"].get("kind", "default") != "default":
        new = with_own_network(new)
    if (optimizer := new.get("optimizer", {})).get("kind") == "muon":
        optimizer["kwargs"] = {"matrix_share": 1, "adam_share": 0.25} | optimizer.get("kwargs", {})
    for name, loss in new.get("aux", {}).items():
        if (loss.get("kind") or name) == "next_obs":
            loss["kwargs"] = {"symlog": False} | loss.get("kwargs", {})
    return new


def with_own_network(config: dict[str, Any]) -> dict[str, Any]:
    """Before version 3, the skip read the observation whatever the encoder was."""
    heads = config["actor_critic"]
    around = {"skip_around_encoder": bool(heads.get("max_skip_weights"))}
    return config | {"actor_critic": around | heads}


def upgraded_checkpoint(version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Checkpoint`, from those of one of this version."""
    if version < 2:
        fields = _from_version_1(fields)
    return fields


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

    moves = {
        "learner/kl_coef": "learner/algorithm/kl_coef",
        "actor/percept/": "actor/observation/",
        "tally/": "episodes/",
    }
    pattern = re.compile(f"^({'|'.join(moves)})")
    arrays = {pattern.sub(lambda m: moves[m[0]], name): x for name, x in old["arrays"].items()}
    if "episodes/total" in arrays:
        arrays["episodes/rounding"] = np.zeros_like(arrays["episodes/total"])
    return old | {"arrays": arrays, "own_parts": dict.fromkeys(old["own_parts"])}
