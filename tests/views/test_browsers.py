import html
import re

import pandas as pd
import pytest

import workbench as wb


def act(view, action, value=None, **about):
    view._receive(view, {"action": action, "value": value, "about": about}, [])


def visible(markup):
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", markup, flags=re.S))


def test_the_selection_is_read_and_set_from_python(sample_retro):
    view = sample_retro.browse()
    view.sample_id, view.chunk_id, view.num_neighbors = 200, 2, 3
    pd.testing.assert_frame_equal(view.neighbors, sample_retro.neighbors(200, 2).head(3))
    assert all(text in visible(view._html) for text in view.neighbors.text)
    for name, value in (("sample_id", 10**6), ("chunk_id", -1), ("data_key", "test"), ("sort_by", "x")):
        with pytest.raises(wb.WorkbenchError):
            setattr(view, name, value)
    with pytest.raises(wb.WorkbenchError):
        view.select(200, 0, "valid")
    assert (view.data_key, view.sample_id, view.chunk_id) == ("train", 200, 2)
    view.data_key = "valid"
    assert view.sample_id == sample_retro.get_pt_num_samples("valid") - 1
    act(view, "key", "right"), act(view, "key", "right")
    assert (view.sample_id, view.chunk_id) == (0, 0)


def test_a_failing_action_shows_why_and_changes_nothing(sample_retro):
    view = sample_retro.browse(3, 1)
    for action, value in (("sample", "<b>x"), ("count", "0"), ("open", "99999999")):
        act(view, action, value)
        assert value in visible(view._html) and view.error and (view.sample_id, view.chunk_id) == (3, 1)
    act(view, "step", "1")
    assert view.sample_id == 4 and not view.error


def test_marks_on_both_sides_are_the_shared_runs(tmp_path, sample_corpus):
    shared, coming = " the cliffs of red sandstone shelter birds", " Vessels should keep to the north side"
    train = pd.DataFrame({"text": [f"Rain{shared} in May.{coming}!", "Trade was lively"]})
    tokenizer = sample_corpus.tokenizer
    head = f"Fog{shared}"
    head += " a" * (32 - len(tokenizer.encode(head)))
    corpus = wb.Corpus.build(train, tmp_path / "a", tokenizer)
    valid = wb.Corpus.build(pd.DataFrame({"text": [head + coming]}), tmp_path / "b", tokenizer)
    view = wb.build_retro(corpus, tmp_path / "retro", 32, 64, valid=valid).browse(0, 0, "valid", num_neighbors=1)
    marks = re.findall(r'<mark class="([^"]*)"[^>]*>(.*?)</mark>', view._html)
    assert marks == [("wb-q", shared), ("wb-n", coming)] * 2


def test_a_character_cut_by_a_chunk_shows_as_text(tmp_path, sample_corpus):
    frame = pd.DataFrame({"text": [f"杜甫 😀 {n} 杜甫" for n in range(9)]})
    corpus = wb.Corpus.build(frame, tmp_path / "corpus", sample_corpus.tokenizer)
    retro = wb.build_retro(corpus, tmp_path / "retro", 4, 16)
    view = retro.browse()
    assert "杜…" in visible(view.save_html(tmp_path / "view.html").read_text())
    for chunk in range(4):
        view.select(0, chunk)
        assert "\ufffd" not in view._html
    view.select(0, 0)
    assert "甫" in visible(view._html.split("next chunk")[1].split("Runs of")[0])  # It began in the chunk before.
    assert "".join(corpus.tokenizer.pieces(corpus[0][1:5])) == corpus.tokenizer.decode(corpus[0][1:5])


def test_the_corpus_browser_pages_and_follows_its_histogram(tmp_path, sample_corpus):
    frame = pd.DataFrame({"text": ["short", "island " * 1500 + "finis", "short too"]})
    view = wb.Corpus.build(frame, tmp_path, sample_corpus.tokenizer).browse()
    act(view, "bar", re.findall(r'data-action="bar" data-value="(\d+)"', view._html)[-1])
    assert view.document == 1 and "finis" not in visible(view._html)
    act(view, "page", "-1")
    assert "finis" in visible(view._html)
    view.document = 2
    assert view.page == 0 and "short too" in visible(view._repr_html_())


