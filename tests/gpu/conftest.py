import pytest
import torch

from tests.train.support import make_corpus


@pytest.fixture(scope="module", params=[pytest.param("cpu", marks=pytest.mark.slow), "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus"), engine="tokenizers")
