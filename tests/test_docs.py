"""The manual's quick commands and its Python run as they stand, and its links lead somewhere."""

import json
import re
import shlex
import shutil
from fnmatch import fnmatch
from pathlib import Path

import pytest

from raysearch.checks.user_cases import read_cases
from raysearch.cli import app
from raysearch.space.dimensions import DIMENSIONS, KEPT_FEATURES
from tests import declared

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def quick_commands(page):
    """Those that start no Ray. A word in capitals stands for a file of the reader's."""
    lines = [
        line.removeprefix("$ ") for block in blocks(page, "(?:sh|console)") for line in block.splitlines()
    ]
    commands = [
        shlex.split(line.split(" > ")[0], comments=True)[1:]
        for line in lines
        if line.startswith("raysearch ")
    ]
    return [
        words
        for words in commands
        if (words[0] not in ("run", "check") or "--dry-run" in words)
        and not any(word.isupper() and "=" not in word for word in words)
    ]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "experiments", tmp_path / "experiments")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if quick_commands(page)], ids=lambda page: page.name)
def test_the_quick_commands_run(page, cli, checkout):
    printed = ""
    for words in quick_commands(page):
        status, out, err = cli(*words)
        assert status == 0 and out, (words, err)
        printed += " ".join(str(out).split()) + " "
    for block in blocks(page, "console"):
        for line in block.splitlines():
            assert line.startswith("$ ") or " ".join(line.replace("─", "").split()) in printed


def test_the_python_runs(checkout, capsys):
    (code,) = blocks(ROOT / "docs/python.md", "python")
    exec(code, {})
    assert "tp=" in capsys.readouterr().out


def test_the_example_cases_are_read(tmp_path):
    (text,) = blocks(ROOT / "docs/checks.md", "yaml")
    (tmp_path / "cases.yaml").write_text(text)
    (tmp_path / "pair.pt").write_text(json.dumps([]))
    assert len(read_cases([tmp_path / "cases.yaml"], "bf16")) == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_command_is_in_the_manual():
    usage = (ROOT / "docs/usage.md").read_text()
    assert all(f"`raysearch {command.callback.__name__}" in usage for command in app.registered_commands)


def test_the_tables_of_dimensions_and_features_are_the_declarations():
    for path, text in declared.pages().items():
        assert path.read_text() == text, "run `make docs`"


def test_the_table_of_features_has_each_once_and_says_truly_whether_it_is_searched():
    lines = (ROOT / "docs/features.md").read_text().partition("| Feature | Names |")[2].splitlines()[2:]
    rows = [line.split("|") for line in lines]
    patterns = {name: row[4].strip() != "No" for row in rows for name in re.findall("`(.*?)`", row[2])}
    is_searched = dict.fromkeys(DIMENSIONS, True) | {each.name: False for each in KEPT_FEATURES}
    said = {name: [patterns[each] for each in patterns if fnmatch(name, each)] for name in is_searched}
    assert said == {name: [searched] for name, searched in is_searched.items()}
    assert all(any(fnmatch(name, each) for name in is_searched) for each in patterns)
