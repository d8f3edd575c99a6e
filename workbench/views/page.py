"""The base of the browsers: a widget whose page is drawn in Python.

One drawing serves the live widget, the static rendering and a saved file. The script shows the page and reports what
the reader did with an element that has ``data-action``. A report may wait behind a running cell, so it says what the
page showed and which state the reader wants. Each report gets a reply.
"""

import asyncio
import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from ipywidgets.comm import get_comm_manager
from markupsafe import Markup

from workbench import store
from workbench.errors import Conflict, WorkbenchError, check_id, check_int
from workbench.views.markup import asset, div, join, note, static, tag

STYLE = asset("page.css")
_LIVE_STYLE = asset("live.css")
# A notebook that is opened again has no widget behind its output, and JupyterLab would print an error there.
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has([data-twin]) + .jp-OutputArea-child:not(:has(.wb-live)) { display: none; }\n"
)
_WATCH_SECONDS = 0.3
_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
_DOCTYPE = '<!doctype html><meta charset="utf-8">'
_SAVED_PAGE = re.compile(  # Or an empty file, such as a temporary one.
    rf'({_DOCTYPE}<title>[^<]*</title><style>.*?</style><div class="wb [^"]*wb-static.*</div>)?'.encode(), re.DOTALL
)


class State(traitlets.Any):
    """A trait that the page is drawn from. ``check(page, value)`` returns the value to keep, or raises."""

    def __init__(self, default: Any = None, check: Callable[[Any, Any], Any] = lambda _page, value: value) -> None:
        super().__init__(default)
        self.tag(draws=True, check=check)


def sets(name: str, *, number: bool = False) -> Callable[[Any, str], None]:
    """An action that sets the state ``name`` to what was typed or chosen. A ``number`` may be typed with commas."""
    return lambda page, value: setattr(page, name, check_int(name, value.replace(",", ""), 0) if number else value)


