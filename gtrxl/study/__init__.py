"""Ablations and hyperparameter searches: describe a study, tune or sweep it, and report it."""

from gtrxl.study.card import Card, skills
from gtrxl.study.reporting.writing import Report, report
from gtrxl.study.results import Results, load_results
from gtrxl.study.runner import sweep
from gtrxl.study.spec import Study, Trial
from gtrxl.study.tuning import Tuning, tune

__all__ = [
    "Card",
    "Report",
    "Results",
    "Study",
    "Trial",
    "Tuning",
    "load_results",
    "report",
    "skills",
    "sweep",
    "tune",
]
