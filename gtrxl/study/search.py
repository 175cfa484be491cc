"""The search for one variant's best hyperparameters on one task, by Optuna."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, product
from typing import Any

import pandas as pd

from gtrxl.errors import UsageError, require_packages
from gtrxl.formats.studies import Draws
from gtrxl.study.curves import Measure, Pruning, Scores
from gtrxl.study.identity import BOOKKEEPING, digest, hash_of
from gtrxl.study.schema import MAX_TRIALS, TOO_MANY, Settings
from gtrxl.study.spec import Planner, Trial, describe

EARLY = (0.25, 0.5)  # shares of its steps after which a sample may be pruned
FINISHED_TO_PRUNE = 3  # samples, before there is a median to go by
MAX_COMBINATIONS = 500  # that are checked in one section of the config
INSIDE = 1 / math.pi  # a quantile at which no range holds a round number
_STATES = {"pending": "RUNNING", "done": "COMPLETE", "failed": "FAIL"}  # Optuna's; or PRUNED

Draw = dict[str, int | float]  # the index of each choice, and the quantile in each other range


@dataclass
class Sample:
    """One choice of settings, with a trial for each of the tuning seeds."""

    number: int
    draw: Draw
    settings: Settings
    pruning: Pruning
    trials: list[Trial] = field(default_factory=list)
    status: str = "pending"  # or done, pruned, diverged or failed
    scores: Scores = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)  # the metrics that its runs have
    error: str | None = None


class Search:
    """Its choices depend on the scores of its samples so far, and on nothing else."""

    def __init__(self, planner: Planner, variant: str, task: str | None):
        file = planner.file
        if file.grid or file.random:
            raise UsageError("a study to tune has no grid or random: use variants, tasks or ranges")
        if file.tune is None or file.tune.samples is None:
            raise UsageError("tune.samples is not set")
        self.options, self.budget, own = file.tune, file.tune.samples, file.variants[variant].tune
        for seed in set(self.options.seeds) & set(file.seeds):
            raise UsageError(f"seeds and tune.seeds both hold {seed}: the winners need fresh seeds")
        if self.budget * len(self.options.seeds) * sum(1 for _ in file.pairs()) > MAX_TRIALS:
            raise UsageError(TOO_MANY)
        self.variant, self.task, self.name = variant, task, describe(variant, task, {})
        self.samples, self._planner, self._tried = list[Sample](), planner, set[str]()
        self._prunes = file.defaults.prune if self.options.prune is None else self.options.prune

        ranges = dict(sorted(self.options.ranges.items()))
        ranges |= sorted(own.ranges.items()) if own else []
        if "total_timesteps" in ranges:
            raise UsageError("total_timesteps cannot be tuned: every sample has the same budget")
        self._first = {key: r.values[0] for key, r in ranges.items()}
        self._edges = {
            key: r.values if r.kind == "choice" else [*r.values, r.at(INSIDE)]
            for key, r in ranges.items()
        }
        self.probes = [
            self._trials(self._first | {key: value})[0]
            for key in ranges
            for value in self._edges[key]
        ]
        """A trial at each choice, and at the ends and inside of each other range, to check."""
        self.ranges = {k: r for k, r in ranges.items() if any(k in t.settings for t in self.probes)}
        if not self.ranges:
            raise UsageError(
                f"{self.name} has no setting to tune. Give it a range that it reads, such as "
                '"ppo.learning_rate" = { log_uniform = [1e-4, 1e-2] } under [tune]'
            )
        written = file.settings(task, file.changes(variant, task))
        self.key = hash_of(
            [
                {key: value for key, value in written.items() if key not in BOOKKEEPING},
                {key: (r.kind, r.values) for key, r in self.ranges.items()},
                self.options.model_dump(include={"seeds", "seed", *Measure.model_fields}),
                file.variants[variant].match_params,
            ]
        )
        """Names its draws in the folder. A search with another key starts afresh."""
        require_packages("tuning", "optuna")

    def combinations(self) -> Iterator[Trial]:
        """Values that are valid apart may not be together, within one section of the config."""
        for _, section in groupby(sorted(self.ranges), lambda key: key.partition(".")[0]):
            edges = {key: self._edges[key] for key in section}
            points: Any = product(*edges.values())
            if math.prod(map(len, edges.values())) > MAX_COMBINATIONS:
                choose = random.Random(0).choice
                points = (map(choose, edges.values()) for _ in range(MAX_COMBINATIONS))
            for point in points:
                yield self._trials(self._first | dict(zip(edges, point, strict=True)))[0]

    def ask(self, drawn: Draws) -> Sample:
        """The next sample: the one in `drawn`, or else a new one, which is added there."""
        if (number := len(self.samples)) == len(drawn):
            drawn.append(self._untried(self._suggest()))
        sample = Sample(number, drawn[number], self._at(drawn[number]), self._pruning())
        try:
            sample.trials = self._trials(sample.settings, number)
            self._tried.add(digest(sample.trials[0].config))
        except UsageError as error:
            sample.status, sample.error = "failed", str(error)
        self.samples.append(sample)
        return sample

    def _suggest(self) -> Draw:
        """TPE steers away from a pruned or diverged sample, and ignores one that failed."""
        import optuna

        sampler = optuna.samplers.TPESampler(
            n_startup_trials=min(10, max(3, self.budget // 3)),
            constant_liar=True,  # keeps samples that train side by side apart
            seed=random.Random(f"{self.options.seed}/{len(self.samples)}").getrandbits(32),
        )
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces every study
        study = optuna.create_study(direction="maximize", sampler=sampler)
        optuna.logging.set_verbosity(verbosity)
        space: dict[str, Any] = {  # choices go by index, as Optuna takes no list or table as one
            key: optuna.distributions.CategoricalDistribution(range(len(r.values)))
            if r.kind == "choice"
            else optuna.distributions.FloatDistribution(0, 1)
            for key, r in self.ranges.items()
        }
        for sample in self.samples:
            scores = {round(100 * at): self.options.sign * x for at, x in sample.scores.items()}
            past = optuna.create_trial(
                state=optuna.trial.TrialState[_STATES.get(sample.status, "PRUNED")],
                value=scores[100] if sample.status == "done" else None,
                params=sample.draw,
                distributions=space,
                intermediate_values=scores if sample.status == "pruned" else {},
            )
            study.add_trial(past)
        return study.ask(space).params

    def _untried(self, draw: Draw) -> Draw:
        """`draw`, with its choices moved on until they give a config that is new, if any do."""
        options = [
            [(draw[key] + step) % len(r.values) for step in range(len(r.values))]
            if r.kind == "choice"
            else [draw[key]]
            for key, r in self.ranges.items()
        ]
        others = (dict(zip(self.ranges, point, strict=True)) for point in product(*options))
        return next((x for x in others if self.gives(x, self._is_new)), draw)

    def _is_new(self, trial: Trial) -> bool:
        return digest(trial.config) not in self._tried

    def gives(self, draw: Draw, test: Callable[[Trial], bool]) -> bool:
        """Whether it is a valid draw from these ranges, whose first trial passes the test."""
        try:
            return draw.keys() == self.ranges.keys() and test(self._trials(self._at(draw))[0])
        except (UsageError, IndexError, TypeError):
            return False

    def _at(self, draw: Any) -> Settings:
        return {
            key: r.values[draw[key]] if r.kind == "choice" else r.at(draw[key])
            for key, r in self.ranges.items()
        }

    def _trials(self, settings: Settings, number: int | None = None) -> list[Trial]:
        seeds = self.options.seeds
        return self._planner.trials(self.variant, self.task, number, seeds, tune=settings)

    def _pruning(self) -> Pruning:
        """By the samples that have finished so far."""
        done = [sample.scores for sample in self.samples if sample.status == "done"]
        scores = pd.DataFrame(done if len(done) >= FINISHED_TO_PRUNE else [], columns=[*EARLY])
        medians = {share: float(scores[share].astype(float).median()) for share in EARLY}
        return Pruning(self.options, medians if self._prunes else {})

    def best(self) -> Sample | None:
        done = [sample for sample in self.samples if sample.status == "done"]
        return max(done, key=lambda sample: self.options.sign * sample.scores[1], default=None)
