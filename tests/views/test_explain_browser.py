import re

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.retro.models import tiny_model


def act(browser, action, value=None):
    browser._receive(browser, {"action": action, "value": value}, [])


@pytest.fixture(scope="module")
def model(sample_retro):
    return tiny_model(sample_retro)


def test_every_control_is_a_plain_call_and_the_page_shows_its_numbers(sample_retro, model):
    browser = sample_retro.browse(model=model)
    assert (browser.data_key, browser.num_neighbors) == ("valid", 2)
    act(browser, "chunk", "1")
    before = browser.tokens
    act(browser, "drop", "1")
    act(browser, "editor", "0")
    assert "<textarea" in browser._html
    act(browser, "edit", ["0", "<script>alert(1)</script> " + "word " * 80])
    assert "<script>" not in browser._html and "<textarea" not in browser._html and "did not fit" in browser._html
    act(browser, "others")
    chunk = int(re.search(r'data-action="swap" data-value="1 (\d+)"', browser._html)[1])
    assert chunk == sample_retro.neighbors(0, 1, "valid").chunk[2]
    act(browser, "swap", f"1 {chunk}")
    assert browser.error == "" and browser.edits[1, 1] == chunk

    table = sample_retro.explain(model, 0, edits=browser.edits)
    pd.testing.assert_frame_equal(browser.tokens, table)
    served = table.query("scored and chunk_id == 2")
    assert f"loss {served.loss_on.mean():.2f} with retrieval, {served.loss_off.mean():.2f} without" in browser._html
    for gain in sample_retro.leave_one_out(model, 0, 1, edits=browser.edits).gain:
        assert f"without it {gain:+.2f}" in browser._html
    browser.select(1)
    assert browser.edits == {}
    browser.select(0, 1)
    browser.num_neighbors = 1
    browser.edit(0, "half a character: \ud800")
    assert list(browser.edits) == [(1, 0)]
    browser.num_neighbors = 2
    act(browser, "restore", "0")
    assert browser.neighbors.state.tolist() == ["retrieved", "swapped"]
    act(browser, "restore")
    pd.testing.assert_frame_equal(browser.tokens, before)


def test_a_token_strongly_lights_the_token_that_it_attended_to_most(sample_retro, model):
    browser = sample_retro.browse(model=model)
    cards, table = browser._html.split("wb-card wb-read")[1:], browser.tokens
    for row in (31, 40, 62):
        assert f'data-lights="row{row}"' in browser._html
        lit = re.findall(rf'<span data-lit-by="[^"]*row{row}\b[^"]*">([^<]*)</span>', cards[table.neighbor[row]])
        assert lit == [table.attended[row]]


def test_ranking_and_every_chunk_of_the_last_sample(sample_retro, model):
    browser, evaluation = sample_retro.browse(model=model), sample_retro.evaluate(model)
    for direction in ("helped", "hurt"):
        act(browser, "rank", direction)
        act(browser, "step", "1")
        second = evaluation.ranked(direction == "hurt").iloc[1]
        assert (browser.sample_id, browser.chunk_id) == (second.sample_id, second.chunk_id)
    for chunk in range(4):
        browser.select(sample_retro.get_pt_num_samples("valid") - 1, chunk)
        assert not re.search(r"\bnan\b", browser._html)


def test_a_refused_change_leaves_the_page_as_it_was(sample_retro, model):
    browser = sample_retro.browse(model=model)
    act(browser, "count", "99")
    assert "more than the 6" in browser.error and browser.num_neighbors == 2
    with pytest.raises(wb.WorkbenchError, match="database chunk 999999 does not exist"):
        browser.swap(0, 999999)
    with pytest.raises(wb.WorkbenchError, match="neighbor 2 does not exist"):
        browser.drop(2)
    assert browser.edits == {} and len(browser.tokens) == 128


def test_the_template_of_a_causal_model_is_shown_and_can_be_changed(sample_retro):
    model = tiny_model(sample_retro, "gpt")
    browser = sample_retro.browse(model=model)
    assert 'value="{neighbor}\\n\\n"' in browser._html
    act(browser, "template", "See <i>: {neighbor}\\n")
    assert "See &lt;i&gt;: " + browser.neighbors.text[1][:10] in browser._html
    pd.testing.assert_frame_equal(browser.tokens, sample_retro.explain(model, 0, template="See <i>: {neighbor}\n"))
    act(browser, "template", "nothing")
    assert "once" in browser.error and browser.template == "See <i>: {neighbor}\n"


def test_swap_offers_nothing_from_the_samples_own_documents(sample_retro, model):
    browser, database = sample_retro.browse(5, 1, "train", model=model), sample_retro.database
    act(browser, "others")
    offered = [int(chunk) for chunk in re.findall(r'data-action="swap" data-value="0 (\d+)"', browser._html)]
    own = set(sample_retro.get_pt_sample("train", 5)["doc_ids"].tolist())
    assert sample_retro.search(browser.query, 1).document[0] in own
    assert len(offered) == 4 and not own & set(database.chunks(np.array(offered)).document.tolist())
