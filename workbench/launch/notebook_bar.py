"""A progress bar that leaves no widget in a notebook. Reloaded, a closed widget would say "model not found"."""

from html import escape
from typing import Any

from IPython.display import display
from ipywidgets import HTML
from tqdm import tqdm

_CLEAR_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAQAAAC1HAwCAAAAC0lEQVR4nGNgYAAAAAMAAbitOmMAAAAASUVORK5CYII="


class NotebookBar(tqdm):
    """One widget. tqdm's own is a box of three, which raises in the page if it closes before they are drawn."""

    _output: Any = None

    def __init__(self, **options: Any) -> None:
        super().__init__(gui=True, **options)
        self._widget = HTML()
        self._text = repr(self._widget)
        self._output = display(self._widget, display_id=True)
        self.refresh()

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        text = self.format_meter(**self.format_dict | {"ncols": 0})
        share = f' value="{self.n}" max="{self.total}"' if self.total else ""
        self._widget.value = f'<progress{share} style="vertical-align: middle"></progress> {escape(text)}'

    def clear(self, nolock: bool = False) -> None:
        """tqdm calls this to make room for printed lines, which a notebook puts below the bar."""

    def close(self) -> None:
        super().close()
        if self._output is not None:
            # JupyterLab shows the image. nbval ignores it, and compares the text with that of a new bar.
            output, self._output = self._output, None
            output.update({"text/plain": self._text, "image/png": _CLEAR_PIXEL}, raw=True)
            self._widget.close()
