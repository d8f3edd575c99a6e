"""Every widget under a person's hand: held presses, the keyboard alone, a busy kernel and a restarted one.

The tests share one notebook, and the last one restarts its kernel.
"""

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import Lab, local_page

pytestmark = pytest.mark.slow

SETUP = """
import workbench as wb
from workbench import notebook
from workbench.corpus import ICTBlocks
from workbench.models import build_model
from workbench.notebook.retrieval import questions

corpus = notebook.corpus("sample", "every/corpus")
retro = wb.build_retro(corpus, "every/retro", 32, 128, 0.1, num_neighbors=6)
model = build_model(wb.ModelConfig("retro", 2, 16, vocab_size=corpus.vocab_size)).eval()
blocks = ICTBlocks(corpus, 48)
dense = wb.Retriever.build("tfidf-16", blocks, "every/vectors")
index = wb.LSHIndex.build(dense.embeddings, "every/lsh", 16, 2)
by_size = (-index.occupancy[0]).argsort(kind="stable").tolist()
scored = wb.compare_retrievers({"BM25": wb.Retriever(blocks), "built-in": dense}, questions("sample"))
text = " Zebras. ".join(corpus.text(n)[:90] for n in range(0, 120, 12))
suffixes = wb.SuffixIndex.build(corpus, "every/suffixes", 1)
causal, texts = build_model(model.config.replace(kind="gpt")), [corpus.text(n)[:120] for n in range(12)]
scores = wb.perplexity(causal, texts, {"∞-gram": wb.InfiniGram(suffixes, 0.02)}, allow_seen=True)
"""
# Each widget, and the number that its Next button raises by one.
WIDGETS = {
    "neighbors": ("retro.browse(marks='every/marks.jsonl')", "neighbors.sample_id"),
    "statistics": ("retro.statistics(limit=200)", "statistics.sample_id"),
    "explained": ("retro.browse(model=model, marks='every/marks.jsonl')", "explained.sample_id"),
    "documents": ("corpus.browse()", "documents.document"),
    "buckets": ("index.browse(blocks, dense.embeddings)", "by_size.index(buckets.bucket)"),
    "retrievers": ("scored.browse()", "retrievers.question"),
    "batches": ("wb.Trainer(wb.ModelConfig('bert', 1, 16), corpus, 'every/run').browse()", "batches.step"),
    "trace": ("suffixes.trace(text).browse()\ntrace.span = 0", "trace.span"),
    "tokens": ("scores.browse()", "tokens.document"),
}
each_widget = pytest.mark.parametrize("name", WIDGETS)


@pytest.fixture(scope="module")
def lab(lab_server, browser):
    with local_page(browser) as page:
        session = Lab(lab_server, page)
        session.run([SETUP, *(f"{name} = {code}\n{name}" for name, (code, _) in WIDGETS.items())])
        expect(page.locator(".wb-live:visible")).to_have_count(len(WIDGETS))
        yield session


def view_of(lab, name):
    return lab.page.locator(".wb-live").nth(list(WIDGETS).index(name))


def next_button(view):
    return view.locator("button[data-action=step][data-value='1']")


def place(lab, name):
    lab.settle()
    return int(lab.evaluate(WIDGETS[name][1]))


def tab_to(page, control):
    for _ in range(80):
        page.keyboard.press("Tab")
        if control.evaluate("control => control === document.activeElement"):
            return
    pytest.fail("Tab does not reach the control.")


@each_widget
def test_a_press_counts_although_the_page_is_redrawn_meanwhile(lab, name):
    view, mouse, before = view_of(lab, name), lab.page.mouse, place(lab, name)
    view.focus()
    next_button(view).hover()
    with lab.busy():
        lab.page.keyboard.press("ArrowDown")
        mouse.down()
    lab.evaluate("0")  # The kernel has answered the key while the button is down.
    lab.page.wait_for_timeout(120)
    mouse.up()
    assert place(lab, name) == before + 2


