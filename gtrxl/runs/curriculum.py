"""Which stage of a curriculum comes next. It follows from the metrics, so a resumed run knows."""

import math
from collections.abc import Sequence

from gtrxl.config.environment import CurriculumConfig
from gtrxl.errors import UsageError
from gtrxl.storage.metrics import STAGE, Row, episodes_of


def last_stage(curriculum: CurriculumConfig, rows: Sequence[Row]) -> int:
    return min(int(rows[-1].get(STAGE, 0)), len(curriculum.values) - 1) if rows else 0


def next_stage(curriculum: CurriculumConfig, rows: Sequence[Row]) -> int:
    """One more than the last, if the latest episodes of that stage reach the threshold."""
    stage, key = last_stage(curriculum, rows), curriculum.metric
    ended, known, total = 0.0, 0.0, 0.0
    for row in reversed(rows if stage < len(curriculum.values) - 1 else []):
        if row.get(STAGE) != stage or known >= curriculum.episodes:
            break
        ended += row["charts/episodes"]
        if not math.isnan(value := row.get(key, math.nan)):
            known, total = (
                known + row[episodes_of(key, row)],
                total + value * row[episodes_of(key, row)],
            )
    if ended >= curriculum.episodes and not any(key in row for row in reversed(rows)):
        raise UsageError(
            f"env.curriculum.metric is {key!r}, but the run logs {', '.join(rows[-1])}"
        )
    return stage + (known >= curriculum.episodes and total / known >= (curriculum.threshold or 0))
