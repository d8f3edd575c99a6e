import html
import json
import re
import shutil

import numpy as np
import pytest

import workbench as wb
from tests.support import corpus_of_ids
from workbench.corpus.duplicates import Documents, Signatures

RANDOM = np.random.default_rng(0)
TRAIN = [RANDOM.integers(1, 999, 159).tolist() for _ in range(40)]
VALID = [RANDOM.integers(1, 999, 159).tolist() for _ in range(5)]


def edited(document):
    return [*document[:80], 998 - document[80] + 1, *document[81:]]


def build(folder, train=TRAIN, **options):
    corpus, valid = corpus_of_ids(folder / "train", train), corpus_of_ids(folder / "valid", VALID)
    return wb.build_retro(corpus, folder / "retro", 16, 32, num_neighbors=4, valid=valid, **options)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return build(tmp_path_factory.mktemp("clean"))


def findings(retro):
    report = retro.audit()
    for examples in report.examples:
        for example in examples[:2]:
            assert "wb-text" in retro.browse(example)._html
    return report[report["count"] > 0].set_index("check")


def test_a_clean_folder_is_quiet(clean):
    report = clean.audit()
    assert list(report.columns[:4]) == ["check", "count", "severity", "example"]
    assert set(report.severity) == {"ok"} and not report["count"].any() and report.checked.all()
    sampled = clean.audit(limit=40, seed=1).set_index("check")
    assert sampled.checked["missing neighbours"] == 4 * (40 + 40)
    assert sampled.severity["validation leaks"] == "partly checked"


