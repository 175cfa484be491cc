"""The defaults that a study's folder began with. Its study is always read against them."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from gtrxl.config.files import flatten, merge
from gtrxl.config.implied import NO_MEMORY
from gtrxl.config.presets import PRESETS, expand
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.formats.runs import LATER, filled
from gtrxl.formats.studies import VERSION, pinned_settings, replaced_whole
from gtrxl.storage.source import with_source
from gtrxl.study.identity import BOOKKEEPING
from gtrxl.study.schema import Settings


@dataclass(frozen=True)
class Defaults:
    version: int  # of the format in which the folder began
    settings: dict[str, Any]
    presets: dict[str, dict[str, Any]]
    prune: bool  # in tuning

    @classmethod
    def today(cls) -> Self:
        settings = Config().model_dump(mode="json", exclude=set(BOOKKEEPING))
        del settings["rollout"]["num_steps"]  # which follows other settings
        return cls(VERSION, settings, dict(PRESETS), prune=False)

    def preset(self, settings: Settings) -> Settings:
        """What the preset named in `settings` sets. One that the folder lacks is today's."""
        name = settings.get("preset")
        stored = self.presets.get(str(name).strip().lower())
        return expand({"preset": name}) if stored is None else flatten(stored)

    def lay(self, lower: Settings, upper: Settings) -> Settings:
        """A preset above takes the place of one below, and overrides the keys below too."""
        preset = self.preset(upper)
        gone = {key for key in lower if any(f"{k}.".startswith(f"{key}.") for k in preset)}
        gone |= {key for key in lower if key.rpartition(".")[0] in preset}  # of a loss that is off
        gone |= replaced_whole(self.version, lower, upper)
        return merge({key: value for key, value in lower.items() if key not in gone}, upper)

    def config(self, settings: Settings) -> Config:
        """The effective config of a trial with these settings."""
        own = {key: value for key, value in settings.items() if key != "preset"}
        preset = self.preset(settings)
        own = {key: preset[key] for key in NO_MEMORY if preset.get(key)} | own  # no rule undoes it
        beneath = merge(flatten(filled(self.settings, LATER)), preset)
        config = Config.from_dict(own, beneath=beneath)
        if self.version < VERSION:  # it had fewer settings, and no rule that fills in others
            whole = Config.from_dict(merge(beneath, own))
            pinned = flatten(pinned_settings(self.version, whole.to_dict()))
            values = whole.flat()
            config = Config.from_dict(values | pinned | {k: values[k] for k in own if k in values})
        with suppress(UsageError):  # a source that cannot be read is named when trials are checked
            config = with_source(config)
        return config.effective()
