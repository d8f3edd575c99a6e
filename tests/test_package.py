import importlib
import subprocess
import sys

import pytest

import workbench as wb


def test_importing_loads_nothing_heavy():
    code = "import sys, workbench; assert not {'numpy', 'torch', 'matplotlib', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["workbench", "workbench.models", "workbench.train"])
def test_every_lazy_name_loads_and_is_listed(name):
    package = importlib.import_module(name)
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
    assert set(dir(package)) == set(package.__all__) and not hasattr(package, "Corpsu")


def test_every_public_name_explains_itself():
    assert [name for name in wb.__all__ if not getattr(wb, name).__doc__] == []
