"""A run, live."""

import base64
import io
import threading
import time
from datetime import timedelta
from typing import Any

import pandas as pd
from markupsafe import Markup
from matplotlib import rcParams
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from workbench.train import Run
from workbench.views.curves import FIGURE_SIZE, draw_run
from workbench.views.markup import asset, button, div, heading, join, span, tag
from workbench.views.page import STYLE, Page

_FIGURES = {
    "loss": "loss <b>{:.3f}</b>",
    "val_loss": "validation loss <b>{:.3f}</b>",
    "tokens_per_second": "<b>{:,.0f}</b> tokens/s",
    "memory_gb": "<b>{:.2f}</b> GB a rank",
    "utilisation": "MFU <b>{:.0%}</b>",
}
_STILL_SECONDS = 30  # How often the static rendering of a live run is replaced.


class Dashboard(Page):
    """It follows the run until that ends. ``refresh()`` reads the run's folder again at any time."""

    _style = STYLE + asset("dashboard.css")
    _remedy = (
        "A run saves and ends with its kernel, unless it is detached. Run the cells above and this one again to go on."
    )

    def __init__(self, run: Run) -> None:
        self.run = run
        self._running = self._following = False
        self._measured: object = None
        self._curves, self._next_curves = "", 0.0
        self._stills: Any = None  # One handle reaches every output that shows this dashboard.
        super().__init__()
        self._twin = self.model_id
        self._listen_past_cells()
        self.follow(run)

    def __repr__(self) -> str:
        return "Dashboard(run.plot() draws the same curves without a kernel)"

    def follow(self, run: Run) -> None:
        """Show ``run``, which has been started in the same folder."""
        with self._lock:
            self.run, self._next_curves = run, 0.0
            if self._read() and not self._following:
                self._following = True
                threading.Thread(target=self._keep_reading, daemon=True).start()

    def _keep_reading(self) -> None:
        next_still = time.monotonic() + _STILL_SECONDS
        while self.comm is not None and threading.main_thread().is_alive():
            with self._lock:
                self._following = self._read()
                if not self._following or time.monotonic() > next_still:
                    self._replace_stills()
                    next_still = time.monotonic() + _STILL_SECONDS
                if not self._following:
                    return
            time.sleep(0.5)

    def _read(self) -> bool:
        with self._lock:
            self._draw()
            return self._running

    def refresh(self) -> bool:
        """Read the run's folder again, and return whether the run is still going."""
        running = self._read()
        self._replace_stills()
        return running

    def _display_still(self) -> None:
        from IPython.display import display

        self._stills = display(self._still(), raw=True, display_id=self.model_id)

    def _replace_stills(self) -> None:
        if self._stills:
            self._stills.update(self._still(), raw=True)

    def _on_stop(self, _value: None) -> None:
        self.run.stop(wait=False)

    def _on_key(self, key: str) -> None:
        """There is nothing to step through."""

    def _toolbar(self) -> str:
        return ""

    def _body(self) -> str:
        try:
            shown = self._progress()
        except Exception as error:  # The folder may have been moved or replaced, or its disk may be away for a while.
            self._running, shown = self.run.has_workers, div("wb-error", error)
        return div("wb-dashboard", shown, self._curves)

    def _progress(self) -> str:
        run = self.run
        running, state, step, steps, left = run.running, run.state, run.step, run.config.train_steps, run.seconds_left
        stopping = running and run.folder.told_to_stop
        words = [tag("b", "stopping" if stopping else state)]
        if left is not None:
            words.append(tag("span", f"{timedelta(seconds=round(left))} left"))
        # What a live run is doing is true only now, so it is hidden from a page that has lost its kernel.
        now = span("wb-now wb-live-only" if running else None, join(words, " · "), " ·")
        then = span("wb-static-only", "not finished when this was drawn ·") if running else ""
        stop = button("Stop", "stop", title="Save this step, and stop", data_idle=stopping or not running)
        place = tag("progress", value=step, max=steps), now, then, span(None, f"step {step:,} of {steps:,}")
        if not running or time.monotonic() > self._next_curves:
            began = time.thread_time()
            self._draw_curves(run.metrics)
            # Drawing should not take the workers' cores.
            self._next_curves = time.monotonic() + max(1.0, 8 * (time.thread_time() - began))
        self._running, failure = running, run.error
        return join([heading(*place, span("wb-push wb-live-only", stop)), div("wb-error", failure) if failure else ""])

    def _draw_curves(self, metrics: pd.DataFrame) -> None:
        if self._measured == (measured := (len(metrics), metrics.loss.sum())):
            return
        self._measured = measured
        known = {name: values.iloc[-1] for name in _FIGURES if len(values := metrics[name].dropna())}
        figures = join((Markup(_FIGURES[name].format(value)) for name, value in known.items()), " · ")
        figure, picture = Figure(FIGURE_SIZE, layout="constrained"), io.BytesIO()
        draw_run(figure, metrics)
        figure.savefig(picture, format="png", dpi=110)
        light = "wb-light-picture" * (min(to_rgb(rcParams["figure.facecolor"])) > 0.5)
        data = base64.b64encode(picture.getvalue()).decode()  # It needs no escaping, whose cache would keep it.
        image = Markup(f'<img class="{light}" alt="Training curves" src="data:image/png;base64,{data}">')
        self._curves = div(None, f"As of step {metrics.step.iloc[-1]:,}: " if known else "", figures) + image
