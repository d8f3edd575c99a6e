"""Single files of a model that is either a local folder or a name on the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path

from workbench.errors import NotFound


def model_file(source: str, name: str) -> Path | None:
    """The local path of the model's file, or ``None`` if it cannot be had. A cached file needs no network."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(source, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(source, name), timeout=10)  # Never retries.
    except Exception:  # A bad name, a missing file and no network have no common base class.
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:
        raise NotFound(f"The download of {name} from {source!r} failed ({error}); try again.") from error


def not_found(parameter: str, source: str, offline: str) -> NotFound:
    return NotFound(
        f"{parameter}={source!r} is neither a local path nor a model that the Hugging Face hub gave. Check the name "
        f"and the network; offline, pass a local folder, or {offline}."
    )
