"""What the manual shows is true: its names, commands and links exist. The extras run its code."""

import inspect
import re
import shlex
from pathlib import Path
from pkgutil import resolve_name

import pytest

import gtrxl
from gtrxl import cli
from gtrxl.config.section import fields, setting_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_WITH_EXTRAS = {"deploying.md", "suites.md"}  # by the tests of the packages that they need


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", prose):
        titles = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_code_that_no_test_runs_says_that_it_is_a_fragment(page):
    for block in blocks(page, "py"):
        compile(block, str(page), "exec")
        assert page.name in RUN_WITH_EXTRAS or block.startswith("# A fragment"), block


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_names_and_settings(page):
    text = page.read_text()
    for name in re.findall(r"(?<![\w/.])gtrxl(?:\.\w+)+", text):
        resolve_name(name)
    known = fields(gtrxl.Config)
    sections = "|".join({key.partition(".")[0] for key in known if "." in key})
    for key in re.findall(rf"`((?:{sections})(?:\.\w+)+)(?:`| =)", text):
        assert any(f"{k}.".startswith(f"{setting_of(key)}.") for k in known), key


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_commands(page, capsys, tmp_path, monkeypatch):
    """A training command gives a config. Any other has each flag in its help."""
    monkeypatch.chdir(tmp_path)
    Path("my.toml").touch()
    lines = re.findall(r"^(?:    )?gtrxl (.*)", "".join(blocks(page, "sh")), re.M)
    for line in lines + re.findall(r"^    gtrxl (.*)", page.read_text(), re.M):
        command, *words = shlex.split(line, comments=True)
        if command == "train" and "--coordinator" not in words:
            assert cli.main(["--no-compile-cache", command, *words, "--print-config"]) == 0, line
            continue
        with pytest.raises(SystemExit, match="0"):
            cli.main(["--no-compile-cache", command, "--help"])
        shown = capsys.readouterr().out
        for flag in (word for word in words if word.startswith("--")):
            assert flag.partition("kwargs")[0] in shown, line


def test_the_reference_has_every_public_name_and_true_arguments():
    text = (ROOT / "docs/api.md").read_text()
    packages = [gtrxl, *(getattr(gtrxl, name) for name in gtrxl._PACKAGES)]
    public = {name: getattr(package, name) for package in packages for name in package.__all__}
    assert [name for name in public if not re.search(f"`{name}[`(]", text)] == []
    for name, arguments in re.findall(r"`(\w+)\(([^`]*)\)`", text):
        if name in public:
            taken = inspect.signature(public[name]).parameters
            assert set(re.findall(r"\w+", arguments)) <= taken.keys(), name
