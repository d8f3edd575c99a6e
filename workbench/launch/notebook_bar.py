"""A progress bar that leaves no widget in a notebook. Reloaded, a closed widget would say "model not found"."""

from typing import Any

from IPython.display import display
from tqdm.notebook import tqdm

_CLEAR_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAQAAAC1HAwCAAAAC0lEQVR4nGNgYAAAAAMAAbitOmMAAAAASUVORK5CYII="


class NotebookBar(tqdm):
    _output: Any = None

    def __init__(self, **options: Any) -> None:
        super().__init__(display=False, **options)
        self._text = self.container.__repr__(pretty=True)
        self._output = display(self.container, display_id=True)

    def close(self) -> None:
        super().close()
        if self._output is not None:
            # JupyterLab shows the image. nbval ignores it, and compares the text with that of a new bar.
            output, self._output = self._output, None
            output.update({"text/plain": self._text, "image/png": _CLEAR_PIXEL}, raw=True)
