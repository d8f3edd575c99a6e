"""Marks lead back to their text, and nothing that a browser saves replaces the user's files."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.support import corpus_of_ids

DOCUMENTS = np.random.default_rng(0).integers(0, 60, (12, 22)).tolist()
IDS = ["data_key", "sample_id", "chunk_id", "neighbor_chunk"]


def build(folder, documents):
    corpus, valid = corpus_of_ids(folder / "corpus", documents), corpus_of_ids(folder / "valid", [range(30)])
    return wb.build_retro(corpus, folder / "retro", 8, 32, valid=valid, index="bm25", num_neighbors=2)


def without_hints(file):
    """Take out the saved places, which a file need not have."""
    records = [json.loads(line) for line in file.read_text().splitlines()]
    kept = ({name: r[name] for name in r if name not in ("sample_id", "chunk_id", "seq_length")} for r in records)
    file.write_text("".join(json.dumps(record) + "\n" for record in kept))


def mark(retro, file, rows):
    view = retro.browse(marks=file)
    for split, sample_id, chunk_id, neighbor in rows:
        view.select(sample_id, chunk_id, split)
        view.mark(neighbor, "useful")


def test_marks_are_walked_at_any_sequence_length(tmp_path):
    retro, file = build(tmp_path, DOCUMENTS), tmp_path / "marks.jsonl"
    mark(retro, file, rows := [["train", 8, 3, 0], ["valid", 0, 2, 35], ["train", 0, 0, 7]])
    assert retro.marks(file)[IDS].values.tolist() == rows
    shorter = wb.RetroInspector(retro.path, 16)
    view = shorter.browse(examples=shorter.marks(file), marks=file)
    for place in [("train", 17, 1), ("valid", 1, 0), ("train", 0, 0)]:
        assert (view.data_key, view.sample_id, view.chunk_id) == place
        view._on_step("1")
    without_hints(file)
    assert retro.marks(file)[IDS].values.tolist() == rows


@pytest.mark.parametrize("name", ["retro-workdir", "retro-project"])
def test_marks_are_found_in_megatrons_shuffled_samples(shared, tmp_path, name):
    retro, file = wb.RetroInspector(shared / "megatron-data" / name), tmp_path / "marks.jsonl"
    last = {split: retro.database.split(split).num_distinct - 1 for split in ("train", "valid")}
    rows = [
        [split, sample, n, 100 * n] for split in last for n, sample in enumerate((0, last[split] // 2, last[split]))
    ]
    mark(retro, file, rows)
    assert retro.marks(file)[IDS].values.tolist() == rows
    without_hints(file)
    found = retro.marks(file)[IDS].values.tolist()
    for (split, *place, _), (_, *again, _) in zip(rows, found, strict=True):
        first, second = (
            retro.database.split(split).sample(sample).tokens[chunk].tolist() for sample, chunk in (place, again)
        )
        assert first == second


def test_marks_follow_their_text_when_the_corpus_changes(tmp_path):
    old, file = build(tmp_path / "old", DOCUMENTS), tmp_path / "marks.jsonl"
    mark(old, file, [["train", 2, 1, 30], ["train", 2, 1, 0], ["train", 0, 0, 30], ["train", 2, 1, 35]])
    lines = file.read_text()
    new = build(tmp_path / "new", [[1, 2, 3], *DOCUMENTS[1:-1]])  # The first is two chunks shorter; the last is gone.
    with pytest.warns(UserWarning, match="3 of 4 marks"):
        (row,) = new.marks(file).itertuples()
    assert (row.sample_id, row.chunk_id, row.neighbor_chunk) == (1, 3, 28)
    assert new.get_db_chunk_text(28) == old.get_db_chunk_text(30) == row.neighbor_text
    mark(new, file, [["train", 0, 0, 30]])
    assert file.read_text().startswith(lines)


def test_two_browsers_share_a_file_through_a_link(tmp_path):
    retro, file, link = build(tmp_path, DOCUMENTS), tmp_path / "marks.jsonl", tmp_path / "link.jsonl"
    file.touch()
    link.symlink_to(file)
    rows = [[["train", sample, 0, neighbor] for neighbor in range(30)] for sample in (0, 1)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(mark, [retro] * 2, [file, link], rows))
    assert len(retro.marks(file)) == 60 and link.is_symlink()


def test_joined_files_lose_no_line(tmp_path):
    retro, file = build(tmp_path, DOCUMENTS), tmp_path / "marks.jsonl"
    mark(retro, file, [["train", 0, 0, 9]])
    file.write_text(lines := file.read_text() + file.read_text().replace("useful", "leak"))
    mark(retro, file, [["train", 0, 0, 10]])
    assert file.read_text().startswith(lines)


def test_a_mark_whose_numbers_became_floats_is_shown(tmp_path):
    retro, file = build(tmp_path, DOCUMENTS), tmp_path / "marks.jsonl"
    mark(retro, file, [["train", 0, 0, 9]])
    file.write_text(json.dumps(json.loads(file.read_text(), parse_int=float)))
    assert "⚑ 1" in retro.browse(marks=file)._html


def test_a_saved_page_replaces_only_a_saved_page(tmp_path):
    view, page, mine = build(tmp_path, DOCUMENTS).browse(), tmp_path / "page.html", tmp_path / "mine.html"
    first = view.save_html(page).read_text()
    view.select(1)
    assert view.save_html(page).read_text() != first
    mine.write_text("<!doctype html><p>My report")
    with pytest.raises(wb.WorkbenchError, match="not a page that save_html wrote"):
        view.save_html(mine)
    assert mine.read_text() == "<!doctype html><p>My report"
