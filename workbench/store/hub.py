"""The files of a model on the Hugging Face hub, as one local folder that holds one commit.

A model that runs without its pooling or its special tokens gives wrong numbers and no error. So a partial snapshot is
completed from the hub, or else refused. A complete one needs no network.
"""

import glob
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

import huggingface_hub as hub

from workbench.errors import NotFound
from workbench.store.files import files_in, read_json

Part = Literal["tokenizer", "weights", "sentence"]  # The last stands for the files of sentence-transformers.

_TIMEOUT_SECONDS = 10
_SHORTEST_HASH = 7
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZER_SETTINGS = r"(tokenizer_config|special_tokens_map|added_tokens)\.json|chat_template\.jinja"
_VOCABULARIES = r"vocab\.(json|txt)|merges\.txt|[^/]+\.model"
_SENTENCE_FILES = r"(modules|config_sentence_transformers|sentence_.+_config)\.json|\d+_\w+/[^/]+"
_USUAL_FILES = (
    *("config.json", *_WEIGHTS, "tokenizer.json", "tokenizer_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
)


def files_of_parts(files: Collection[str], parts: Collection[Part]) -> list[str]:
    """Those of a model's files that these parts need. A model may hold its weights in many formats, and one is read."""
    patterns = []
    if "tokenizer" in parts:
        patterns += [_TOKENIZER_SETTINGS, r"tokenizer\.json" if "tokenizer.json" in files else _VOCABULARIES]
    if "weights" in parts:
        weights = next((name for name in _WEIGHTS if name in files), _WEIGHTS[0])
        patterns += [r"config\.json", re.escape(weights)]
        if weights.endswith(".index.json"):
            patterns.append(rf"[^/]+-of-\d+\.{weights.split('.')[1]}")
    if "sentence" in parts:
        patterns.append(_SENTENCE_FILES)
    return sorted(name for name in files if re.fullmatch("|".join(patterns), name))


def _cache_of(name: str) -> Path:
    """The model's folder in the hub's documented cache layout."""
    from huggingface_hub import constants  # It reads HF_HOME on import, and a notebook may set that first.

    return Path(constants.HF_HUB_CACHE, f"models--{name.partition('@')[0].replace('/', '--')}")


def cached_revisions(name: str) -> list[str]:
    """The commits of a hub model of which the cache holds any file."""
    return sorted(folder.name for folder in _cache_of(name).glob("snapshots/*"))


def _cached_commit(name: str, revision: str) -> str | None:
    """The cached commit that a branch, a tag or the start of a commit's hash stands for."""
    if (reference := _cache_of(name) / "refs" / revision).is_file():
        return reference.read_text().strip()
    starting = [commit for commit in cached_revisions(name) if commit.startswith(revision)]
    return starting[0] if len(starting) == 1 and len(revision) >= _SHORTEST_HASH else None


def _expected_files(name: str, snapshot: Path) -> set[str]:
    """The files that a commit has, as far as the cache can tell.

    ``snapshot_download`` leaves a list of them. A cache that was filled file by file has no list, so each usual file,
    and each file that another one refers to, is expected unless the cache has a note that it does not exist.
    """
    from huggingface_hub import errors  # It imports the HTTP client, which would slow the opening of any result.

    with suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path for file in hub.get_cached_repo_tree(name, revision=snapshot.name)}
    present = files_in(snapshot)
    expected = {*present, *_USUAL_FILES}
    for index in present & {f"{weights}.index.json" for weights in _WEIGHTS}:
        expected.update(read_json(snapshot / index)["weight_map"].values())
    if "modules.json" in present:
        modules = read_json(snapshot / "modules.json")
        expected.update(f"{each['path']}/config.json" for each in modules if not each["type"].endswith("Normalize"))
        expected.update(f"{each['path']}/model.safetensors" for each in modules if each["type"].endswith("Dense"))
    expected.add("merges.txt" if "vocab.json" in present else "vocab.txt")
    return expected - files_in(_cache_of(name) / ".no_exist" / snapshot.name)


def model_folder(
    source: str,
    parts: Collection[Part] = ("weights", "tokenizer"),
    revision: str | None = None,
    *,
    parameter: str = "source",
    offline: str = "a checkpoint that you have",
) -> Path:
    """A local path as it is, or the snapshot of a hub model. A snapshot's folder is named by its commit.

    Args:
        source: A local path, or a hub name that may end in ``@`` and a branch, tag or commit.
        parts: What the snapshot must hold. Nothing else is downloaded.
        revision: A commit. By default the one that is cached, or else the newest.
        parameter: The name under which the user passed ``source``, for error messages.
        offline: What the user can pass instead without a network, for error messages.
    """
    if (local := Path(source).expanduser()).exists():
        return local
    repository, _, asked = source.partition("@")
    revision = revision or _cached_commit(repository, asked or "main")
    state = "is neither a local path nor in the cache"
    if revision is not None:
        snapshot = _cache_of(source) / "snapshots" / revision
        needed = files_of_parts(_expected_files(repository, snapshot), parts)
        if not (missing := [name for name in needed if not (snapshot / name).is_file()]):
            return snapshot
        state = f"is only partly cached: its {missing[0]}, if it has one, is missing from commit {revision[:12]}"

    from huggingface_hub import errors

    try:  # The hub is asked for the list of files first, because snapshot_download has no timeout.
        listing = hub.model_info(repository, revision=revision or asked or None, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The classes are those of whichever HTTP client this version uses.
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if revision is None and (status in (401, 403, 404) or isinstance(error, errors.HFValidationError)):
            raise NotFound(
                f"{parameter}={source!r} is neither a local path nor a model that the Hugging Face hub gave. Check the "
                f"name{' and the revision' if asked else ''}, and log in if the model is private; offline, pass a "
                f"local folder, or {offline}."
            ) from None
        reason = f"{hub.constants.ENDPOINT}: {status or type(error).__name__}"
        raise NotFound(
            f"The model {source!r} {state}, and the Hugging Face hub cannot be reached "
            f"({'HF_HUB_OFFLINE is set' if hub.is_offline_mode() else reason}). Make the same call once with a "
            f"network. Offline, pass a local folder with the whole model, or {offline}."
        ) from None

    offered = {file.rfilename for file in listing.siblings or ()}
    needed = files_of_parts(offered, parts)
    if "weights" in parts:  # Only exports use this file, so a snapshot without it still counts as complete.
        needed += offered & {"generation_config.json"}
    try:
        patterns = list(map(glob.escape, needed))
        snapshot = Path(hub.snapshot_download(repository, revision=revision or asked or None, allow_patterns=patterns))
        for name in needed:  # If the connection breaks, snapshot_download can return what the cache had before.
            (snapshot / name).stat()
    except Exception as error:
        raise NotFound(f"The download of {source!r} failed ({error}); try again.") from error
    return snapshot
