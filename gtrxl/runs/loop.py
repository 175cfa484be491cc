"""The host loop: compiled updates, with logging, saving and stopping between them."""

import inspect
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from gtrxl.agents.agent import Agent, describe_size
from gtrxl.agents.player import Player, as_rows
from gtrxl.config.environment import EvalConfig
from gtrxl.console import say
from gtrxl.errors import DivergedError, Interrupted, UsageError
from gtrxl.runs.checkpoints import as_checkpoint, restore
from gtrxl.runs.curriculum import last_stage, next_stage
from gtrxl.runs.loggers import Loggers
from gtrxl.runs.progress import ProgressBar
from gtrxl.runs.run import Run
from gtrxl.signals import Stop, deferred_signals
from gtrxl.storage.files import Claim
from gtrxl.storage.folder import Record
from gtrxl.storage.history import Entry, same_task, score_key
from gtrxl.storage.metrics import HELD_OUT, Row, as_arrays
from gtrxl.storage.writer import Writer
from gtrxl.training.demonstrations import Demonstrations
from gtrxl.training.devices import is_first_host, largest_of_hosts
from gtrxl.training.learning import State
from gtrxl.training.trainer import Trainer

Callback = Callable[[Row, Agent], Any]
HELD_OUT_EVERY = 10


@dataclass
class Loop:
    """One stretch of training. `state`, `agent` and the record's rows are of its last update."""

    trainer: Trainer
    record: Record  # to go on from
    stretch: Entry  # what the history is to say of it
    run_dir: Path | None
    loggers: Sequence[Any] = ()
    callback: Callback | None = None
    progress: bool = False
    claim: Claim | None = None  # on its folder; only the first host has one

    def __post_init__(self) -> None:
        config, self.update = self.trainer.config, self.record.update
        given = list(self.loggers) if isinstance(self.loggers, list | tuple) else [self.loggers]
        given += [ProgressBar] if self.progress else []
        self.logger = Loggers(config, given, self.record.folder, self.update * config.batch_size)
        if self.callback is not None:
            _require_callback(self.callback)
        if config.env.curriculum.values:
            self.trainer.enter(last_stage(config.env.curriculum, self.record.rows))
        if config.eval.metric != EvalConfig().metric and not self._every:
            raise UsageError(
                "eval.metric is set, but eval.every is 0, so nothing would be evaluated"
            )

    @property
    def _every(self) -> int:
        """Updates between evaluations. Imitation always reports its held-out loss."""
        imitates = isinstance(self.trainer.source, Demonstrations)
        return self.trainer.config.eval.every or HELD_OUT_EVERY * imitates

    @property
    def done(self) -> bool:
        return self.update >= self.trainer.config.num_updates

    def run(self) -> Run:
        with deferred_signals() as stop, ExitStack() as stack:
            if going := not self.done:
                with stop.at_once():
                    self.trainer.prepare()
            self.open(stop, stack)
            try:
                while going:
                    if asked := largest_of_hosts(stop.signal):
                        stop.signal = asked
                        break
                    with stop.at_once(jax.process_count() == 1):  # hosts must stop together
                        started, state = time.monotonic(), self._at_next_stage()
                        state, metrics = jax.block_until_ready(self.trainer.step(state))
                    going = self.advance(stop, state, metrics, time.monotonic() - started)
            except KeyboardInterrupt:
                stop.signal = stop.signal or signal.SIGINT
            except BaseException as error:
                if not stop.signal:  # else the signal also reached the environments' workers
                    self.salvage(error)
                    raise
            self.save()
        return self.result(stop.signal)

    def open(self, stop: Stop, stack: ExitStack) -> None:
        """Make or restore the state, and begin to write. `stack` closes what this opens."""
        trainer, config, record = self.trainer, self.trainer.config, self.record
        self.began = time.monotonic() - (record.rows[-1]["time/elapsed"] if record.rows else 0)
        self.is_new = record.last is None
        with stop.at_once():
            if record.last is None:
                self.state = trainer.init(jax.random.key(config.seed))
            else:
                self.state = restore(trainer, record.last, same_task(record.task, self.stretch))
            self.agent = trainer.agent(self.state)
            self.players = {}
            for name, factory in trainer.source.evaluation.items() if config.eval.every else ():
                workers = config.env.async_workers and not (factory.jax_env or factory.batched)
                how = config.eval.num_episodes, config.rollout.num_envs, workers
                self.players[name] = stack.enter_context(closing(Player(factory, *how)))
        self.writer = Writer(record, self.claim)
        self.save()
        if not self.done:
            self.writer.begin(self.stretch)
        if is_first_host():
            if self.progress:
                say(f"{describe_size(self.agent)}, on {trainer.devices.count} device(s)")
            stack.enter_context(closing(self.logger)).open(config)

    def advance(self, stop: Stop, state: State, metrics: dict[str, Any], seconds: float) -> bool:
        """Take over the result of a step that took so long. Returns whether to go on."""
        config, alone = self.trainer.config, jax.process_count() == 1
        with stop.at_once(alone):
            agent = self.trainer.agent(state)
            row = self._row(agent, metrics, seconds)
        self.writer.append(row)
        self.state, self.agent, self.update = state, agent, self.update + 1
        is_best = self._evaluates(self.update) and largest_of_hosts(self.writer.best == self.update)
        is_due = self.run_dir and self.update % config.checkpoint_every == 0
        if is_best or is_due or self.record.asks_for(self.update):
            self.save()
        with stop.at_once(alone):
            if is_first_host():
                self.logger.log(row)
            answer = None if self.callback is None else self.callback(dict(row), self.agent)
        is_told_to_stop = largest_of_hosts(answer is not None and not answer)
        return not (is_told_to_stop or self.done)

    def _row(self, agent: Agent, metrics: dict[str, Any], seconds: float) -> Row:
        config, update = self.trainer.config, self.update + 1
        row: Row = {"global_step": update * config.batch_size}
        row |= {key: x.item() for key, x in jax.device_get(metrics).items() if key not in row}
        row["charts/SPS"] = config.batch_size / seconds
        row |= self._evaluation(agent, update) if self._evaluates(update) else {}
        return row | {"time/elapsed": time.monotonic() - self.began}

    def _evaluates(self, update: int) -> bool:
        ends = 1, self.trainer.config.num_updates
        return self._every > 0 and (update in ends or update % self._every == 0)

    def _evaluation(self, agent: Agent, update: int) -> Row:
        config, source = self.trainer.config, self.trainer.source
        how = config.seed, config.eval.deterministic, config.eval.max_steps
        results = {
            name: player.evaluate(agent.model, agent.variables, *how)
            for name, player in self.players.items()
        }
        row = as_rows(results) if results else {}
        if isinstance(source, Demonstrations) and len(source.held_out):
            row[HELD_OUT] = source.held_out_loss(agent.model, agent.variables)
        is_chosen = config.eval.metric != EvalConfig().metric
        is_whole = not any(result.cut_off for result in results.values())
        if update == 1 and is_chosen and is_whole and score_key(self.stretch) not in row:
            known = ", ".join(key.removeprefix("eval/") for key in row)
            raise UsageError(
                f"eval.metric is {config.eval.metric!r}, but an evaluation has {known}"
            )
        return row

    def _at_next_stage(self) -> State:
        """The state; with new episodes, if the curriculum moves on."""
        if not (curriculum := self.trainer.config.env.curriculum).values:
            return self.state
        stage = largest_of_hosts(next_stage(curriculum, self.record.rows))
        if stage == self.trainer.stage:
            return self.state
        self.trainer.enter(stage)
        return self.trainer.restart(self.state)

    def save(self) -> None:
        if self.update not in self.record.held:
            before = self.record.update
            self.writer.save(as_checkpoint(self.trainer, self.state))
            self.writer.prune(self.update, before)

    def salvage(self, error: BaseException) -> None:
        """Save the last good update; but a mistake that showed at once leaves no run behind."""
        if jax.process_count() == 1:  # saving needs every host
            with suppress(OSError):
                if isinstance(error, UsageError) and self.is_new and not self.update:
                    self.writer.discard()
                elif self.run_dir:
                    self.save()
        if isinstance(error, DivergedError) and self.run_dir:
            with suppress(OSError):
                self.writer.note({"diverged": True, "update": self.update + 1})
            error.args = (f"{error} The last checkpoint in {self.run_dir} is from before it.",)

    def result(self, signalled: int) -> Run:
        """The run so far. After a signal it is raised with `Interrupted`, or the process exits."""
        status = "done" if self.done else "interrupted" if signalled else "stopped"
        config, metrics = self.trainer.config, as_arrays(self.record.rows)
        run = Run(config, self.agent, metrics, status, self.run_dir, self.record, _trusted=True)
        if not signalled:
            return run
        if self.progress:
            say(repr(run))
        if signalled == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        interrupted = Interrupted("the run so far is gtrxl.Interrupted.last_run")
        interrupted.run = Interrupted.last_run = run
        raise interrupted


def _require_callback(callback: Any) -> None:
    try:
        with suppress(ValueError):  # a built-in function may not tell its signature
            inspect.signature(callback, follow_wrapped=False).bind("metrics", "agent")
    except TypeError as error:
        raise UsageError(f"callback must be a function of (metrics, agent): {error}") from None
