import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, fence="python"):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def sections(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_parse(page):
    for target, section in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists() and (not section or section in sections(file)), (target, section)
    for example in examples(page, "python cluster"):
        compile(example, page.name, "exec", flags=0x2000)  # A cell may await.


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "examples.py").write_text("\n".join(examples(page)), encoding="utf-8")
    subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, check=True)
