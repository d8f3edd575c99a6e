import random
import re

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support import texts_of


def is_scrolled_to(mark):
    return mark.evaluate(
        """(mark) => {
            const [inner, outer] = [mark.getClientRects()[0], mark.closest(".wb-scroll").getBoundingClientRect()];
            return outer.top <= inner.top && inner.bottom <= outer.bottom;
        }"""
    )


@pytest.mark.slow
def test_typed_phrases_of_both_splits_are_found_and_open_at_the_hit(lab, shared, tmp_path):
    """Real text, with a training file and a validation file. The folder has no index before the first search."""
    files = {"train": "test.raw.txt", "valid": "valid.txt"}
    for name, file in files.items():
        (tmp_path / f"{name}.txt").write_text(
            (shared / "corpora/wikitext-2" / file).read_text("utf-8")[:60_000], "utf-8"
        )
    train = wb.Corpus.build(tmp_path / "train.txt", tmp_path / "train", None, 1)
    corpora = {"train": train, "valid": wb.Corpus.build(tmp_path / "valid.txt", tmp_path / "valid", train.tokenizer, 1)}
    retro = wb.build_retro(train, tmp_path / "retro", 32, 128, index="bm25", num_neighbors=2, valid=corpora["valid"])
    page = lab.run(
        [f"import workbench as wb\nretro = wb.RetroInspector({str(retro.path)!r})\nview = retro.browse()\nview"]
    )
    view, chance = page.locator(".wb-live"), random.Random(0)
    texts = {name: texts_of(corpus) for name, corpus in corpora.items()}
    everything = "\n".join(texts["train"] + texts["valid"])

    def search(phrase):
        view.locator("input[data-action=search]").fill(phrase)
        page.keyboard.press("Enter")
        expect(view.locator(".wb-asked .wb-text")).to_have_text([phrase])

    for name in ("train", "valid") * 4:
        document = chance.randrange(len(texts[name]))
        words = chance.choice([line.split() for line in texts[name][document].splitlines() if len(line) > 200])
        phrases = [" ".join(words[at : at + 4]) for at in range(len(words) - 4)]
        search(phrase := chance.choice([each for each in phrases if everything.count(each) == 1]))
        hit = view.locator(".wb-hit")
        expect(view).to_contain_text("1 exact hit")
        expect(hit.locator("mark")).to_have_text(phrase)
        expect(hit.locator(".wb-heading")).to_contain_text(f"{name} {corpora[name].title(document)}")
        hit.get_by_role("button", name="Open").click()
        expect(view.locator(".wb-here")).to_have_text(phrase)
        assert is_scrolled_to(view.locator(".wb-here"))
        expect(view).to_contain_text(f"{name.capitalize()} sample")
        shown = lab.evaluate("retro.gpt_to_text(retro.get_pt_sample(view.data_key, view.sample_id)['text'])")
        assert phrase.split()[0] in shown
        assert phrase in "".join(view.locator(".wb-asked .wb-text").all_text_contents())
    lab.screenshot("hit-opened")
    view.get_by_role("button", name="Back to the hits").click()
    expect(view).to_contain_text("1 exact hit")

    search("during")
    count = len(re.findall(r"\bduring\b", everything))
    expect(view).to_contain_text(f"{count} exact hits")
    expect(view.locator(".wb-hit .wb-pill")).to_have_text(["train"] * 3 + ["valid"] * 3)
    expect(view.locator(".wb-hit mark")).to_have_text(["during"] * 6)
    expect(view.locator(".wb-hit ~ .wb-neighbor").first).to_be_visible()
    lab.screenshot("hits")
    view.get_by_role("button", name="Show more").click()
    expect(view.locator(".wb-hit")).to_have_count(24)
    search("no such phrase")
    expect(view).to_contain_text("No exact hit")


@pytest.mark.slow
def test_a_span_opens_its_source_and_a_leak_both_documents(lab, sample_corpus, tmp_path):
    texts, markup = texts_of(sample_corpus), "<img src=x onerror='window.hacked=1'> costs $5 and $6"
    quoted = f"The ferryman swore that {markup}, and nobody on the quay would believe one word of it that winter."
    long = " ".join([*texts[100:104], quoted, *texts[104:106]])
    records = [{"title": sample_corpus.title(n), "text": texts[n]} for n in range(40)] + [
        {"title": markup, "text": long}
    ]
    train = wb.Corpus.build(records, tmp_path / "train", sample_corpus.tokenizer, 1)
    valid = wb.Corpus.build([{"title": "Ferry", "text": quoted}], tmp_path / "valid", train.tokenizer, 1)
    retro = wb.build_retro(train, tmp_path / "retro", 32, 128, index="bm25", num_neighbors=2, valid=valid)
    text = f"Zebras aside, {texts[7].partition('. ')[2]} Quite so. {quoted} Goodbye."
    cells = [
        f"import workbench as wb\nretro = wb.RetroInspector({str(retro.path)!r})",
        f"retro.index_text(workers=1)['train'].trace({text!r})",
        "retro.browse(retro.audit().set_index('check').example['validation leaks'])",
    ]
    page = lab.run(cells)
    trace, leak = page.locator(".wb-live").first, page.locator(".wb-live .wb-leak")
    expect(trace.locator(".wb-source .wb-title")).to_have_text(sample_corpus.title(7))
    underlined = trace.locator(".wb-traced", has_text="ferryman")
    expect(underlined).to_have_css("text-decoration-line", "underline")
    underlined.click()
    expect(trace.locator(".wb-source .wb-title")).to_have_text(markup)
    expect(trace.locator("mark")).to_have_text(quoted)
    assert is_scrolled_to(trace.locator("mark"))
    lab.screenshot("trace", ".wb-live:has(.wb-traced)")

    expect(leak.locator(".wb-title")).to_have_text(["Ferry", markup])
    left, right = leak.locator("mark").all()
    assert left.text_content() == right.text_content() and markup in left.text_content()
    assert is_scrolled_to(right) and left.bounding_box()["x"] + 300 < right.bounding_box()["x"]
    expect(page.locator(".wb-live img, .wb-live mjx-container")).to_have_count(0)
    assert page.evaluate("window.hacked") is None
    lab.screenshot("leak")

    saved = page.context.new_page()  # Without a kernel nothing scrolls, and the match must still be in sight.
    saved.goto(retro.index_text()["train"].trace(quoted).browse().save_html(tmp_path / "trace.html").as_uri())
    assert is_scrolled_to(saved.locator("mark"))


def test_a_saved_page_shows_the_opened_hit_and_the_opened_neighbor(page, sample_corpus, tmp_path):
    texts = texts_of(sample_corpus)
    long = "\n".join([*texts[:12], "Zebras never swim here.", *texts[12:20]])
    records = [{"text": text} for text in (long, texts[11] + " Once more.")]
    train = wb.Corpus.build(records, tmp_path / "train", sample_corpus.tokenizer, 1)
    retro = wb.build_retro(
        train, tmp_path / "retro", 64, 128, index="bm25", num_neighbors=2, valid=sample_corpus, drop_leaks=False
    )
    view = retro.browse()
    view.query = "Zebras never swim"
    view.open_hit(0)
    page.goto(view.save_html(tmp_path / "view.html").as_uri())
    assert is_scrolled_to(page.locator(".wb-here"))
    view.query = "Zebras never swim"
    view.opened = view.neighbors.chunk[0]
    page.goto(view.save_html(tmp_path / "view.html").as_uri())
    assert is_scrolled_to(page.locator(".wb-here mark").first)
