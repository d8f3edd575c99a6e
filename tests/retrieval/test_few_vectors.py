import pytest

import workbench as wb
from tests.support import bag_of_words, corpus_of_ids


@pytest.mark.parametrize("index", ["IVF256,Flat", "PQ8", "IVF4,PQ8", "OPQ8,IVF4,PQ8"])
def test_a_hundred_vectors_are_too_few_for_256_clusters_or_codes(tmp_path, index):
    corpus = corpus_of_ids(tmp_path / "corpus", [[n, n + 1] for n in range(1, 101)])
    valid = corpus_of_ids(tmp_path / "valid", [[1, 3]])
    with pytest.raises(wb.WorkbenchError, match=r"at least 256 vectors.* 100"):
        wb.build_retro(corpus, tmp_path / "retro", embedder=bag_of_words, index=index, valid=valid)
