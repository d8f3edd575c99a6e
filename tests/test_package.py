import subprocess
import sys

import workbench as wb


def test_importing_loads_nothing_heavy():
    code = "import sys, workbench; assert not {'numpy', 'torch', 'matplotlib', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_loads_and_explains_itself():
    assert set(wb.__all__) == {"WorkbenchError"}.union(*wb._NAMES.values()) < set(dir(wb))
    assert [name for name in wb.__all__ if not getattr(wb, name).__doc__] == []
