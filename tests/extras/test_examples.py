"""The manual's examples run, and the studies that it cites are valid."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

import gtrxl
from tests.study.conftest import Pretend
from tests.test_docs import PAGES, ROOT, blocks


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for study in blocks(page, "toml"):
        Path("study.toml").write_text(study)
        assert gtrxl.Study.from_file("study.toml").trials
    # The studies are checked above; the examples that run one get a smaller one.
    Path("study.toml").write_text(
        'base = {env.id = "CartPole-v1", total_timesteps = 1, core.kind = "none"}\n[variants.lstm]'
    )
    monkeypatch.setitem(sys.modules, "notebook", notebook := ModuleType("notebook"))
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), vars(notebook))


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/**/*.toml")), ids=lambda p: p.name)
def test_shipped_studies_are_valid(path, tmp_path):
    if path.parent.name == "skills":
        assert gtrxl.skills(
            path, tmp_path, sizes=["small"], executor=Pretend(), progress=False
        ).rows
    else:
        assert all(trial.config.env.id for trial in gtrxl.Study.from_file(path).trials)
