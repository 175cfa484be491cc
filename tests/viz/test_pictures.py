import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from matplotlib.figure import Figure

from gtrxl import viz
from gtrxl.agents.evaluation import MemoryProbe
from gtrxl.data import Trajectory, plan_sequences
from gtrxl.storage.metrics import final_return

METRICS = {
    "global_step": np.array([50, 91, 95, 100]),
    "charts/episodic_return": np.array([9.0, 1.0, np.nan, 3.0]),
    "charts/episodes": np.array([5, 1, 0, 3]),
}


def test_the_final_return_weighs_episodes_not_updates():
    assert final_return(METRICS) == 2.5


def test_a_curve_skips_updates_without_an_episode():
    figure = viz.plot_curve({"_a $name": METRICS})
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[50, 9], [91, 1], [100, 3]]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_curve_is_read_from_a_folder():
    folder = Path(__file__).parents[1] / "formats/v2"
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line)["global_step"] for line in lines]
    for runs in (folder, str(folder), [folder], {"a": folder}):
        [line] = viz.plot_curve(runs, "time/elapsed").axes[0].lines
        assert line.get_xdata().tolist() == steps


def test_a_dollar_in_a_name_is_no_formula():
    key = r"info/$\cost$"
    figure = viz.plot_curve({"_$^$": METRICS | {key: METRICS["charts/episodes"] + 1}}, key)
    axes = figure.axes[0]
    axes.set_yscale("log")  # whose ticks are formulas still
    figure.draw_without_rendering()
    assert (axes.get_ylabel(), axes.get_legend().get_texts()[0].get_text()) == (key, "_$^$")
    assert all(label.get_parse_math() for label in axes.get_yticklabels())


def test_one_panel_can_be_drawn_on_the_users_axes():
    figure = Figure()
    curve, probe, gates = figure.subfigures(1, 2)[0].subplots(3)
    curve.set_title("$x^2$")
    run = SimpleNamespace(metrics=METRICS, run_dir="runs/$^$")
    assert viz.plot_curve(run, ax=curve) is figure
    assert curve.get_legend() is None
    viz.plot_curve([run, METRICS], ax=curve)
    viz.plot_curve({"mine": run}, ax=curve)
    assert [text.get_text() for text in curve.get_legend().texts] == ["runs/$^$", "run 1", "mine"]
    viz.plot_probe(MemoryProbe(np.array([0, 4]), np.array([[0, 0], [1, 3]])), ax=probe)
    viz.plot_gates(SimpleNamespace(gates=np.full((5, 1, 2, 3), 0.25)), ax=gates)
    figure.draw_without_rendering()
    assert (len(curve.lines), curve.title.get_parse_math()) == (4, True)
    assert probe.lines[0].get_ydata().tolist() == [0, 2]
    assert [bar.get_height() for bar in gates.patches] == [0.25, 0.25]


def test_the_sequence_picture_numbers_memory_and_steps():
    trajectory = Trajectory.from_steps({}, np.array([[1, 0, 0, 0, 1, 0]], bool))
    plan = plan_sequences(trajectory, seq_len=3, layout="padded")
    below = viz.plot_sequences(trajectory, plan, memory_length=2).axes[1]
    rows = {}
    for text in sorted(below.texts, key=lambda text: text.get_position()):
        rows.setdefault(int(text.get_position()[1]), []).append(int(text.get_text()))
    assert rows == {0: [0, 1, 2], 1: [1, 2, 3], 2: [0, 1]}
    assert sum(bool(patch.get_hatch()) for patch in below.patches) == 2
