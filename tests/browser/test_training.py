"""The dashboard and the batch stepper in JupyterLab."""

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser.conftest import KERNEL
from tests.train.support import wait_for

pytestmark = pytest.mark.slow

SETUP = """
import pandas as pd, workbench as wb
from workbench.notebook.sample import sample_documents
texts = pd.DataFrame({"text": "<img src=x onerror='window.hacked=1'> " + sample_documents().text})
corpus = wb.Corpus.build(texts, "training-corpus", None, workers=1)
config = wb.TrainConfig(train_steps=100_000, seq_length=96, lr=3e-3, warmup_steps=20, val_every=40, log_every=2)
trainer = wb.Trainer(wb.ModelConfig(kind="bert", layers=1, hidden=32), corpus, "training-run", config, device="cpu")
"""
START, DASHBOARD = "run = trainer.start()\nrun.dashboard()", ".wb-live:visible .wb-dashboard"


def test_batches_are_stepped_through_and_a_run_is_watched_stopped_and_interrupted(lab):
    page = lab.run([SETUP, "stepper = trainer.browse()\nstepper", START])
    stepper, dashboard = page.locator(".wb-live").first, page.locator(DASHBOARD)
    stepper.get_by_role("button", name="Next").click()
    expect(stepper).to_contain_text("Step 2")
    expect(stepper).to_contain_text("<img")
    assert stepper.locator(".wb-masked").count() > 8 and page.evaluate("window.hacked") is None
    assert lab.evaluate("stepper.step") == "2"

    expect(dashboard).to_contain_text("validation loss")
    expect(dashboard).to_contain_text("left")
    lab.screenshot("batches", ".wb-live >> nth=0")
    lab.screenshot("dashboard", DASHBOARD)
    expect(dashboard.locator("img")).to_have_css("filter", "none")
    lab.theme("dark")
    expect(dashboard.locator("img")).not_to_have_css("filter", "none")
    lab.theme("light")
    # The button has to work while a cell is waiting for the run.
    page.evaluate(f"() => {{ {KERNEL}.requestExecute({{code: 'await run'}}) }}")
    page.locator(".wb-live").last.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(dashboard).to_contain_text("stopped")
    assert lab.evaluate("run.state, max(run.checkpoints) == run.step") == "stopped True"

    stopped_at = int(lab.evaluate("run.step"))
    page.evaluate(f"() => {{ {KERNEL}.requestExecute({{code: 'await trainer.start()', stop_on_error: false}}) }}")
    run = wb.Run(lab.root / "training-run")
    wait_for(lambda: run.step > stopped_at)
    page.evaluate(f"{KERNEL}.interrupt()")
    assert lab.evaluate("import psutil\nrun.state, psutil.Process().children()") == "stopped []"
    assert max(run.checkpoints) == run.step > stopped_at and run.metrics.step.is_unique


def test_stop_works_while_fit_blocks_and_the_dashboard_never_lies(lab):
    cells = [SETUP.replace("training-run", "blocking-run"), START, "trainer.fit()", "await trainer.start()"]
    page = lab.open(cells)
    dashboard = page.locator(DASHBOARD)
    stop = dashboard.get_by_role("button", name="Stop")
    for cell in (0, 1, 2):  # The kernel is busy from before the dashboard appears.
        lab.start_cell(cell)
    expect(dashboard).to_contain_text("validation loss")
    stop.click(delay=120)
    expect(page.locator(".jp-OutputArea-executeResult")).to_contain_text("Run('blocking-run', stopped")
    expect(dashboard).to_contain_text("stopped")
    expect(stop).to_be_disabled()

    lab.start_cell(3)  # The same dashboard follows the run when it continues.
    expect(dashboard).to_contain_text("running")
    page.evaluate(f"{KERNEL}.interrupt()")
    (failure,) = wait_for(lab.failures)
    assert failure.startswith("Interrupted: Run('blocking-run', stopped") and "\n" not in failure

    pids = []
    for _ in range(2):  # The second time, the run is live.
        lab.start_cell(1, wait=True)
        pids.append(lab.evaluate("run._watcher.job.pids"))
        expect(dashboard).to_contain_text("running")
    assert pids[0] == pids[1]
    drawing = "import threading\nsum('_keep_reading' in thread.name for thread in threading.enumerate())"
    assert lab.evaluate(drawing) == "1"  # The outputs that were replaced take no time from the workers.
    assert lab.failures() == [failure] and lab.errors == []

    lab.restart()
    expect(page.get_by_text("Disconnected from the kernel")).to_be_visible()
    expect(dashboard).not_to_contain_text("running", use_inner_text=True)
    expect(stop).to_be_disabled()
    lab.screenshot("dashboard-disconnected")

    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    lab.visit(page.evaluate("jupyterapp.shell.currentWidget.context.path"))
    expect(page.locator(".wb-static img")).to_be_visible()
    expect(page.locator(".wb-static")).to_contain_text("not finished when this was drawn", use_inner_text=True)
    expect(dead := page.get_by_text("model not found")).to_have_count(1)  # The progress bars have left no widget.
    expect(dead).to_be_hidden()
    lab.screenshot("dashboard-reloaded", ".jp-CodeCell:has(.wb-static)")
