"""Run the quickstart in another environment's JupyterLab, and use its widget. It needs a loopback to itself.

python -m tests.install.in_jupyterlab PREFIX NOTEBOOKS CHROMIUM
"""

import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.browser.conftest import KERNEL
from tests.install.support import bare
from tests.support import wait_for

ADDRESS = "http://127.0.0.1:8888/"


def browse(chromium):
    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page, asked = browser.new_page(viewport={"width": 1240, "height": 8000}), []  # Every cell is on the screen.
        page.set_default_timeout(180_000)
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{ADDRESS}lab/tree/quickstart.ipynb?token=test")
        page.wait_for_function(f"{KERNEL}?.connectionStatus === 'connected' && {KERNEL}.status === 'idle'")
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
        cell = page.locator(".wb-live .wb-cell[aria-current=true]")
        expect(cell).to_be_visible()
        page.locator(".wb-live input[data-action=sample]").fill("5")
        page.keyboard.press("Enter")
        expect(page.locator(".wb-live")).to_contain_text("Train sample 5")  # The kernel has drawn it anew.
        assert not [url for url in asked if url.startswith("http") and not url.startswith(ADDRESS)]


def main(prefix, notebooks, chromium):
    command = [
        *(prefix / "bin/jupyter", "lab", "--no-browser", "--ip=127.0.0.1", "--allow-root", "--expose-app-in-browser"),
        *("--IdentityProvider.token=test", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    log = notebooks.parent / "server.log"
    with log.open("w") as file:
        server = subprocess.Popen(command, cwd=notebooks, env=bare(prefix, notebooks.parent), stdout=file, stderr=file)
    try:
        wait_for(lambda: "is running at" in log.read_text() or server.poll() is not None, 300)
        browse(chromium)
    finally:
        server.terminate()
        server.wait()
        print(log.read_text()[-2000:], flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
