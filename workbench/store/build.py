"""Writing a result: work is staged in ``.partial/`` and published whole, so a finished result is never damaged.

    with build(out, Plan("corpus", 1, parameters, inputs), overwrite=overwrite) as job:
        if job.needed:
            job.step("shard-0", write_shard)      # skipped when an earlier attempt finished it
            job.finish(merge)                     # merge writes into job.path and returns the summary
    folder = open_folder(out, "corpus", 1)

Several machines can share one build: one leads and holds the writer's lock; the others, with ``assist=True``, take
steps and wait for the result.
"""

from __future__ import annotations

import errno
import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock

from workbench.errors import Conflict, Damaged, InvalidValue, WorkbenchError, check_bool
from workbench.store.files import (
    StrPath,
    as_path,
    check_not_in_megatron_directory,
    checksum,
    read_json,
    require_space,
    sync,
    to_json,
    write_json,
)
from workbench.store.folder import MANIFEST, STAGING, Folder, is_result, read_manifest

_LOCK = ".lock"
_PLAN = ".plan.json"
_REPLACED = ".replaced.json"
_REFUSED = ".refused"
_STEPS = ".steps"
_LEADER_WAIT_SECONDS = 3600


@dataclass(frozen=True)
class Plan:
    """All that decides a result's content: JSON ``parameters``, and ``inputs`` as name -> fingerprint."""

    kind: str
    version: int
    parameters: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)

    def differences(self, stored: Plan | Folder) -> list[str]:
        if stored.kind != self.kind:
            return [f"it is of kind {stored.kind!r}, not {self.kind!r}"]
        parameters, inputs = json.loads(to_json([self.parameters, self.inputs]))
        found = [
            f"{name} was {stored.parameters.get(name)!r} and is now {parameters.get(name)!r}"
            for name in {**stored.parameters, **parameters}
            if stored.parameters.get(name) != parameters.get(name)
        ]
        for name in {**stored.inputs, **inputs}:
            if stored.inputs.get(name) != inputs.get(name):
                verb = "is new" if name not in stored.inputs else "is gone" if name not in inputs else "has changed"
                found.append(f"{name} {verb}")
        return found


def refuse_changed(root: Path, differences: list[str], state: str = "a result") -> Conflict:
    shown = "; ".join(differences[:6]) + (f"; and {len(differences) - 6} more" if len(differences) > 6 else "")
    return Conflict(
        f"{root} holds {state} built differently: {shown}. Pass overwrite=True to replace it, or choose another folder."
    )