@each_widget
def test_the_keyboard_reaches_every_control_and_enter_repeats(lab, name):
    view, page, before = view_of(lab, name), lab.page, place(lab, name)
    view.focus()
    tab_to(page, next_button(view))
    for count, key in enumerate(("Enter", "Space", "Enter"), 1):
        page.keyboard.press(key)
        assert place(lab, name) == before + count
    actions, reached = set(view.locator("[data-action]").evaluate_all("all => all.map(x => x.dataset.action)")), set()
    view.focus()
    while not actions <= reached:
        page.keyboard.press("Tab")
        inside, action = view.evaluate(
            "v => [v.contains(document.activeElement), document.activeElement.dataset.action]"
        )
        assert inside, f"Tab does not reach {actions - reached}."
        reached.add(action)


@each_widget
def test_it_says_that_it_waits_for_a_busy_kernel(lab, name):
    view, before = view_of(lab, name), place(lab, name)
    with lab.busy():
        next_button(view).dblclick()
        expect(view).to_contain_text("Waiting for the kernel")
    assert place(lab, name) == before + 2
    expect(view).not_to_contain_text("Waiting")
    lab.screenshot(f"every-{name}", f".wb-live >> nth={list(WIDGETS).index(name)}")


def test_a_bar_is_chosen_by_the_keyboard(lab):
    view, page = view_of(lab, "statistics"), lab.page
    bars = view.locator("[data-action=bar]")
    view.focus()
    tab_to(page, bars.first)
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(bars.nth(1)).to_have_attribute("aria-current", "true")
    expect(bars.nth(1)).to_be_focused()


def test_typing_replaces_the_selection_in_the_next_box(lab):
    view, page = view_of(lab, "buckets"), lab.page
    with lab.busy():
        view.get_by_label("Table").fill("1")
        tab_to(page, view.locator("input[data-action=bucket]"))
    lab.settle()
    page.keyboard.type("7\n")
    expect(view).to_contain_text("Bucket 7 of table 1")


def test_unsent_text_and_a_scrolled_box_outlast_a_redraw(lab):
    view = view_of(lab, "buckets")
    members, query = view.locator(".wb-members"), view.get_by_label("Query")
    lab.evaluate("buckets.bucket = int(index.occupancy[buckets.table].argmax())\n0")  # Long enough to scroll.
    expect(view).to_contain_text(f"Bucket {lab.evaluate('buckets.bucket')} of")
    assert members.evaluate("box => (box.scrollTop = 90, box.scrollTop)") == 90
    query.fill("amber light")
    query.evaluate("box => box.setSelectionRange(2, 5)")
    lab.evaluate("buckets.probes = 3\n0")
    expect(view.get_by_label("Probes")).to_have_value("3")
    assert query.evaluate("box => [box.value, box.selectionStart, box.selectionEnd]") == ["amber light", 2, 5]
    assert members.evaluate("box => box.scrollTop") == 90


def test_the_cross_ends_a_search(lab):
    view = view_of(lab, "neighbors")
    box = view.get_by_label("Search the database")
    box.fill("amber")
    box.press("Enter")
    expect(view).to_contain_text("Nearest chunks")
    size = box.bounding_box()
    box.click(position={"x": size["width"] - 17, "y": size["height"] / 2})
    expect(view).to_contain_text("Train sample")
    assert lab.evaluate("repr(neighbors.query)") == "''"


def test_a_comment_and_a_held_press_are_both_saved(lab):
    lab.evaluate("neighbors.select(20, 1)")
    expect(view := view_of(lab, "neighbors")).to_contain_text("Train sample 20")
    for card in view.locator(".wb-neighbor").all():
        card.get_by_label("Comment").fill("the same words")
        card.get_by_role("button", name="leak").click(delay=120)
    lab.settle()
    assert lab.evaluate("neighbors.marks[['label', 'comment']].values.tolist()") == str(
        [["leak", "the same words"]] * 4
    )
    expect(view.locator("output")).to_have_text(["Saved"] * 4)
    expect(view.locator(".wb-cell[aria-current]")).to_contain_text("⚑ 4")


