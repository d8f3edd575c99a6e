import shutil

import pytest


@pytest.fixture(scope="session")
def golden(shared):
    """The checkpoints that Megatron-LM wrote."""
    return shared / "megatron-checkpoints"


@pytest.fixture
def copy_of(golden, tmp_path):
    """``copy_of("gpt/tp2pp2")`` gives a folder that a test may damage."""

    def copy(name):
        folder = shutil.copytree(golden / name, tmp_path / "source", copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o700)
        return folder

    return copy
