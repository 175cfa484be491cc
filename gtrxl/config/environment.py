"""The settings that say which tasks a run trains on, and how it is evaluated."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, JsonValue, model_validator

from gtrxl.config.files import overlay
from gtrxl.config.section import Count, Kwargs, Section, Size

Tasks = dict[str, tuple[Any, dict[str, Any]]]  # an environment and its arguments, by name


class TaskConfig(Section):
    id: str | None = None
    """The task's environment, if not env.id."""
    kwargs: Kwargs = Field(default={})
    """Its arguments. For env.id, those that differ from env.kwargs."""

    def over(self, env: Any, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Its environment and arguments, in a run that has these."""
        kept = dict(kwargs) if self.id in (None, env) else {}
        return self.id or env, overlay(kept, self.kwargs) if self.kwargs else kept


class MixedTaskConfig(TaskConfig):
    share: Size = 1
    """Its share of rollout.num_envs, against the others'."""


class CurriculumConfig(Section):
    argument: str | None = None
    """The argument of the environment that a curriculum moves on."""
    values: tuple[JsonValue, ...] = ()
    """Its value at each stage."""
    metric: str = "charts/episodic_return"
    """The metric of training that ends a stage, such as info/success."""
    threshold: float | None = None
    """A stage ends when the metric is at least this."""
    episodes: Size = 100
    """The metric is a mean over at least this many of the stage's latest episodes."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = self.argument is not None, bool(self.values), self.threshold is not None
        if any(given) and not all(given):
            raise ValueError("env.curriculum needs an argument, its values and a threshold")
        if self.metric.startswith("eval/"):
            raise ValueError(
                f"env.curriculum.metric is {self.metric}, but evaluation is on the last stage. "
                "Name a metric of training, such as info/success"
            )
        return self


class EnvConfig(Section):
    id: str | None = None
    """A gymnasium id, suite/Name, or package.module:Name."""
    kwargs: Kwargs = Field(default={})
    """Arguments of the environment."""
    bootstrap_truncated: bool = True
    """Treat a time limit as an interruption, not as an ending."""
    action_mask_key: str | None = "action_mask"
    """Where the action mask is, in a Dict observation or in info."""
    privileged: tuple[str, ...] = ()
    """Keys of a Dict observation or of info that only the critic and auxiliary losses read."""
    num_symbols: Size | None = None
    """Read each number of an integer Box as one of this many symbols, one-hot; 11 for MiniGrid."""
    text_features: Count = 128
    """How many numbers stand for each text in the observation; 0 leaves text out."""
    async_workers: bool = False
    """Step each gymnasium environment in a spawned process of its own."""
    episodes_per_task: Size = 1
    """RL²: the task, the memory and the return go on through this many episodes."""
    mix: dict[str, MixedTaskConfig] = Field(default={})
    curriculum: CurriculumConfig = CurriculumConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_names("env.mix", self.mix)
        if (argument := self.curriculum.argument) in self.kwargs:
            raise ValueError(f"env.kwargs.{argument} is set, but env.curriculum gives its values")
        return self

    @property
    def name(self) -> str | None:
        """Its id; or its mixture's names, if each has an id of its own."""
        is_named = self.mix and all(task.id for task in self.mix.values())
        return self.id or ("+".join(self.mix) if is_named else None)

    def kwargs_at(self, stage: int = -1) -> dict[str, Any]:
        """The arguments at a stage of the curriculum, by default the last."""
        argument, values = self.curriculum.argument, self.curriculum.values
        return self.kwargs | ({argument: values[stage]} if argument else {})

    def tasks(self, env: Any = None, stage: int = -1) -> Tasks:
        """Those of the mixture, or else one without a name. `env` takes the place of the id."""
        base = self.id if env is None else env, self.kwargs_at(stage)
        return {name: self.mix[name].over(*base) for name in sorted(self.mix)} or {"": base}


class EvalEnvConfig(TaskConfig):
    id: str | None = None
    """The environment to evaluate on during training, if not the training one."""
    kwargs: Kwargs = Field(default={})
    """Its arguments. For the training environment, those that differ from env.kwargs."""
    mix: dict[str, TaskConfig] = Field(default={})

    def tasks(self, trained: EnvConfig, env: Any = None) -> Tasks:
        """Its own; or the training ones at their last stage, with its arguments laid over."""
        if self.mix or self.id:
            base = self.over(trained.id if env is None else env, trained.kwargs_at())
            return {name: task.over(*base) for name, task in self.mix.items()} or {"": base}
        return {name: self.over(*task) for name, task in trained.tasks(env).items()}


class EvalConfig(Section):
    every: Count = 0
    """Updates between evaluations during training; 0 for none."""
    num_episodes: Size = 20
    """Episodes in each, of each task."""
    deterministic: bool = True
    """Take the likeliest action, or sample."""
    max_steps: Size = 10_000
    """Cut an episode off here, with a notice."""
    metric: str = "episodic_return"
    """The evaluation's metric by which a checkpoint is the best, such as success."""
    minimize: bool = False
    """Whether the best is the lowest."""
    env: EvalEnvConfig = EvalEnvConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_names("eval.env.mix", self.env.mix)
        return self


def _check_names(key: str, mix: Mapping[str, Any]) -> None:
    if bad := [name for name in mix if "/" in name or not name]:
        raise ValueError(f"{key} has the name {bad[0]!r}, but a name is a word with no / in it")
