"""Reading and writing files, and results: folders with a manifest, which are built in resumable steps."""

# ruff: noqa: F401 - these imports are the package's interface

from workbench.store.arrays import ArrayWriter, Strings, StringsWriter, join_arrays
from workbench.store.building import Build, build, open_folder, share
from workbench.store.files import (
    StrPath,
    as_path,
    as_typed_path,
    atomic_write,
    check_not_in_megatron_directory,
    expect_random_reads,
    fingerprint,
    fingerprint_file,
    link_or_copy,
    load_array,
    read_afresh,
    read_json,
    release_read_pages,
    require_space,
    short_name,
    without_paths,
    write_json,
)
from workbench.store.manifest import MANIFEST, STAGING, Folder, Plan, read_manifest, refuse_changed
from workbench.store.ownership import has_unfinished, is_result, kind_of, staged_plan, written_names
from workbench.store.provenance import cite, describe, flatten, summary_table
from workbench.store.publishing import (
    has_worker,
    has_writer,
    naming_a_full_disk,
    remove,
    remove_if_empty,
    remove_unfinished,
    writer_lock,
)
from workbench.store.text import decode, encoding_of, read_text, read_vocabulary, unify_line_endings
from workbench.store.verification import seal, unseal, verify
