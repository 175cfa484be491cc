"""A warm start begins as the policy of its source, so the source's config shapes its network."""

import json
from typing import Any

from gtrxl.config.files import merge
from gtrxl.config.implied import FEEDBACK
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.folder import read_record

SHAPING = ("inputs.", "encoder.", "core.", "actor_critic.", "network")
SHAPING_SPACES = ("env.num_symbols", "env.text_features", "env.privileged")
ONLY_SPEED = ("core.remat", "core.implementation")

Source = tuple[Config, Checkpoint]


def read_source(config: Config) -> Source:
    """The config and the chosen checkpoint of `init_from`."""
    try:
        source = read_record(str(config.init_from)).at(config.init_checkpoint)
    except UsageError as error:
        raise UsageError(f"init_from: {error}") from None
    if source.last is None:
        raise UsageError(f"init_from: {config.init_from} has no checkpoint yet")
    return source.config, source.last


def with_source(config: Config, own_network: bool = False, agent: Source | None = None) -> Config:
    """With what shapes the network taken from an `agent` or `init_from`, unless it was given.

    A stored config has given every setting, so resuming does not need the source.
    """
    ours = _shaping(config)
    if not (agent or config.init_from) or ours.keys() <= config.given:
        return config
    source, checkpoint = agent or read_source(config)
    if "network" in checkpoint.own_parts and not (own_network or "network" in config.given):
        raise UsageError(
            f"init_from, {config.init_from or 'the agent'}, was trained with its own network=; "
            "pass the same one, or network=gtrxl.build_network for the usual one"
        )
    theirs = _shaping(source)
    if '"Text"' not in json.dumps(checkpoint.spec):  # it saw no text, so it has no say in that
        del theirs["env.text_features"]
    if config.env.episodes_per_task > 1 and source.env.episodes_per_task == 1:  # RL² needs them
        theirs |= {key: ours[key] for key in FEEDBACK}
    if own_network:
        del theirs["network"]
    given = {key: value for key, value in ours.items() if key in config.given}
    merged = config.updated(merge(theirs, given))
    for key, name in merged.imports().items():
        if (
            not agent and name not in config.imports().values()
        ):  # a folder may come from someone else
            raise UsageError(
                f"the {key} of init_from, {config.init_from}, is {name}, and importing that would "
                f"run its code. Set {key}, to that if you trust the folder"
            )
    return merged


def _shaping(config: Config) -> dict[str, Any]:
    return {
        key: value
        for key, value in config.flat().items()
        if key.startswith((*SHAPING, *SHAPING_SPACES)) and key not in ONLY_SPEED
    }
