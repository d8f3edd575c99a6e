import os
import shutil
from pathlib import Path

import pytest

for pool in ("OMP", "MKL", "OPENBLAS", "RAYON"):
    os.environ.setdefault(f"{pool}_NUM_THREADS", "1")

ROOT = Path(__file__).parents[1]


def unavailable(reason):
    """Skip for users; fail where everything is promised to be there."""
    if os.environ.get("WORKBENCH_REQUIRE_ALL") == "1":
        pytest.fail(f"{reason} (WORKBENCH_REQUIRE_ALL=1)")
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    """The folder of real text and of files written by Megatron-LM."""
    path = ROOT.parent / "shared" / "data"
    if not path.is_dir():
        unavailable("needs the reference data in ../shared/data")
    return path


@pytest.fixture(scope="session")
def hub():
    """``hub(name)`` returns the name once the model can be loaded."""

    def require(name):
        import huggingface_hub

        try:
            if not isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
                huggingface_hub.hf_hub_download(name, "config.json")
        except Exception as error:
            unavailable(f"needs {name} from the Hugging Face hub ({type(error).__name__})")
        return name

    return require


@pytest.fixture(scope="session")
def chromium():
    path = os.environ.get("WORKBENCH_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        unavailable("needs chromium on PATH, or its path in WORKBENCH_CHROMIUM")
    return path


@pytest.fixture(scope="session")
def sample_corpus(tmp_path_factory):
    from workbench import notebook

    return notebook.corpus("sample", tmp_path_factory.mktemp("sample") / "corpus")


@pytest.fixture(scope="session")
def sample_retro(sample_corpus):
    import workbench as wb

    return wb.build_retro(sample_corpus, sample_corpus.path.parent / "retro", 32, 128, 0.1, num_neighbors=6)
