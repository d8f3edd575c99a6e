"""Single files of a model that is either a local folder or a name on the Hugging Face hub."""

from __future__ import annotations

import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import NotFound

_TIMEOUT_SECONDS = 10


@dataclass
class _Outage:
    """Why the latest request had no answer. Loading a model takes many requests, and only the first should wait."""

    reason: str | None = None
    until: float = 0.0


_outage = _Outage()


def _hub_has(source: str, name: str) -> bool:
    import huggingface_hub as hub

    if (began := time.monotonic()) < _outage.until:
        return False
    _outage.reason = None
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(source, name), timeout=_TIMEOUT_SECONDS)  # Never retries.
    except hub.errors.EntryNotFoundError:
        with suppress(Exception):  # This has the cache note the absence, which is then known offline too.
            hub.hf_hub_download(source, name)
    except hub.errors.HFValidationError:
        pass
    except Exception as error:  # The classes are those of whichever HTTP client this version uses.
        if getattr(getattr(error, "response", None), "status_code", None) not in (401, 403, 404):
            offline = isinstance(error, hub.errors.OfflineModeIsEnabled)
            _outage.reason = "HF_HUB_OFFLINE is set" if offline else f"{hub.constants.ENDPOINT}: {type(error).__name__}"
            if time.monotonic() - began > _TIMEOUT_SECONDS / 2:  # A refusal is quick, and may as well be had again.
                _outage.until = time.monotonic() + 2 * _TIMEOUT_SECONDS
    else:
        return True
    return False


def model_file(source: str, name: str) -> Path | None:
    """The local path of the model's file, or ``None`` if it cannot be had. A cached file needs no network."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    import huggingface_hub as hub

    def cached(file: str) -> object:
        with suppress(ValueError, OSError):  # No name of a model.
            return hub.try_to_load_from_cache(source, file)
        return None

    if (found := cached(name)) is not None:
        return Path(found) if isinstance(found, str) else None
    if not _hub_has(source, name):
        if _outage.reason and any(isinstance(cached(file), str) for file in ("config.json", "tokenizer.json")):
            warnings.warn(
                f"The Hugging Face hub cannot be reached ({_outage.reason}), and {name} of {source!r} is not in the "
                "cache, so the model is taken to have none. Load it once with a network to be sure.",
                stacklevel=2,
            )
        return None
    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:
        raise NotFound(f"The download of {name} from {source!r} failed ({error}); try again.") from error


def not_found(parameter: str, source: str, offline: str) -> NotFound:
    """Why ``model_file`` has just given ``None``, and what works without a network."""
    if _outage.reason and not Path(source).is_dir():
        return NotFound(
            f"{parameter}={source!r} is neither a local path nor in the cache, and the Hugging Face hub cannot be "
            f"reached ({_outage.reason}). Offline, pass a local folder, or {offline}."
        )
    return NotFound(
        f"{parameter}={source!r} is neither a local path nor a model that the Hugging Face hub gave. Check the name, "
        f"and log in if the model is private; offline, pass a local folder, or {offline}."
    )