def test_an_observer_sees_the_page_after_a_click(sample_retro):
    view, seen = sample_retro.browse(), []
    view.observe(lambda _: seen.append((view.neighbors.chunk.tolist(), view._repr_html_())), "sample_id")
    act(view, "step", "1")
    assert not view.error and seen == [(sample_retro.neighbors(1, 0).chunk[:4].tolist(), view._repr_html_())]


def shown_chunks(view):
    return [int(chunk) for chunk in re.findall(r'wb-neighbor[^"]*" data-lights="(\d+)"', view._html)]


def test_a_click_that_waited_acts_on_what_the_page_showed(sample_retro):
    view = sample_retro.browse(3)
    act(view, "step", "1")
    act(view, "chunk", "2", data_key="train", sample_id=3, chunk_id=0, query="")
    assert (view.sample_id, view.chunk_id) == (3, 2)


def test_every_stop_of_a_most_retrieved_chunk_shows_it(sample_retro):
    view = sample_retro.statistics(limit=400)
    hub, ranks = view.most_retrieved.iloc[0], []
    act(view, "hub", str(hub.chunk))
    for _ in range(hub.retrieved):
        assert hub.chunk in shown_chunks(view) and shown_chunks(view) == view.neighbors.chunk.tolist()
        ranks.append(shown_chunks(view).index(hub.chunk))
        act(view, "step", "1")
    assert view.num_neighbors in ranks  # At some stop it is not among the first neighbors.


def test_a_banner_counts_only_while_its_chunk_is_shown(sample_retro):
    view = sample_retro.browse(examples=pd.DataFrame({"sample_id": [4, 9, 2], "chunk_id": [1, 0, 3]}))
    act(view, "step", "1")
    assert "2 of 3" in view._html
    act(view, "sample", "17")
    assert "2 of 3" not in view._html and "You have left this list" in view._html
    act(view, "stop", "1")
    assert "2 of 3" in view._html and view.sample_id == 9


def test_a_box_takes_both_numbers_that_stand_beside_it(sample_retro):
    view = sample_retro.browse(1)
    for number in re.search(r"of (\d+)–([\d,]+)", view._html).groups():
        act(view, "sample", number)
        assert (view.error, view.sample_id) == ("", int(number))
    act(view, "step", "1")
    assert view.sample_id == 0


def test_marks_are_flagged_and_walked_through(sample_retro, tmp_path):
    view, other = (sample_retro.browse(7, 2, marks=tmp_path / "marks.jsonl") for _ in range(2))
    act(view, "marks")
    assert "no marks yet" in view.error and "⚑" not in view._html
    last = sample_retro.neighbors(7, 2).iloc[-1]
    stranger = next(chunk for chunk in range(9) if chunk not in set(sample_retro.neighbors(7, 2).chunk))
    view.mark(last.chunk, "leak")
    view.mark(stranger, None, "not retrieved")
    for page in (view._html, other._repr_html_()):
        assert ["⚑ 2" in cell for cell in page.split('class="wb-cell')[1:]] == [False, False, True, False]
    view.select(0)
    act(view, "marks")
    for neighbor in (last.chunk, stranger):
        assert (view.sample_id, view.chunk_id, shown_chunks(view)[-1]) == (7, 2, neighbor)
        assert ("Not a stored neighbor" in view._html) == (neighbor == stranger)
        act(view, "step", "1")
    view.query = last.text
    cards = view._html.split("wb-card wb-neighbor")[1:]
    assert ["⚑ leak" in card for card in cards] == [chunk == last.chunk for chunk in shown_chunks(view)]
    assert last.chunk in shown_chunks(view)
    view.query = sample_retro.marks(tmp_path / "marks.jsonl").text[0].strip()
    hits = view._html.split("Nearest chunks")[0].split("wb-card wb-hit")[1:]
    assert ["⚑ leak" in hit for hit in hits] == ["sample 7, chunk 2" in hit for hit in hits] and "⚑" in "".join(hits)


def test_a_marks_file_that_breaks_is_named_and_nothing_is_called_saved(sample_retro, tmp_path):
    view = sample_retro.browse(marks=(file := tmp_path / "marks.jsonl"))
    file.write_text("notes\n")
    act(view, "mark", ["train 0 0 5", "leak"])
    assert "line 1 is not a mark" in view._reply["error"] and view.error in visible(view._html)
    assert file.read_text() == "notes\n"
