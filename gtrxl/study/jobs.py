"""What a worker is asked to do. Arguments and answers are small, and can be pickled."""

import json
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from gtrxl.errors import DivergedError, UsageError
from gtrxl.machine import sharing_cards
from gtrxl.storage.files import claim, write_file
from gtrxl.storage.folder import CONFIG, read_metrics
from gtrxl.study.curves import Pruning, steps_at
from gtrxl.study.identity import require_same
from gtrxl.study.sources import require_same_weights
from gtrxl.study.spec import Trial
from gtrxl.study.store import ENDING, LOCK, Ending, run_dir, write_record

if TYPE_CHECKING:
    from gtrxl.runs.loop import Loop
    from gtrxl.runs.run import Run


@sharing_cards()
def check(trials: Iterable[Trial]) -> UsageError | None:
    """The first reason why these trials cannot run here, if there is one."""
    from gtrxl.runs.start import validate

    for trial in trials:
        try:
            validate(trial.config)
        except Exception as error:
            why = str(error) if isinstance(error, UsageError) else reason(error)
            if "__main__:" in why:
                why += ". A worker cannot see a script's or a notebook's code: move it to a module"
            return UsageError(f"{trial.description}: {why}")
    return None


@sharing_cards()
def gain_by_vmap(trials: Iterable[Trial], wanted: bool | None) -> set[str]:
    """The names of those whose seeds are to run as one program. With None, the device decides."""
    from gtrxl.runs.lockstep import gains
    from gtrxl.runs.start import validate

    def can(trial: Trial) -> bool:
        trainer = validate(trial.config)
        return (
            trainer.pure
            and trial.config.num_devices in (1, "auto")
            and not trial.config.env.curriculum.values
        )

    return {t.name for t in trials if (gains() if wanted is None else wanted) and can(t)}


@sharing_cards()
def run_trials(
    trials: Sequence[Trial], out: Path, pruning: Mapping[str, Pruning] = {}
) -> list[Ending]:
    """Train one trial, or several seeds of one together.

    The worker records the endings itself, since the sweep may have stopped by then.
    """
    from gtrxl.runs.lockstep import run_together

    if not (out / LOCK).exists():
        raise UsageError(f"a worker cannot see {out}: workers must share it, at the same path")
    folders, endings = [run_dir(out, trial.name) for trial in trials], dict[Path, Ending]()

    def end(folder: Path, result: "Run | Exception") -> None:
        endings[folder] = _ending(folder, result)
        write_record(folder / ENDING, endings[folder])

    with ExitStack() as locks:
        for folder in folders:  # wait for a worker that outlived an earlier sweep
            locks.enter_context(claim(folder / ".trial.lock", wait=True))
        if len(trials) > 1:
            try:
                with ExitStack() as stack:
                    loops = [stack.enter_context(_loop(trial, out, pruning)) for trial in trials]
                    run_together(loops, lambda i, result: end(folders[i], result))
            except Exception as error:
                warnings.warn(f"these seeds go on one at a time: {reason(error)}", stacklevel=1)
        for trial, folder in zip(trials, folders, strict=True):
            if folder not in endings:
                try:
                    with _loop(trial, out, pruning) as loop:
                        result: Run | Exception = loop.run()
                except Exception as error:
                    result = error
                end(folder, result)
    return [endings[folder] for folder in folders]


def _loop(
    trial: Trial, out: Path, pruning: Mapping[str, Pruning]
) -> "AbstractContextManager[Loop]":
    """From the start, or from wherever an earlier attempt got to."""
    from gtrxl.runs.start import resuming, starting

    folder, config, rule = run_dir(out, trial.name), trial.config, pruning.get(trial.name)

    def go_on(row: Mapping[str, float], _: object) -> bool:
        if rule and any(row["global_step"] == steps_at(config, share) for share in rule.medians):
            return not rule.is_behind(rule.scores(config, [read_metrics(folder)]))
        return True

    if not (folder / CONFIG).exists():
        require_same_weights(folder, config)
        return starting(config, folder, callback=go_on)
    require_same(folder, config)  # only bookkeeping may differ, and the study's then counts
    write_file(folder / CONFIG, json.dumps(config.to_dict(), indent=2))
    return resuming(folder, {}, allow_import=True, callback=go_on)


def _ending(folder: Path, result: "Run | Exception") -> Ending:
    log = folder.with_name(f"{folder.name}.log")
    if isinstance(result, Exception):
        write_file(log, "".join(traceback.format_exception(result)))
        return failure(result)
    log.unlink(missing_ok=True)
    if result.status != "done":
        return Ending()
    return Ending.done(result.metrics, int(result.agent.num_params))


def failure(error: BaseException) -> Ending:
    return Ending("failed", diverged=isinstance(error, DivergedError), error=reason(error))


def reason(error: BaseException) -> str:
    if type(error).__name__ == "KilledWorker":  # Dask's, which may not be installed here
        return "each Dask worker that took it died, perhaps for want of memory: see their logs"
    return " ".join(f"{type(error).__name__}: {error}".split())[:1000]
