"""Progress: a bar on a terminal or in a notebook, and occasional lines in a log file."""

import math
import time

from tqdm import tqdm

from gtrxl.config.schema import Config
from gtrxl.console import is_live, say, stream
from gtrxl.storage.metrics import HELD_OUT, STAGE, Row

LOG_SECONDS = 10


class ProgressBar:
    """A logger."""

    def __init__(self, global_step: int):
        self.start, self.episodic_return, self.logged = global_step, math.nan, -math.inf
        self.compiling, self.held_out = True, ""
        self.bar: tqdm | None = None

    def open(self, config: Config) -> None:
        self.total = total = config.num_updates * config.batch_size
        if is_live():
            layout = "{percentage:3.0f}%|{bar:20}| {desc}"
            self.bar = tqdm(
                None, "compiling", total, file=stream(), initial=self.start, bar_format=layout
            )

    def log(self, row: Row) -> None:
        steps, speed = int(row["global_step"]), row["charts/SPS"]
        if not math.isnan(row["charts/episodic_return"]):
            self.episodic_return = row["charts/episodic_return"]
        shown = "-" if math.isnan(self.episodic_return) else f"{self.episodic_return:.4g}"
        if HELD_OUT in row:
            self.held_out = f"held-out loss {row[HELD_OUT]:.4g}"
        shown = self.held_out or f"return {shown}"
        shown += f" at stage {row[STAGE]}" if STAGE in row else ""
        if self.compiling and steps < self.total:  # the first update's speed says nothing
            self.compiling = False
            return
        left = tqdm.format_interval((self.total - steps) / speed)
        text = f"{steps:,}/{self.total:,} steps, {shown}, {speed:,.0f} steps/s, {left} left"
        if self.bar is not None:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update(steps - self.bar.n)
        elif steps == self.total or time.monotonic() - self.logged >= LOG_SECONDS:
            self.logged = time.monotonic()
            say(text)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
