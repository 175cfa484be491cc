"""Run folders of versions 1 and 2, as today's."""

import copy
import json
import re
from pathlib import Path
from typing import Any

VERSION = 3

_SECTIONS = ("env", "rollout", "inputs", "encoder", "core", "actor_critic", "ppo", "eval")
# Settings that came later, as they must be for what was stored without them.
LATER = {
    "inputs": {"symbols": False, "symbol_counts": 0},
    "actor_critic": {"pointer": False, "pointer_radius": 0},
    "ppo": {"kl_limit": None},
    "aux": {"reward": False, "rnd": False},
}


def first_defaults() -> dict[str, Any]:
    """The "settings" and "presets" of the releases that wrote versions 1 and 2."""
    return dict(json.loads(Path(__file__).with_name("first_defaults.json").read_bytes()))


def filled(table: Any, defaults: Any) -> Any:
    """With the entries of `defaults` that it lacks, at any depth."""
    if not (isinstance(table, dict) and isinstance(defaults, dict)):
        return table
    return defaults | {key: filled(x, defaults.get(key)) for key, x in table.items()}


def upgraded_config(table: Any) -> Any:
    """If `table` is the config.json of an older run, the settings that mean the same today.

    Such a file holds every setting of its time, among them `tensorboard`, which is now gone.
    """
    whole = isinstance(table, dict) and all(isinstance(table.get(s), dict) for s in _SECTIONS)
    if not whole or not table.keys() & {"tensorboard", "keep_checkpoints"}:
        return table
    if "tensorboard" not in table:
        return filled(table, LATER)
    new = copy.deepcopy(filled(filled(table, LATER), first_defaults()["settings"]))
    if new.pop("tensorboard") and "tensorboard" not in new["loggers"]:
        new["loggers"].append("tensorboard")
    new["env"]["text_features"] = 0
    new["inputs"]["normalize_prev_rewards"] = False
    if new["network"] or new["encoder"]["kind"] != "default":
        new = with_own_network(new)
    if (optimizer := new["optimizer"])["kind"] == "muon":
        optimizer["kwargs"] = {"matrix_share": 1, "adam_share": 0.25} | optimizer["kwargs"]
    if new["core"].get("kind") == "gtrxl" and new.get("freeze"):
        new["freeze"] = _frozen_parts(new["freeze"], new["core"]["norm_position"])
    if new["core"].get("kind") == "lstm":
        new["core"]["forget_bias"] = 0.0
    for name, loss in new["aux"].items():
        if loss and (loss.get("kind") or name) == "next_obs":
            loss["kwargs"] = {"symlog": False} | loss.get("kwargs", {})
    return new


def with_own_network(config: dict[str, Any]) -> dict[str, Any]:
    """Before version 3, the skip read the observation whatever the encoder was."""
    heads = config["actor_critic"]
    around = {"skip_around_encoder": bool(heads.get("max_skip_weights"))}
    return config | {"actor_critic": around | heads}


def _frozen_parts(names: list[str], norm_position: str) -> list[str]:
    """Today's names for the same weights. Attention used to hold the norm before it."""
    parts = []
    for name in names:
        path = name.strip("/ ").replace(".", "/")
        if not (found := re.fullmatch(r"(.*/layers_\d+)/attention(?:/(.+))?", path)):
            parts.append(name)
        elif found[2]:
            parts.append(f"{found[1]}/{_place_in_layer(found[2])}")
        else:
            parts += [name, f"{found[1]}/norm1"] if norm_position == "pre" else [name]
    return parts


def _place_in_layer(name: str) -> str:
    """Where a weight is today that was `name` within a GTrXL's attention before version 3."""
    if name in ("scale", "bias"):
        return f"norm1/{name}"
    stays = name.split("/")[0] in ("Wq", "Wk", "Wv", "Wo", "position")
    return f"attention/{name}" if stays else f"attention/position/{name}"


def upgraded_checkpoint(version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Checkpoint`, from those of one of this version."""
    if version < 2:
        fields = _from_version_1(fields)
    if version < 3:
        fields = _from_version_2(fields)
    return fields


def _from_version_2(old: dict[str, Any]) -> dict[str, Any]:
    """Moves the actor's carry, and each GTrXL layer's weights with their optimiser's state."""
    layer = re.compile(r".*?/params/(.*layers_\d+)/attention/Wq")
    layers = {found[1] for name in old["arrays"] if (found := layer.fullmatch(name))}

    def renamed(name: str) -> str:
        if name.startswith(("actor/history/", "actor/keys")):
            return name.replace("actor/", "actor/carry/", 1)
        for path in layers:
            before, found, within = name.partition(f"/{path}/attention/")
            if found:
                return f"{before}/{path}/{_place_in_layer(within)}"
        return name

    return old | {"arrays": {renamed(name): x for name, x in old["arrays"].items()}}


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
