"""A real JupyterLab on loopback, driven by a real Chromium.

def test_it(lab):
    page = lab.run(["import workbench as wb", "..."])     # or the path of a notebook
    page.locator(".wb-live").click()
    assert lab.evaluate("widget.sample_id") == "3"        # what the kernel prints
    lab.screenshot("name")                                # both themes, into $WORKBENCH_SCREENSHOTS if it is set
"""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest

from tests.support import wait_for

KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
# A widget is hidden behind its still picture until the kernel answers it, and Playwright finds text in hidden elements.
ALL_LIVE = """() => !document.querySelector(".wb-live[hidden]")
    && ![...document.querySelectorAll(".wb-static[data-twin]")].some((still) => still.checkVisibility())"""
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


class Lab:
    def __init__(self, server, page):
        self.root, self._url, self._token = server
        self.page = page
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))

    def open(self, notebook):
        name = f"{uuid.uuid4().hex[:8]}.ipynb"
        if isinstance(notebook, Path):
            shutil.copy(notebook, self.root / name)
        else:
            cells = [nbformat.v4.new_code_cell(code) for code in notebook]
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
            nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.root / name)
        return self.visit(name)

    def visit(self, name):
        """Open a notebook that lies under the server's root."""
        self.page.goto(f"{self._url}lab/workspaces/{uuid.uuid4().hex[:8]}/tree/{name}?token={self._token}")
        self.page.wait_for_function(f"{KERNEL}?.connectionStatus === 'connected' && {KERNEL}.status === 'idle'")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")
        return self.page

    def run(self, notebook):
        self.open(notebook)
        return self.run_all()

    def run_all(self):
        self.page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
        assert self.failures() == []
        self.page.wait_for_function(ALL_LIVE)
        return self.page

    def failures(self):
        """What each cell that failed has printed in place of a traceback, or as one."""
        cells = self.page.evaluate("jupyterapp.shell.currentWidget.context.model.toJSON().cells")
        outputs = (output for cell in cells for output in cell.get("outputs", ()))
        return ["\n".join(output["traceback"]) for output in outputs if output["output_type"] == "error"]

    def evaluate(self, code):
        """Run code in the kernel, and return what its last line gives, printed."""
        *statements, last = code.split("\n")
        return self.page.evaluate(
            f"""async (code) => {{
                const future = {KERNEL}.requestExecute({{code}});
                let text = "";
                future.onIOPub = ({{content}}) => text += content.text ?? content.evalue ?? "";
                await future.done;
                return text.trim();
            }}""",
            "\n".join([*statements, f"print({last})"]),
        )

    def start_cell(self, number, wait=False):
        """Run a cell of the notebook. With ``wait``, return when it has ended and its widgets are live."""
        self.page.evaluate(
            """async ([number, wait]) => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = number;
                const ended = jupyterapp.commands.execute("notebook:run-cell");
                if (wait) await ended;
            }""",
            [number, wait],
        )
        if wait:
            self.page.wait_for_function(ALL_LIVE)

    @contextmanager
    def busy(self):
        """The kernel runs a cell for as long as this block lasts."""
        flag = self.root / uuid.uuid4().hex
        code = (
            f"import os, time\nopen({str(flag)!r}, 'w').close()\nwhile os.path.exists({str(flag)!r}): time.sleep(0.01)"
        )
        self.page.evaluate(f"(code) => {{ {KERNEL}.requestExecute({{code}}) }}", code)
        wait_for(flag.exists)
        try:
            yield
        finally:
            flag.unlink()

    def settle(self):
        """Wait until the kernel has answered all that was sent, and the pages show it."""
        self.evaluate("0")
        self.page.wait_for_function("!document.querySelector('.wb-live[aria-busy=true]')")

    def restart(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel().then(() => null)")

    def theme(self, name):
        theme = f"JupyterLab {name.capitalize()}"
        self.page.evaluate("(theme) => jupyterapp.commands.execute('apputils:change-theme', {theme})", theme)
        self.page.wait_for_selector(f"body[data-jp-theme-name='{theme}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def screenshot(self, name, selector=".wb-live", themes=("dark", "light")):
        if folder := os.environ.get("WORKBENCH_SCREENSHOTS"):
            self.page.mouse.move(0, 0)
            for theme in themes:
                self.theme(theme)
                self.page.locator(selector).last.screenshot(path=Path(folder, f"{name}-{theme}.png"))


@pytest.fixture(scope="session")
def lab_server(chromium, tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    (root := home / "root").mkdir()
    for name, settings in SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    folders = {f"JUPYTER_{name}_DIR": name.lower() for name in ("CONFIG", "DATA", "RUNTIME")}
    folders |= {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "workspaces"}
    folders |= {"WORKBENCH_DATA": "results", "IPYTHONDIR": "ipython"}
    environment = os.environ | {name: str(home / folder) for name, folder in folders.items()}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root"),
        *("--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in (home / "server.log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (home / "server.log").read_text()
            time.sleep(0.1)
        # The file may still be empty when the log gives the address.
        info = json.loads(wait_for(lambda: "".join(map(Path.read_text, (home / "runtime").glob("jpserver-*.json")))))
        yield root, info["url"], info["token"]
    finally:
        server.terminate()
        server.wait(30)


@pytest.fixture(scope="session")
def browser(chromium):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=quiet)
        yield launched
        launched.close()


@contextmanager
def local_page(browser):
    """A page that can load nothing but local files and loopback."""
    context = browser.new_context(viewport={"width": 1240, "height": 1500})
    context.set_default_timeout(90_000)
    context.route(lambda url: not url.startswith(("http://127.0.0.1", "file:")), lambda route: route.abort())
    yield (page := context.new_page())
    page.evaluate("window.jupyterapp?.serviceManager.sessions.shutdownAll()")
    context.close()


@pytest.fixture
def page(browser):
    with local_page(browser) as opened:
        yield opened


@pytest.fixture
def lab(lab_server, page):
    return Lab(lab_server, page)
