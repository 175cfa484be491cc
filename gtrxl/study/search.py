"""The search for one variant's best settings on one task, by Optuna."""

import hashlib
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from gtrxl.errors import UsageError
from gtrxl.study.curves import Measure
from gtrxl.study.files import MAX_TRIALS, TOO_MANY, Settings, StudyFile, as_seeds
from gtrxl.study.identity import digest
from gtrxl.study.ranges import Range, whole
from gtrxl.study.spec import Trial, describe, make_trials

SEEDS = [1000]
_OPTIONS = ("samples", "seeds", "seed", "parallel", "prune", *(f.name for f in fields(Measure)))


@dataclass(frozen=True)
class Options:
    """The `tune` table. It holds for every variant, so that each has the same budget."""

    samples: int
    seeds: list[int]
    seed: int
    parallel: int
    prune: bool
    measure: Measure
    ranges: dict[str, Range]

    @classmethod
    def of(cls, file: StudyFile) -> Self:
        table = dict(file.tune)
        if file.grid or file.random:
            raise UsageError("a study to tune has no grid or random: use variants, tasks or ranges")
        samples = whole("tune.samples", table.pop("samples", None), least=1)
        seeds = as_seeds("tune.seeds", table.pop("seeds", SEEDS))
        for seed in set(seeds) & set(file.seeds):
            raise UsageError(f"seeds and tune.seeds both hold {seed}: the winners need fresh seeds")
        if samples * len(seeds) * sum(1 for _ in file.pairs()) > MAX_TRIALS:
            raise UsageError(TOO_MANY)
        seed = whole("tune.seed", table.pop("seed", 0), least=0)
        parallel = whole("tune.parallel", table.pop("parallel", 4), least=1)
        if not isinstance(prune := table.pop("prune", True), bool):
            raise UsageError(f"tune.prune is {prune!r}: expected true or false")
        if table.get("window") is not None:
            table["window"] = whole("tune.window", table["window"], least=1)
        measure = Measure(**{key: table.pop(key) for key in _OPTIONS if key in table})
        return cls(samples, seeds, seed, parallel, prune, measure, _ranges("tune", table))


@dataclass
class Sample:
    """One choice of settings, with a trial for each of the tuning seeds."""

    number: int
    settings: Settings
    asked: Any  # Optuna's record of it
    trials: list[Trial] = field(default_factory=list)
    status: str = "pending"  # or done, pruned, diverged or failed
    score: float = math.nan  # as far as it got
    steps: int = 0
    error: str | None = None


class Search:
    """Its choices depend on the scores that it is told, and on nothing else."""

    def __init__(self, file: StudyFile, variant: str, task: str | None, options: Options):
        self.variant, self.task, self.options = variant, task, options
        self.name = describe(variant, task, {})
        self.samples: list[Sample] = []
        self._file = replace(file, seeds=options.seeds)
        own = _ranges(f"variants.{variant}.tune", file.variants[variant].tune)
        ranges = (options.ranges | own).values()
        first = {r.key: r.values[0] for r in ranges}
        extremes = [first | {r.key: value} for r in ranges for value in r.values]
        self.probes = [self._trials(None, settings)[0] for settings in extremes]
        """A trial at each end and each choice of each range, to check before anything trains."""
        self.ranges = [r for r in ranges if any(r.key in trial.settings for trial in self.probes)]
        if not self.ranges:
            raise UsageError(
                f"{self.name} has no setting to tune. Give it a range that it reads, such as "
                '"ppo.learning_rate" = { log_uniform = [1e-4, 1e-2] } under [tune]'
            )
        identity = [digest(t.config) for t in self.probes], options.seeds, options.seed
        kinds = [(r.key, r.kind, len(r.values)) for r in self.ranges]
        described = repr((identity, kinds, options.measure))
        self.key = hashlib.sha256(described.encode()).hexdigest()[:12]

        self._optuna = optuna = _import_optuna()
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces every study
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
        self._study = optuna.create_study(direction="maximize", pruner=pruner)
        optuna.logging.set_verbosity(verbosity)

    def ask(self, drawn: list[dict[str, int | float]]) -> Sample:
        """The next sample: the one in `drawn`, or else a new one, which is added there."""
        number, options = len(self.samples), self.options
        self._study.sampler = self._optuna.samplers.TPESampler(
            n_startup_trials=min(10, max(3, options.samples // 3)),
            constant_liar=True,  # keeps samples that train side by side apart
            seed=random.Random(f"{options.seed}/{number}").getrandbits(32),
        )
        if number < len(drawn):
            self._study.enqueue_trial(drawn[number])
        asked, settings = self._study.ask(), {}
        for r in self.ranges:
            if r.kind == "choice":  # by index, since Optuna takes no list or table as a choice
                settings[r.key] = r.values[asked.suggest_categorical(r.key, range(len(r.values)))]
            else:
                settings[r.key] = r.at(asked.suggest_float(r.key, 0, 1))
        drawn[number : number + 1] = [asked.params]
        self.samples.append(sample := Sample(number, settings, asked))
        try:
            sample.trials = self._trials(number, settings)
        except UsageError as error:  # values that are valid apart, and not together
            self.end(sample, "failed", str(error))
        return sample

    def tell(self, sample: Sample, score: float, share: float) -> None:
        """The sample's score after this share of its steps, at which it may be pruned."""
        sample.score, signed = score, self.options.measure.sign * score
        if share < 1 and not math.isnan(score):
            sample.asked.report(signed, round(100 * share))
            if sample.asked.should_prune():
                self.end(sample, "pruned")
        elif share == 1 and math.isnan(score):
            noun = self.options.measure.noun
            self.end(sample, "failed", f"there is no {noun} in the steps that count")
        elif share == 1:
            sample.status = "done"
            self._study.tell(sample.asked, signed)

    def end(self, sample: Sample, status: str, error: str | None = None) -> None:
        """Optuna steers away from a pruned or diverged sample, and forgets one that failed."""
        sample.status, sample.error, states = status, error, self._optuna.trial.TrialState
        self._study.tell(sample.asked, state=states.FAIL if status == "failed" else states.PRUNED)

    def best(self) -> Sample | None:
        done = [sample for sample in self.samples if sample.status == "done"]
        return max(done, key=lambda s: self.options.measure.sign * s.score, default=None)

    def _trials(self, number: int | None, settings: Settings) -> list[Trial]:
        return make_trials(self._file, self.variant, self.task, number, tune=settings)


def _ranges(section: str, table: Mapping[str, Any]) -> dict[str, Range]:
    for key in (key for key in table if "." not in key):
        raise UsageError(
            f"{section} has no {key!r}. It holds ranges, and [tune] also {', '.join(_OPTIONS)}"
        )
    ranges = {r.key: r for r in (Range.parse(section, *entry) for entry in sorted(table.items()))}
    if "total_timesteps" in ranges:
        raise UsageError("total_timesteps cannot be tuned: every sample has the same budget")
    return ranges


def _import_optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise UsageError("tuning needs Optuna: pip install optuna") from None
    return optuna