def test_a_mark_that_waited_lands_on_the_pair_that_was_shown(lab):
    shown = lab.evaluate("neighbors.select(30, 1)\nneighbors.neighbors.chunk[0]")
    expect(view := view_of(lab, "neighbors")).to_contain_text("Train sample 30")
    card = view.locator(".wb-neighbor").first
    with lab.busy():
        next_button(view).click()
        card.get_by_role("button", name="useless").click()
        card.get_by_label("Comment").fill("still being")
    lab.settle()
    lab.page.keyboard.type(" typed\n")
    expect(view).to_contain_text("Train sample 31")
    lab.settle()
    columns = ["sample_id", "chunk_id", "neighbor_chunk", "comment"]
    marks = lab.evaluate(f"neighbors.marks.query('label == \"useless\"')[{columns}].values.tolist()")
    assert marks == f"[[30, 1, {shown}, 'still being typed']]"
    expect(card.get_by_label("Comment")).to_have_value("")


def test_a_comment_that_cannot_be_written_says_so_and_stays(lab):
    view, file = view_of(lab, "neighbors"), lab.root / "every/marks.jsonl"
    card = view.locator(".wb-neighbor").nth(1)
    lock = file.with_name(".marks.jsonl.lock")
    lock.unlink(missing_ok=True)
    lock.mkdir()
    card.get_by_label("Comment").fill("worth keeping")
    card.get_by_label("Comment").press("Enter")
    expect(card.locator("output")).to_have_text("Not saved")
    lab.screenshot("refused", ".wb-live >> nth=0")
    lock.rmdir()
    card.get_by_label("Comment").press("Enter")
    expect(card.locator("output")).to_have_text("Saved")
    assert "worth keeping" in file.read_text()


def test_drop_drops_what_was_shown_even_on_a_double_click(lab):
    lab.evaluate("explained.select(2, 1)")
    expect(view := view_of(lab, "explained")).to_contain_text("Valid sample 2")
    view.get_by_role("button", name="Drop").first.hover()
    for count in (1, 2):
        lab.page.mouse.down(click_count=count)
        lab.page.mouse.up(click_count=count)
        lab.settle()
    assert lab.evaluate("explained.edits") == "{(1, 0): None}"
    with lab.busy():
        next_button(view).click()
        view.get_by_role("button", name="Drop").last.click()
    lab.settle()
    assert lab.evaluate("explained.sample_id, explained.edits") == "2 {(1, 0): None, (1, 1): None}"


def test_the_editor_takes_the_focus_and_can_be_left(lab):
    lab.evaluate("explained.select(4, 1)")
    expect(view := view_of(lab, "explained")).to_contain_text("Valid sample 4")
    card, keyboard = view.locator(".wb-read").first, lab.page.keyboard
    edit, editor = card.get_by_role("button", name="Edit"), card.locator("textarea")
    for leave in (lambda: keyboard.press("Escape"), card.get_by_role("button", name="Cancel").click):
        edit.press("Enter")
        expect(editor).to_be_focused()
        assert "Discard" not in editor.input_value()
        keyboard.type("Discard")
        leave()
        expect(editor).to_have_count(0)
        expect(edit).to_be_focused()
    assert lab.evaluate("explained.edits") == "{}"
    edit.click()
    editor.fill("Other words.")
    lab.screenshot("editor", ".wb-live >> nth=2")
    editor.press("Control+Enter")
    expect(editor).to_have_count(0)
    assert lab.evaluate("explained.edits") == "{(1, 0): 'Other words.'}"


def test_after_a_restart_each_says_what_to_run_and_keeps_its_text(lab):
    card = view_of(lab, "neighbors").locator(".wb-neighbor").last
    card.get_by_label("Comment").fill("typed before the restart")
    lab.restart()
    lab.page.keyboard.press("Enter")
    for name in WIDGETS:
        expect(view := view_of(lab, name)).to_contain_text("Disconnected from the kernel")
        expect(view).to_contain_text("run the cells above and this one again")
        expect(view.locator("button:enabled, select:enabled, input:read-write")).to_have_count(0)
    expect(card.get_by_label("Comment")).to_have_value("typed before the restart")
    expect(card.locator("output")).to_have_text("Not saved")
    lab.screenshot("disconnected", ".wb-live >> nth=0")
    assert lab.errors == []
