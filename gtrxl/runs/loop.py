"""The host loop: compiled updates, with logging, saving and stopping between them."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from gtrxl.agents.agent import Agent, describe_size
from gtrxl.agents.player import Player, as_row
from gtrxl.console import at_prompt, say
from gtrxl.errors import DivergedError, Interrupted, UsageError
from gtrxl.runs.checkpoints import as_checkpoint, restore
from gtrxl.runs.loggers import Logger
from gtrxl.runs.run import Run
from gtrxl.signals import Stop, deferred_signals
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.files import Claim
from gtrxl.storage.folder import SCORE, kept_updates
from gtrxl.storage.history import Entry, read_history
from gtrxl.storage.metrics import Row, as_arrays
from gtrxl.storage.writer import Writer
from gtrxl.training.devices import is_first_host, largest_of_hosts
from gtrxl.training.learner import State
from gtrxl.training.trainer import Trainer
from gtrxl.version import __version__

Callback = Callable[[Row, Agent], Any]


@dataclass
class Loop:
    """One stretch of training. `state`, `agent` and `rows` are of its last whole update.

    `checkpoints` ends in the latest. Where there is no folder, it also holds those to be kept.
    """

    trainer: Trainer
    run_dir: Path | None
    claim: Claim | None  # only the first host has one
    logger: Logger
    callback: Callback | None
    progress: bool
    own_code: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    checkpoint: Checkpoint | None = None  # to go on from

    def run(self) -> Run:
        with deferred_signals() as stop, ExitStack() as stack:
            if not self.checkpoint or self.checkpoint.update < self.trainer.config.num_updates:
                with stop.at_once():
                    self.trainer.prepare()
            self.open(stop, stack)
            try:
                self._train(stop)
            except KeyboardInterrupt:
                stop.signal = stop.signal or signal.SIGINT
            except BaseException as error:
                if not stop.signal:  # else the signal also reached the environments' workers
                    self.salvage(error)
                    raise
            self.save()
        return self.result(stop.signal)

    def open(self, stop: Stop, stack: ExitStack) -> None:
        trainer, config, checkpoint = self.trainer, self.trainer.config, self.checkpoint
        self.began = time.monotonic() - (self.rows[-1]["time/elapsed"] if self.rows else 0)
        self.checkpoints = [checkpoint] if checkpoint else []
        with stop.at_once():
            key = jax.random.key(config.seed)
            self.state = restore(trainer, checkpoint) if checkpoint else trainer.init(key)
            self.agent, self.update = trainer.agent(self.state), int(self.state.update)
            if config.eval.every:
                factory = trainer.eval_factory
                workers = config.env.async_workers and not (factory.jax_env or factory.batched)
                how = config.eval.num_episodes, config.rollout.num_envs, workers
                self.player = stack.enter_context(closing(Player(factory, *how)))
        self.writer = self.claim and Writer(self.claim, config, self.rows, self.update)
        self.save()
        self.history = read_history(self.run_dir) if self.run_dir else []
        if not self.done:
            self._note(
                {"from_update": self.update, "gtrxl": __version__, "own_parts": trainer.own_parts}
                | config.model_dump(mode="json", include={"env", "total_timesteps"})
                | {"num_devices": trainer.devices.count, "own_code": self.own_code}
            )
        if is_first_host():
            if self.progress:
                say(describe_size(self.agent))
            stack.enter_context(closing(self.logger)).open(config)

    def _note(self, entry: Entry) -> None:
        self.history.append(entry)
        if self.writer:
            self.writer.note(entry)

    @property
    def done(self) -> bool:
        return self.update >= self.trainer.config.num_updates

    def advance(self, stop: Stop, state: State, metrics: dict[str, Any], seconds: float) -> bool:
        """Take over the result of a step that took so long. Returns whether to go on."""
        alone = jax.process_count() == 1  # hosts must stop together
        with stop.at_once(alone):
            agent, row = self._assess(state, metrics, seconds)
        if self.writer:
            self.writer.append(row)
        self.state, self.agent, self.update = state, agent, self.update + 1
        self.rows.append(row)
        if self._is_due():
            self.save()
        with stop.at_once(alone):
            if is_first_host():
                self.logger.log(row)
            answer = None if self.callback is None else self.callback(dict(row), self.agent)
        return not (largest_of_hosts(answer is not None and not answer) or self.done)

    def _train(self, stop: Stop) -> None:
        going = not self.done
        while going:
            if asked := largest_of_hosts(stop.signal):
                stop.signal = asked
                return
            with stop.at_once(jax.process_count() == 1):
                started = time.monotonic()
                state, metrics = jax.block_until_ready(self.trainer.step(self.state))
            going = self.advance(stop, state, metrics, time.monotonic() - started)

    def _assess(self, state: State, metrics: dict[str, Any], seconds: float) -> tuple[Agent, Row]:
        config, update = self.trainer.config, self.update + 1
        agent, metrics = self.trainer.agent(state), jax.device_get(metrics)
        row: Row = {"global_step": update * config.batch_size}
        row |= {key: x.item() for key, x in metrics.items() if key not in row}
        row["charts/SPS"] = config.batch_size / seconds
        every = config.eval.every
        if every and (update in (1, config.num_updates) or update % every == 0):
            how = config.seed, config.eval.deterministic, config.eval.max_steps
            row |= as_row(self.player.evaluate(agent.model, agent.variables, *how))
        return agent, row | {"time/elapsed": time.monotonic() - self.began}

    def save(self) -> None:
        if self.checkpoints and self.checkpoints[-1].update == self.update:
            return
        checkpoint, kept = as_checkpoint(self.trainer, self.state), self._kept()
        if self.writer:
            self.writer.save(checkpoint, kept)
        earlier = [] if self.run_dir else [old for old in self.checkpoints if old.update in kept]
        self.checkpoints = [*earlier, checkpoint]

    def _is_due(self) -> bool:
        config, update = self.trainer.config, self.update
        if self.run_dir and update % config.checkpoint_every == 0:
            return True
        may_be_kept = config.keep_every or config.keep_checkpoints or SCORE in self.rows[-1]
        return bool(may_be_kept) and bool(largest_of_hosts(update in self._kept()))

    def _kept(self) -> set[int]:
        return kept_updates(self.trainer.config, self.rows)

    def salvage(self, error: BaseException) -> None:
        """Save the last good update; but a mistake that showed at once leaves no run behind."""
        if self.writer and jax.process_count() == 1:  # saving needs every host
            with suppress(OSError):
                if isinstance(error, UsageError) and not (self.checkpoint or self.update):
                    self.writer.discard()
                else:
                    self.save()
        if isinstance(error, DivergedError) and self.run_dir:
            with suppress(OSError):
                self._note({"diverged": True, "update": self.update + 1})
            error.args = (f"{error} The last checkpoint in {self.run_dir} is from before it.",)

    def result(self, signalled: int) -> Run:
        config = self.trainer.config
        status = "interrupted" if signalled else "stopped"
        status = "done" if self.done else status
        kept = self.checkpoints, self.history
        run = Run(config, self.agent, as_arrays(self.rows), status, self.run_dir, *kept)
        if signalled and self.progress:
            say(repr(run))
        if signalled == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        if signalled and not at_prompt():
            interrupted = Interrupted()
            interrupted.run = run
            raise interrupted
        return run
