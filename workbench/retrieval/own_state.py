"""A digest of the state of a user's own embedder or index, which shows whether a stored result still holds.

The state is all that Python can see: the object's code, its attributes, and the variables that its code reads. A change
outside Python, such as to a file or a server, is not seen, so ``overwrite=True`` alone never relies on the state.
"""

import inspect
import sys
import sysconfig
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from workbench import store

State = dict[str, str]  # Maps the path of each part to its digest. A path looks like "/closure/settings/length".
_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, np.generic)
_MOST_PARTS, _MOST_DEPTH = 1_000_000, 60
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_installed(module: str) -> bool:
    """Whether the module belongs to a library or to the workbench. Such code is identified by its name alone."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    known = module.partition(".")[0] in (*sys.builtin_module_names, "workbench")
    return module != "__main__" and (known or file.startswith(_LIBRARIES))


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """The global variables that the function reads, including those in the user's other modules."""
    names = _names_in(function.__code__)
    read = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    own = [each for each in read.values() if isinstance(each, ModuleType) and not _is_installed(each.__name__)]
    return read | {f"{each.__name__}.{name}": vars(each)[name] for each in own for name in names & vars(each).keys()}


def _open(value: Any) -> tuple[object, Mapping[Any, Any]]:
    """Split a value into the content that is hashed directly, and the named parts that are visited next."""
    if isinstance(value, _PLAIN):
        return repr(value), {}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value, {}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.detach().to("cpu", torch.promote_types(value.dtype, torch.float32)).numpy(), {}
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return (repr(items), {}) if all(isinstance(x, _PLAIN) for x in items) else (len(items), dict(enumerate(items)))
    if isinstance(value, dict):
        plain = {key if isinstance(key, _PLAIN) else number: part for number, (key, part) in enumerate(value.items())}
        return sorted(map(repr, plain)), plain
    if isinstance(value, ModuleType):
        return value.__name__, {}
    if isinstance(value, CodeType):  # The file name and line numbers are left out: they change when a cell is rerun.
        return value.co_code, {"names": value.co_names, "constants": value.co_consts}
    if isinstance(value, FunctionType | type) and _is_installed(str(value.__module__)):
        closure = inspect.getclosurevars(value).nonlocals if isinstance(value, FunctionType) else {}
        return f"{value.__module__}.{value.__qualname__}", closure  # A library's decorator holds the user's function.
    if isinstance(value, FunctionType):
        parts = {
            "code": value.__code__,
            "defaults": (value.__defaults__, value.__kwdefaults__),
            "attributes": vars(value),
        }
        return "function", parts | {"closure": inspect.getclosurevars(value).nonlocals, "globals": _globals_of(value)}
    if isinstance(value, type):
        members = {name: part for name, part in vars(value).items() if callable(part) or not name.startswith("__")}
        return value.__name__, members | {"__bases__": value.__bases__}
    if isinstance(value, MethodType):
        return "method", {"function": value.__func__, "self": value.__self__}
    if isinstance(value, property | staticmethod | classmethod):
        return "member", {"function": value.fget if isinstance(value, property) else value.__func__}
    try:
        reduced = value.__reduce_ex__(4)  # What pickle would store, which includes the state of compiled objects.
    except Exception:  # It cannot be pickled, like a lock, a connection or an open file.
        return type(value).__name__, {}
    if isinstance(reduced, str):
        return reduced, {"wrapped": getattr(value, "__wrapped__", None)}
    make, arguments, state, *items = (*reduced, None, None, None)[:5]
    attributes = state if isinstance(state, dict) else {"__state__": state}
    recipe = (type(value), make, arguments, [list(each or ()) for each in items])
    return "object", attributes | {"__recipe__": recipe}


def _walk(place: str, value: Any, ignored: Collection[str], seen: dict[int, Any]) -> Iterator[tuple[str, str]]:
    if place in ignored or (id(value) in seen and not isinstance(value, (*_PLAIN, tuple))):
        return
    seen[id(value)] = value  # The reference keeps the value alive, so that Python cannot reuse its id.
    if len(seen) > _MOST_PARTS or place.count("/") > _MOST_DEPTH:
        raise OverflowError
    itself, parts = _open(value)
    yield place, store.fingerprint(itself)
    for name in sorted(parts, key=repr):
        yield from _walk(f"{place}/{str(name).replace('/', '|')}", parts[name], ignored, seen)


def read_state(source: Any, ignored: Collection[str] = ()) -> State | None:
    """The state without the parts at or under the ``ignored`` paths, or None if some of it cannot be read."""
    try:
        return dict(_walk("", source, set(ignored), {}))
    except Exception:  # The object is too large, or the user's code raised an error while it was read.
        return None


def digest_state(source: Any, ignored: Collection[str] = ()) -> str | None:
    state = read_state(source, ignored)
    return None if state is None else store.fingerprint(state)


def state_of(source: Any) -> str:
    """The ``fingerprint`` that the user gave, or a digest of the state. If that cannot be read, it equals no other."""
    return str(getattr(source, "fingerprint", None) or digest_state(source) or uuid.uuid4().hex)


def changed_places(before: State | None, after: State | None) -> list[str]:
    """The outermost paths that differ. Callers use them to ignore what running changes, such as a cache."""
    if before is None or after is None:
        return []
    changed = {place for place in before.keys() | after.keys() if before.get(place) != after.get(place)}
    return sorted(place for place in changed if place.rpartition("/")[0] not in changed)
