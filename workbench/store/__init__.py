"""Folders with a manifest: fingerprints, atomic writes, resumable shards, one writer at a time."""

from workbench.store.arrays import ArrayWriter, Strings, StringsWriter, join_arrays
from workbench.store.build import Build, Plan, build, refuse_changed, remove, share, writer_lock
from workbench.store.files import (
    StrPath,
    as_path,
    atomic_write,
    check_not_in_megatron_directory,
    expect_random_reads,
    fingerprint,
    fingerprint_file,
    load_array,
    read_json,
    release_read_pages,
    require_space,
    write_json,
)
from workbench.store.folder import MANIFEST, STAGING, Folder, is_result, open_folder, read_manifest, verify

__all__ = [
    "MANIFEST",
    "STAGING",
    "ArrayWriter",
    "Build",
    "Folder",
    "Plan",
    "StrPath",
    "Strings",
    "StringsWriter",
    "as_path",
    "atomic_write",
    "build",
    "check_not_in_megatron_directory",
    "expect_random_reads",
    "fingerprint",
    "fingerprint_file",
    "is_result",
    "join_arrays",
    "load_array",
    "open_folder",
    "read_json",
    "read_manifest",
    "refuse_changed",
    "release_read_pages",
    "remove",
    "require_space",
    "share",
    "verify",
    "write_json",
    "writer_lock",
]