@pytest.mark.parametrize(
    ("check", "count", "severity", "where", "value"),
    [
        ("missing neighbours", 3, "info", np.s_[7, 1:], lambda ids: -1),
        ("own-document neighbours", 1, "error", np.s_[7, 0], lambda ids: 8),
        ("duplicate neighbours", 1, "info", np.s_[7, 1], lambda ids: ids[7, 0]),
        ("hub chunks", 1, "warning", np.s_[:300, 0], lambda ids: 399),
        ("unreadable blocks", 1, "error", np.s_[7, 0], lambda ids: 10**6),
        ("recall", None, "warning", np.s_[:, :4], lambda ids: ids[:, 8:12]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_planted_in_the_neighbors_is_found(clean, tmp_path, check, count, severity, where, value):
    folder = shutil.copytree(clean.path, tmp_path / "retro")
    ids = np.load(file := next(folder.glob("query-*/train/ids.npy")))
    ids[where] = value(ids)
    np.save(file, ids)
    np.save(file.with_name("scores.npy"), np.where(ids < 0, -np.inf, np.load(file.with_name("scores.npy"))))
    report = wb.RetroInspector(folder).audit().set_index("check").loc[check]
    assert report.severity == severity and report["count"] == (count or pytest.approx(1600, abs=5))
    if where[0] == 7:
        assert report.example.sample_id == 3
        assert wb.RetroInspector(folder).browse(*report.example).sample_id == 3


def test_leaks_near_copies_and_thin_chunks_are_found_and_leaks_can_be_dropped(tmp_path):
    half = VALID[1][:80] + TRAIN[0][:79]
    train = [*TRAIN, edited(VALID[2]), VALID[2], half, edited(TRAIN[5]), list(range(1, 18))]
    report = findings(retro := build(tmp_path, train, drop_leaks=False))
    assert report["count"][["validation leaks", "near-duplicate documents", "nearly all padding"]].tolist() == [1, 2, 1]
    assert report.severity["validation leaks"] == "error"
    assert retro.neighbors(*report.example["validation leaks"]).overlap[0] == 16
    dropped = build(tmp_path, train, drop_leaks=True, overwrite=True)
    assert {int(item["doc_id"]) for item in dropped.get_db_dataset()} == set(range(45)) - {40, 41}
    assert "validation leaks" not in findings(dropped).index
    assert dropped.summary().value["leaking documents dropped"] == 2


def test_near_copies_equal_brute_force_jaccard():
    random, documents = np.random.default_rng(1), [[], [1, 2], [1, 2], [1, 2, 3]]
    for _ in range(60):
        documents.append(base := random.integers(1, 500, random.integers(10, 300)).tolist())
        documents.append([token if random.random() > 0.01 else 7 for token in base][: len(base) - random.integers(9)])
    ends = np.cumsum(list(map(len, documents)))
    starts = np.concatenate([[0], ends[:-1]])
    stream = np.concatenate(documents).astype(np.uint16)
    signatures = Signatures([Documents(stream, range(len(ends)), lambda ids: (starts[ids], ends[ids]), 0)])
    grams = [{tuple(d[at : at + 13]) for at in range(max(1, len(d) - 12))} for d in documents]
    expected = {
        i for i in range(1, len(grams)) for j in range(i) if len(grams[i] & grams[j]) >= 0.8 * len(grams[i] | grams[j])
    }
    assert {signatures.document[row] for row in signatures.copies_in(signatures)} == expected and 15 < len(
        expected
    ) < 55


def act(view, action, value=None):
    view._receive(view, {"action": action, "value": value}, [])
    assert not view.error


def test_statistics_agree_with_the_tables_and_filter_the_browser(shared):
    retro = wb.RetroInspector(shared / "megatron-data/retro-workdir")
    view = retro.statistics()
    tables = [(row, retro.neighbors(row.sample_id, row.chunk_id, "valid")) for row in view.chunks.tail(40).itertuples()]
    assert all(row.r == table.overlap.max() / 64 for row, table in tables)
    assert view.sources.to_numpy().sum() == 4 * (1292 + 328) - 19
    for value in re.findall(r'data-action="bar" data-value="(valid \d+)"', view._html):
        act(view, "bar", value)
        low = int(value.split()[1]) / 16
        assert low < retro.neighbors(view.sample_id, view.chunk_id, "valid").overlap.max() / 64 <= low + 1 / 16
    assert view.data_key == "valid"
    hub = view.most_retrieved.iloc[0]
    act(view, "hub", str(hub.chunk))
    assert (
        f"1 of {hub.retrieved:,}" in view._html
        and hub.chunk in retro.neighbors(view.sample_id, view.chunk_id).chunk.values
    )
    act(view, "source", "0 1")
    assert "culture_text_document" in set(retro.neighbors(view.sample_id, view.chunk_id, view.data_key).dataset)


def test_two_sets_are_compared(sample_corpus, sample_retro, clean, tmp_path):
    bm25 = wb.build_retro(sample_corpus, tmp_path, 32, 128, 0.1, index="bm25", num_neighbors=6)
    table = sample_retro.compare(bm25, "valid", k=3)
    assert list(table.index) == ["tfidf · exact", "bm25"]
    places = bm25.overlaps("valid", k=3)
    assert table["mean overlap"]["bm25"] == places.overlap.mean()
    sets = [
        [set(r.neighbors(p.sample_id, p.chunk_id, "valid").chunk[:3]) for r in (sample_retro, bm25)]
        for p in places.itertuples()
    ]
    assert table["share in the first set"]["bm25"] == sum(len(a & b) for a, b in sets) / sum(len(b) for _, b in sets)
    shown = html.unescape(re.sub("<[^>]*>", "", sample_retro.browse(4, 1, beside=bm25)._html))
    assert all(text in shown for retro in (sample_retro, bm25) for text in retro.neighbors(4, 1).text[:4])
    with pytest.raises(wb.WorkbenchError, match="same chunks"):
        sample_retro.compare(clean)


def test_marks_name_chunks_and_survive(sample_retro, tmp_path):
    file = tmp_path / "my marks.jsonl"
    view, other = sample_retro.browse(2, 1, marks=file), sample_retro.browse(0, 0, marks=file)
    neighbor = view.neighbors.chunk[0]
    act(view, "mark", [f"train 2 1 {neighbor}", "leak"])
    other.mark(5, "useless")
    act(view, "comment", [f"train 2 1 {neighbor}", '<b>"same" sentence'])
    assert json.loads(file.read_text().splitlines()[0])["label"] == "leak"
    marks = wb.RetroInspector(sample_retro.path).marks(file)
    assert marks[["label", "comment", "neighbor_chunk"]].values.tolist() == [
        ["leak", '<b>"same" sentence', neighbor],
        ["useless", "", 5],
    ]
    shorter = wb.RetroInspector(sample_retro.path, 32).browse(9, 0, marks=file)
    assert 'aria-pressed="true">leak<' in shorter._html
    assert "&lt;b&gt;&#34;same&#34; sentence" in shorter.save_html(tmp_path / "view.html").read_text()
    other.mark(5, None)
    assert len(view.marks) == 1

    file.write_text(content := file.read_text() + '{"text": "not a mark"}\n')
    with pytest.raises(wb.WorkbenchError, match=f"line {len(content.splitlines())} is not a mark"):
        view.mark(5, "useful")
    assert file.read_text() == content
