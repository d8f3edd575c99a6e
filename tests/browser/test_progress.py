import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

SHORT_JOBS = """
import time
from tqdm import tqdm
from workbench.launch.shards import progress

for n in range(100):
    with progress(3, "Short") as bar:
        time.sleep(n % 20 / 500)
        bar.update(3)
"""
LONG_JOB = """
bar = progress(8, "Reading <b>$a$</b>", "shard", initial=1)
time.sleep(0.15)
bar.update(2)
tqdm.write("A line")
"""


def test_a_bar_shows_its_count_and_goes_without_an_error_however_short_the_job(lab):
    page = lab.run([SHORT_JOBS, LONG_JOB])
    bar = page.locator(".jp-OutputArea .widget-html")
    expect(bar).to_contain_text("3/8")
    expect(bar).to_contain_text("Reading <b>$a$</b>")
    assert bar.locator("progress").evaluate("bar => bar.position") == 3 / 8
    lab.screenshot("progress", ".jp-CodeCell")
    lab.evaluate("bar.close()")
    expect(page.locator(".jp-OutputArea .jupyter-widgets")).to_have_count(0)
    assert lab.errors == []
