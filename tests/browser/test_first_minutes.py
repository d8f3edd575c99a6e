"""The README's path: ``make demo``, ``make lab``, Run All, and a mark. The test's own environment stands for .venv."""

import os
import shlex
import shutil
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def test_from_a_clone_to_a_marked_neighbor_with_one_build(lab):
    clone = lab.root / "clone"
    shutil.copytree(ROOT / "notebooks", clone / "notebooks", ignore=shutil.ignore_patterns("data"))
    shutil.copy(ROOT / "Makefile", clone)
    (clone / "data").mkdir()

    def make(*words):
        command = ["make", f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/.installed", *words]
        environment = {name: value for name, value in os.environ.items() if name != "WORKBENCH_DATA"}
        return subprocess.run(command, cwd=clone, env=environment, check=True, capture_output=True, text=True).stdout

    def built():
        return {file: file.stat().st_mtime_ns for file in clone.rglob("*.npy")}

    assert "Neighbor 1: " in make("demo")
    before = built()
    (serving,) = (line for line in make("--dry-run", "lab").splitlines() if '/jupyter" lab' in line)
    demo = clone / shlex.split(serving)[-1]
    page = lab.visit(demo.relative_to(lab.root))
    lab.evaluate("import os\nos.environ.pop('WORKBENCH_DATA')")
    lab.run_all()
    assert before and built() == before and lab.evaluate("source") == "docstrings"

    card = page.locator(".wb-live .wb-neighbor").first
    card.get_by_role("button", name="useful").click(delay=120)
    expect(card.locator("output")).to_have_text("Saved")
    lab.screenshot("demo")
    (file,) = clone.rglob("marks.jsonl")
    assert wb.RetroInspector(file.with_name("retro")).marks(file).label.tolist() == ["useful"]

    page.evaluate("""() => {
        const cell = jupyterapp.shell.currentWidget.content.widgets[1].model.sharedModel;
        cell.setSource(cell.getSource().replace('= "docstrings"', '= "sample"'));
    }""")
    lab.run_all()
    assert lab.evaluate("len(corpus)") == "240"
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    make("demo")  # It keeps the edit.
    assert 'source: str = "sample"' in nbformat.read(demo, 4).cells[1].source

    page.get_by_role("link", name="build_corpus").click()
    page.wait_for_function("jupyterapp.shell.currentWidget.context.path.endsWith('/build_corpus.ipynb')")