@contextmanager
def writer_lock(root: Path) -> Iterator[None]:
    """Create ``root`` and be its only writer. The operating system frees the lock of a killed process."""
    check_not_in_megatron_directory(root)
    lock = filelock.FileLock(root / _LOCK, timeout=1)
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise Conflict(f"Another process is writing {root}; wait for it, or choose another folder.") from None
    except OSError as error:
        raise InvalidValue(f"{root} cannot be written as a folder ({error.strerror}); choose another path.") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Build:
    """A build in progress. It is small and picklable, so workers can take steps of it."""

    root: Path
    plan: Plan
    needed: bool = True
    assist: bool = False

    @property
    def path(self) -> Path:
        """Where the result's files go. Names that start with a dot are scratch, and are not published."""
        return self.root / STAGING

    def step_path(self, name: str) -> Path:
        return self.path / _STEPS / name

    def is_done(self, name: str) -> bool:
        """Whether the step finished, and the files that it left in its folder are still whole."""
        try:
            sizes = read_json(self.step_path(f"{name}.json"))["files"]
            return all((self.step_path(name) / file).stat().st_size == size for file, size in sizes.items())
        except (WorkbenchError, OSError):
            return False

    def result(self, name: str) -> Any:
        return read_json(self.step_path(f"{name}.json"))["result"]

    def step(self, name: str, work: Callable[[Path], Any], *, wait: bool = True) -> bool:
        """Run ``work(folder)`` once over all attempts and processes, and keep the JSON value that it returns.

        Returns whether the step is done: without ``wait``, one that another process holds is passed over.
        """
        if self.is_done(name):
            return True
        if not (self.path / _PLAN).exists():  # The leader has published, and this process comes late.
            return True
        folder = self.step_path(name)
        try:
            with filelock.FileLock(self.step_path(f"{name}.lock"), timeout=-1 if wait else 0):
                if not self.is_done(name) and (self.path / _PLAN).exists():
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir()
                    result = work(folder)
                    files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
                    for file in files.values():
                        sync(file)
                    sizes = {relative: file.stat().st_size for relative, file in files.items()}
                    write_json(self.step_path(f"{name}.json"), {"files": sizes, "result": result})
        except filelock.Timeout:
            return False
        return True

    def finish(self, write: Callable[[], dict[str, Any]] = dict) -> None:
        """Call ``write``, which completes ``path`` and returns the summary, and publish. Assistants only wait."""
        if self.assist:
            return
        summary = write()
        found = (file.relative_to(self.path) for file in sorted(self.path.rglob("*")) if file.is_file())
        names = [relative.as_posix() for relative in found if not relative.parts[0].startswith(".")]
        with ThreadPoolExecutor(4) as threads:
            files = dict(zip(names, threads.map(_seal, (self.path / name for name in names)), strict=True))
        old = _finished(self.root, self.plan, overwrite=True)
        if old is not None or not (self.root / MANIFEST).exists():
            for name in files.keys() - (old.files if old else {}).keys():
                if (self.root / name).exists():
                    raise Conflict(f"{self.root / name} is not the workbench's, and is in the way; move it, and rerun.")
        Folder(self.path, **asdict(self.plan), summary=summary, files=files).write()
        _publish(self.root)


def _seal(file: Path) -> dict[str, Any]:
    sync(file)
    return {"bytes": file.stat().st_size, "checksum": checksum(file)}


