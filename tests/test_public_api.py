import difflib

from tests.public_api import FILE, surface


def test_the_public_surface_is_the_pinned_one():
    pinned, found = FILE.read_text(encoding="utf-8").splitlines(), surface().splitlines()
    changes = "\n".join(difflib.unified_diff(pinned, found, "docs/api.txt", "the code", n=1, lineterm=""))
    assert not changes, f"{changes}\nNothing may go or change. After an addition, run: python -m tests.public_api"
