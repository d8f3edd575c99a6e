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


def test_batches_are_stepped_through_and_a_run_is_watched_stopped_and_interrupted(lab):
    page = lab.run([SETUP, "stepper = trainer.browse()\nstepper", "run = trainer.start()\nrun.dashboard()"])
    stepper, dashboard = page.locator(".wb-live"), page.locator(".wb-dashboard")
    stepper.get_by_role("button", name="Next").click()
    expect(stepper).to_contain_text("Step 2")
    expect(stepper).to_contain_text("<img")
    assert stepper.locator(".wb-masked").count() > 8 and page.evaluate("window.hacked") is None
    assert lab.evaluate("stepper.step") == "2"

    expect(dashboard).to_contain_text("validation loss")
    expect(dashboard).to_contain_text("left")
    lab.screenshot("batches")
    lab.screenshot("dashboard", ".wb-dashboard")
    expect(dashboard.locator("img")).to_have_css("filter", "none")
    lab.theme("dark")
    expect(dashboard.locator("img")).not_to_have_css("filter", "none")
    lab.theme("light")
    # The button has to work while a cell is waiting for the run.
    page.evaluate(f"() => {{ {KERNEL}.requestExecute({{code: 'await run'}}) }}")
    dashboard.get_by_role("button", name="Stop").click()
    expect(dashboard).to_contain_text("stopped")
    assert lab.evaluate("run.state, max(run.checkpoints) == run.step") == "stopped True"

    stopped_at = int(lab.evaluate("run.step"))
    page.evaluate(f"() => {{ {KERNEL}.requestExecute({{code: 'await trainer.start()', stop_on_error: false}}) }}")
    run = wb.Run(lab.root / "training-run")
    wait_for(lambda: run.step > stopped_at)
    page.evaluate(f"{KERNEL}.interrupt()")
    assert lab.evaluate("import psutil\nrun.state, psutil.Process().children()") == "stopped []"
    assert max(run.checkpoints) == run.step > stopped_at and run.metrics.step.is_unique