def _delete(root: Path, names: Iterable[str]) -> None:
    for name in names:
        (root / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()


def _publish(root: Path) -> None:
    """Move a staged result into place. It can be repeated from any point, so a kill only delays it."""
    staging = root / STAGING
    new = read_manifest(staging / MANIFEST)
    (staging / _PLAN).unlink(missing_ok=True)
    if (root / MANIFEST).exists():
        (root / MANIFEST).replace(staging / _REPLACED)
    with suppress(WorkbenchError):
        _delete(root, read_manifest(staging / _REPLACED).files.keys() - new.files.keys())
    for name in (*new.files, MANIFEST):
        if (staging / name).exists():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(root / name)
    sync(root)
    shutil.rmtree(staging, ignore_errors=True)


def publish_interrupted(root: Path) -> None:
    with writer_lock(root):
        if (root / STAGING / MANIFEST).exists():
            _publish(root)


def _finished(root: Path, plan: Plan, overwrite: bool) -> Folder | None:
    if not (root / MANIFEST).exists():
        return None
    try:
        return read_manifest(root / MANIFEST, plan.version, plan.kind)
    except Damaged:
        if overwrite and is_result(root):
            return None
        raise


def _is_current(root: Path, plan: Plan, overwrite: bool) -> bool:
    old = _finished(root, plan, overwrite)
    if old is None:
        return False
    if old.kind != plan.kind:
        raise Conflict(f"{root} holds a result of kind {old.kind!r}, not {plan.kind!r}; choose another folder.")
    differences = plan.differences(old)
    if differences and not overwrite:
        raise refuse_changed(root, differences)
    return not differences and not old.problems(content=overwrite)


def _staged_plan(root: Path) -> Plan | None:
    try:
        return Plan(**read_json(root / STAGING / _PLAN))
    except (WorkbenchError, TypeError):
        return None


def _stage(root: Path, plan: Plan, overwrite: bool) -> None:
    staging = root / STAGING
    staged = _staged_plan(root)
    if staged is not None and staged.version == plan.version and not plan.differences(staged):
        (staging / _REFUSED).unlink(missing_ok=True)
        for entry in staging.iterdir():  # Only finished steps are trusted.
            if entry.name not in (_PLAN, _STEPS):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        return
    # Work that stopped at bad input is not protected: correcting the input is the remedy that it asked for.
    worth_keeping = any((staging / _STEPS).glob("*.json")) and not (staging / _REFUSED).exists()
    if staged is not None and worth_keeping and not overwrite and (differences := plan.differences(staged)):
        raise refuse_changed(root, differences, "unfinished work")
    shutil.rmtree(staging, ignore_errors=True)
    (staging / _STEPS).mkdir(parents=True)
    write_json(staging / _PLAN, asdict(plan))


def _has_writer(root: Path) -> bool:
    if not (root / _LOCK).exists():
        return False
    try:
        with filelock.FileLock(root / _LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True


def _is_published(root: Path, plan: Plan) -> bool:
    try:
        return _is_current(root, plan, overwrite=False)
    except WorkbenchError:
        return False


@contextmanager
def _assist(root: Path, plan: Plan) -> Iterator[Build]:
    deadline = time.monotonic() + _LEADER_WAIT_SECONDS
    while not (done := _is_published(root, plan)):
        staged = _staged_plan(root)
        if staged is not None and not plan.differences(staged) and _has_writer(root):
            break
        if time.monotonic() > deadline:
            raise Conflict(f"Node 0 has not started this build in {root}; run the same command on every node.")
        time.sleep(0.2)
    try:
        yield Build(root, plan, needed=not done, assist=True)
    except (OSError, WorkbenchError):
        if (root / STAGING / _PLAN).exists():  # Otherwise the leader finished, and removed the steps under us.
            raise
    while not _is_published(root, plan):
        if not _has_writer(root) and not _is_published(root, plan):
            raise Conflict(f"Node 0 stopped before it finished {root}; see its log, and run the job again.")
        time.sleep(0.2)


@contextmanager
def build(out: StrPath, plan: Plan, *, overwrite: bool = False, assist: bool = False) -> Iterator[Build]:
    """Find ``plan`` finished in ``out``, resume it, or start it. A different result is replaced only on request."""
    root = as_path("out", out)
    overwrite = check_bool("overwrite", overwrite)
    if assist:
        with _assist(root, plan) as job:
            yield job
        return
    # Finished work is found without the lock, so that it can lie on a read-only disk.
    if not (root / STAGING / MANIFEST).exists() and _is_current(root, plan, overwrite):
        yield Build(root, plan, needed=False)
        return
    with writer_lock(root):
        try:
            if (root / STAGING / MANIFEST).exists():
                _publish(root)
            needed = not _is_current(root, plan, overwrite)
            if needed:
                _stage(root, plan, overwrite)
            try:
                yield Build(root, plan, needed)
            except InvalidValue:
                with suppress(OSError):
                    (root / STAGING / _REFUSED).touch()
                raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise WorkbenchError(f"The disk of {root} is full; free some space, and run again to resume.") from error


def share(source: Folder, out: Path) -> None:
    """Give ``out`` the same result, by hard links where possible. Published files are never changed in place."""
    with build(out, Plan(source.kind, source.version, source.parameters, source.inputs), overwrite=True) as job:
        if job.needed:
            for name, entry in source.files.items():
                (job.path / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    (job.path / name).hardlink_to(source.path / name)
                except OSError:
                    require_space(out, entry["bytes"], f"Copying {name}")
                    shutil.copyfile(source.path / name, job.path / name)
            job.finish(lambda: source.summary)


def remove(root: Path) -> None:
    """Delete a result, finished or not. Files that the workbench did not write stay, and so does their folder."""
    with suppress(WorkbenchError):
        names = read_manifest(root / MANIFEST).files
        (root / MANIFEST).unlink()
        _delete(root, names)
    shutil.rmtree(root / STAGING, ignore_errors=True)
    (root / _LOCK).unlink(missing_ok=True)
    with suppress(OSError):
        root.rmdir()
