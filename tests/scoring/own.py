"""The manual's example of a user's own method, read from the manual."""

import re

from tests.conftest import ROOT

_PAGE = (ROOT / "docs" / "methods.md").read_text(encoding="utf-8")
(SOURCE,) = re.findall(r"(?ms)^import numpy as np\nimport torch\n+class Cache\(.*?(?=^\S)", _PAGE)
exec(f"import workbench as wb\n{SOURCE}", names := {"__name__": "manual"})
Cache = names["Cache"]