class Page(anywidget.AnyWidget):
    """Subclasses define their ``State`` traits, ``_toolbar``, ``_body``, and ``_on_NAME(value)`` for each action."""

    _esm = asset("page.js")
    _style = STYLE
    _html = traitlets.Unicode().tag(sync=True)
    _twin = traitlets.Unicode().tag(sync=True)
    _reply = traitlets.Dict().tag(sync=True)  # A trait, because a custom message could overtake the page.
    _past_cells = traitlets.Unicode().tag(sync=True)  # A comm target that is heard while a cell runs, if any.
    _held = True  # Nothing is drawn while the page is being constructed or changed.
    # The states that say what the page shows. An action below the toolbar first returns to those that the reader saw.
    _subject: tuple[str, ...] = ()
    _remedy = "Copy any text that is not saved. Then run the cells above and this one again."
    _on_step: Callable[..., None]
    error = traitlets.Unicode(help="Why the last click or key did nothing; empty if it worked.")

    def __init__(self, **selection: Any) -> None:
        self._css = self._style + _LIVE_STYLE
        self._views: set[str] = set()
        self._watching = False
        super().__init__()
        for name, value in selection.items():
            setattr(self, name, value)
        self._held = False
        self._draw()
        self.on_msg(self._receive)

    @cached_property
    def _lock(self) -> threading.RLock:
        """A front end may deliver clicks on another thread than that of the cells."""
        return threading.RLock()

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(getattr(type(self), name, None), State):
            return super().__setattr__(name, value)
        with self._one_change():
            before = getattr(self, name)
            self.set_trait(name, self.trait_metadata(name, "check")(self, value))
            if getattr(self, name) != before:
                self._follow(name)

    def _follow(self, name: str) -> None:
        """Adjust the other state after the state ``name`` has changed."""

    def _overview(self) -> str:
        """What stands above the toolbar."""
        return ""

    def _toolbar(self) -> str:
        raise NotImplementedError

    def _body(self) -> str:
        raise NotImplementedError

    def _on_key(self, key: str) -> None:
        self._on_step("-1" if key in ("left", "up") else "1")

    def _is_stale(self) -> bool:
        """Whether a file that the page shows has changed since it was drawn."""
        return False

    def _draw(self) -> None:
        self._parts = self._overview(), self._toolbar(), self._body()
        store.release_read_pages()
        self._publish()

    def _publish(self) -> None:
        overview, controls, body = self._parts
        about = json.dumps({name: getattr(self, name) for name in self._subject})
        toolbar = div("wb-toolbar", controls, data_about=about, data_remedy=self._remedy)
        alert = div("wb-error", self.error, role="alert") if self.error else ""
        self._html = str(join([overview, toolbar, alert, body]))

    @property
    def _content(self) -> str:
        """The page without its toolbar."""
        self._catch_up()
        return join([self._parts[0], self._parts[2]])

    @contextmanager
    def _one_change(self) -> Iterator[None]:
        """Set any state, then draw once, then notify observers. If anything fails, all state is restored."""
        with self._lock:
            if self._held:
                yield
                return
            before = self.trait_values(draws=True)
            with self.hold_trait_notifications():
                self._held = True
                try:
                    yield
                    self.error = ""
                    self._draw()
                except BaseException:
                    for name, value in before.items():
                        self.set_trait(name, value)
                    raise
                finally:
                    self._held = False

    def _attempt(self, work: Callable[[], object]) -> str:
        """Do the work. If it fails, the page stays usable and shows the reason, which is also returned."""
        try:
            work()
        except (Exception, KeyboardInterrupt) as error:
            self.error = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
            self._publish()
            return self.error
        return ""

    def _act(self, action: str, value: Any, about: dict[str, Any]) -> None:
        with self._one_change():
            for name in self._subject:
                if name in about and about[name] != getattr(self, name):
                    setattr(self, name, about[name])
            getattr(self, f"_on_{action}")(value)

    def _receive(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        action, value, error = message["action"], message.get("value"), ""
        with self._lock, self.hold_sync():
            if action == "hello":
                self._views.add(str(value))
                if not self._watching:
                    self._watch()
            elif action == "goodbye":
                self._views.discard(str(value))
            else:
                error = self._attempt(lambda: self._act(action, value, message.get("about", {})))
            self._reply = {"id": message.get("id"), "error": error}

    def _listen_past_cells(self) -> None:
        """Take messages on a thread of their own, even while a cell runs. The page must share no data with cells."""

        def deliver(comm: Any, message: dict[str, Any]) -> None:
            self._receive(self, message["content"]["data"], [])
            comm.close()

        self._past_cells = f"workbench-{self.model_id}"
        get_comm_manager().register_target(self._past_cells, deliver)

    def _catch_up(self) -> None:
        with self._lock:
            self._attempt(lambda: self._is_stale() and self._draw())  # type: ignore[func-returns-value]

    def _watch(self) -> None:
        """While the page is on a screen, follow its files. This runs in the kernel's event loop, between cells."""
        self._catch_up()
        self._watching = False
        if self._views and self.comm is not None:
            with suppress(RuntimeError):  # There is no loop outside a kernel.
                asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)
                self._watching = True

    def _repr_html_(self) -> str:
        return static(self._style, self._content)

    def _still(self) -> dict[str, str]:
        """The output that stands in for the widget without a kernel."""
        hint = note("This is a still picture. The controls appear once a kernel has run this cell and is free.")
        rendering = static(self._style + _HIDE_DEAD_WIDGET, join([self._content, hint]), data_twin=self._twin)
        return {"text/html": rendering, "text/plain": repr(self)}

    def _display_still(self) -> None:
        from IPython.display import display

        self._twin = store.fingerprint(self._content)[:12]
        display(self._still(), raw=True)

    def _ipython_display_(self) -> None:
        """Show the static rendering, then the widget, which replaces it once a kernel answers."""
        from IPython.display import display

        self._display_still()
        view = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        display({_WIDGET_TYPE: view, "text/plain": "(Run this cell in JupyterLab to browse.)"}, raw=True)

    def save_html(self, path: store.StrPath) -> Path:
        """Save what is shown at ``path``, as one file that needs neither Python nor a network.

        A file that is already there is replaced only if it is a page that was saved this way.
        """
        file = store.as_path("path", path).resolve()
        store.check_not_in_megatron_directory(file)
        head = Markup(_DOCTYPE) + tag("title", repr(self))
        try:
            if file.exists() and not _SAVED_PAGE.fullmatch(file.read_bytes()):
                raise Conflict(f"{file} is not a page that save_html wrote; move it, or choose another path.")
            with store.atomic_write(file) as temporary:
                temporary.write_text(head + static(self._style, self._content), encoding="utf-8")
        except WorkbenchError:
            raise
        except OSError as error:
            raise WorkbenchError(f"{file} cannot be written ({error.strerror}); choose another path.") from None
        return file


class PagedPage(Page):
    """A page that shows a long list in parts. ``page`` is the number of the part, out of ``_page_count()``."""

    _page_count: Callable[..., int]
    page = State(0, lambda self, value: check_id("page", value, self._page_count()))

    def _on_page(self, value: str) -> None:
        self.page = (self.page + int(value)) % self._page_count()
