import pytest
from playwright.sync_api import expect

import workbench as wb


@pytest.mark.slow
def test_bars_filter_and_marks_survive_a_restart(lab, sample_corpus, tmp_path):
    train, _ = sample_corpus.split(0.1)
    blend = wb.Blend(dict(zip(("letters", "reports"), ((part, 1) for part in train.split(0.3)), strict=True)))
    retro = wb.build_retro(blend, tmp_path / "blend", 32, 128, 0.1, num_neighbors=6)
    other = wb.build_retro(blend, tmp_path / "bm25", 32, 128, 0.1, index="bm25", num_neighbors=6)
    marks = tmp_path / "marks.jsonl"
    opening = f"import workbench as wb\nretro = wb.RetroInspector({str(retro.path)!r})\n"
    page = lab.run([f"{opening}view = retro.statistics(marks={str(marks)!r})\nview"])
    view = page.locator(".wb-live")
    view.locator("[data-action=bar][data-value='valid 15']").click()
    expect(view.locator(".wb-banner")).to_contain_text("Valid chunks with r(C) above 0.94")
    sample_id, chunk_id = map(int, lab.evaluate("view.sample_id, view.chunk_id").split())
    assert retro.overlaps("valid").set_index(["sample_id", "chunk_id"]).r[sample_id, chunk_id] > 15 / 16

    card = view.locator(".wb-neighbor").first
    card.get_by_label("Comment").fill("same <b>words</b>")
    card.get_by_role("button", name="leak").click()
    expect(card.get_by_role("button", name="leak")).to_have_attribute("aria-pressed", "true")
    assert retro.marks(marks)[["label", "comment"]].values.tolist() == [["leak", "same <b>words</b>"]]
    lab.screenshot("statistics")
    lab.evaluate(f"view.save_html({str(tmp_path / 'view.html')!r})")

    beside = f"wb.RetroInspector({str(other.path)!r})"
    page = lab.run([f"{opening}retro.browse({sample_id}, {chunk_id}, 'valid', marks={str(marks)!r}, beside={beside})"])
    columns = page.locator(".wb-live .wb-columns > div")
    expect(columns.first.get_by_label("Comment").first).to_have_value("same <b>words</b>")
    expect(columns.last).to_contain_text(other.neighbors(sample_id, chunk_id, "valid").text[3])
    lab.screenshot("beside", themes=["light"])

    saved = page.context.new_page()
    requests = []
    saved.on("request", lambda request: requests.append(request.url))
    saved.goto((tmp_path / "view.html").as_uri())
    expect(saved.locator(".wb-static-only")).to_have_text("leaksame <b>words</b>")
    expect(saved.locator(".wb-bars")).to_have_count(2)
    assert len(requests) == 1
