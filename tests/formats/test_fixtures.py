"""Folders that earlier releases wrote. If one no longer opens, mend the reader: users have folders like it."""

import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import workbench as wb
from tests.conftest import ROOT
from tests.formats import uses
from tests.support import snapshot, texts_of
from workbench import store
from workbench.errors import Damaged

RELEASES = sorted(Path(__file__).parent.glob("v[0-9]*"), key=lambda path: int(path.name[1:]))
# A manifest of each kind, and what reads it.
KINDS = {
    "corpus": ("corpus", uses.corpus),
    "retro": ("retro-exact", uses.USES["retro-exact"]),
    "retro-chunks": ("retro-exact/chunk-*/train", uses.USES["retro-exact"]),
    "retro-index": ("retro-exact/index-*", uses.USES["retro-exact"]),
    "retro-neighbors": ("retro-exact/query-*/valid", uses.USES["retro-exact"]),
    "embeddings": ("embeddings", uses.USES["embeddings"]),
    "suffixes": ("suffixes", uses.suffixes),
    "datastore": ("datastore", uses.datastore),
    "datastore-index": ("datastore/index", uses.datastore),
    **{kind: (kind, uses.SINCE_V2[kind]) for kind in ("scores", "answers", "evaluation")},
    "lsh": ("lsh", uses.lsh),
    "lsh-buckets": ("lsh-buckets", lambda at: wb.LSHIndex.open(at / "lsh").export(at / "lsh-buckets", overwrite=True)),
    "checkpoint": ("checkpoint", uses.USES["checkpoint"]),
    "checkpoint of a run": ("run/checkpoints/step-*", uses.run),
    "run": ("run", uses.run),
    "sweep-point": ("sweep/point-*", uses.sweep),
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "moved here")


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in leaves(item, f"{path}/{name}").items()}


@pytest.mark.parametrize("name", uses.USES)
def test_a_folder_gives_what_it_gave_when_it_was_written(folder, name):
    expected = json.loads((folder / "expected.json").read_text())[name]
    assert wb.verify(folder / name) > 0
    assert leaves(uses.USES[name](folder)) == pytest.approx(leaves(expected), abs=1e-3)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
@pytest.mark.parametrize("name", uses.SINCE_V2)
def test_a_later_folder_gives_what_it_gave(release, name):
    expected = json.loads((release / "expected.json").read_text())[name]
    assert all(expected) and leaves(uses.SINCE_V2[name](release)) == pytest.approx(leaves(expected), abs=1e-3)


def test_the_same_build_finds_the_corpus_finished(folder):
    written = (folder / "corpus" / "corpus.bin").stat().st_ino
    lines = (folder / "texts.jsonl").read_text().splitlines()
    assert texts_of(uses.build_corpus(folder)) == [json.loads(line)["text"] for line in lines]
    assert (folder / "corpus" / "corpus.bin").stat().st_ino == written


def test_every_kind_is_documented_and_has_a_fixture():
    stored = {store.read_manifest(file).kind for file in RELEASES[-1].rglob(store.MANIFEST)}
    page = (ROOT / "docs" / "formats.md").read_text()
    named = re.findall(r"kind `([\w-]+)`|^\| `\w+-\*\S*` \| `([\w-]+)`", page, flags=re.M)
    assert stored == {"".join(groups) for groups in named} <= KINDS.keys()


@pytest.mark.filterwarnings("ignore:The point")
@pytest.mark.parametrize("kind", KINDS)
def test_a_newer_version_is_refused_and_left_alone(folder, kind):
    pattern, use = KINDS[kind]
    if not any(folder.glob(pattern)):  # The kind is newer than this release.
        shutil.copytree(RELEASES[-1] / (top := pattern.split("/")[0]), folder / top)
    replace(store.open_folder(path := next(folder.glob(pattern))), version=99).write()
    before = snapshot(path)
    with pytest.raises(wb.WorkbenchError, match=r"version 99.*upgrade retro-workbench"):
        use(folder)
    assert snapshot(path) == before


@pytest.mark.parametrize("name", uses.USES)
def test_verify_names_any_file_with_a_flipped_bit(folder, name):
    generator = random.Random(name)
    files = [file for file in sorted((folder / name).rglob("*")) if file.is_file()]
    assert len(files) > 1
    for file in files:
        original = file.read_bytes()
        for position in (0, generator.randrange(len(original)), len(original) - 1):
            file.write_bytes(original[:position] + bytes([original[position] ^ 1]) + original[position + 1 :])
            with pytest.raises(Damaged, match=re.escape(str(file))):
                wb.verify(folder / name)
        file.write_bytes(original)
    wb.verify(folder / name)


def test_verify_misses_no_stage_of_a_retro_folder(folder):
    shutil.rmtree(stage := next(folder.glob("retro-exact/embed-*/valid")))
    with pytest.raises(Damaged, match=re.escape(f"{stage} is missing")):
        wb.verify(folder / "retro-exact")
