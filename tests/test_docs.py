"""Run the code in the README, the docs and the examples, each page in its own namespace and directory."""

import doctest
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import transreg
from transreg.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|pycon|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_session(code, names, page):
    test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), 0)
    test.globs = names
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert runner.run(test, clear_globs=False).failed == 0


def run_commands(code):
    """Run the transreg commands in `code`, in a shell only if they have a pipe. Others install or start servers."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for line in code.replace("\\\n", " ").splitlines():
        if line.startswith("transreg "):
            assert main(shlex.split(line)[1:]) == 0, line
        elif "| transreg " in line:
            process = subprocess.run(line, shell=True, capture_output=True, text=True, env={**os.environ, "PATH": path})
            assert process.returncode == 0, f"{line}\n{process.stderr}"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page):
    names = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "sh":
            run_commands(code)
        elif language == "pycon":
            run_session(code, names, page)
        else:
            exec(compile(code, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_examples(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("name", transreg.__all__)
def test_every_public_name_has_an_example(name):
    assert ">>>" in getattr(transreg, name).__doc__


@pytest.mark.parametrize("name", [name for name in transreg.__all__ if inspect.isfunction(getattr(transreg, name))])
def test_every_signature_can_be_shown(name):
    """Annotations are evaluated on demand, and fail on a name that is imported only for type checking."""
    assert inspect.signature(getattr(transreg, name)).parameters


def test_every_public_name_is_listed():
    assert set(transreg.__all__) - set(re.findall(r"`(\w+)", (ROOT / "docs/functions.md").read_text("utf-8"))) == set()


def test_every_function_of_the_language_is_listed():
    spans = re.findall(r"`([^`\n]+)`", BLOCK.sub("", (ROOT / "docs/formulas.md").read_text("utf-8")))
    listed = set(re.findall(r"[\w.]+|\[", " ".join(spans)))
    # A fresh process, because other tests and the docs register functions of their own.
    code = "from transreg.transforms.registry import FUNCTIONS; print(*FUNCTIONS)"
    built_in = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert len(built_in) > 100
    assert built_in - listed == set()
