import subprocess
import sys

import pytest

from tests.support import corpus_of_ids, texts_of, write_jsonl

# getrusage would start from the peak of the process that started this one.
BUILD = """
import re, sys, workbench as wb
corpus = wb.Corpus.build(*sys.argv[1:], 1, shard_bytes=1 << 19)
print(len(corpus), re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


def test_stored_lengths_include_the_end_markers_and_add_up_to_the_file(tmp_path):
    corpus = corpus_of_ids(tmp_path, [[1, 2, 3], [4], [5, 6]])
    assert [document.tolist() for document in corpus] == [[1, 2, 3, 999], [4, 999], [5, 6, 999]]
    assert corpus.lengths.tolist() == [4, 2, 3]
    assert corpus.num_tokens == (tmp_path / "corpus.bin").stat().st_size // 2 == 9


@pytest.mark.slow
def test_ten_times_the_text_takes_about_the_same_memory(tmp_path, sample_corpus):
    texts, peaks, sizes = [text * 8 for text in texts_of(sample_corpus)], [], []
    for copies in (8, 80):
        source = write_jsonl(tmp_path / f"{copies}.jsonl", texts * copies)
        command = [sys.executable, "-c", BUILD, source, tmp_path / str(copies), sample_corpus.path]
        documents, kilobytes = map(int, subprocess.check_output(command).split())
        assert documents == copies * len(texts)
        peaks.append(1024 * kilobytes)
        sizes.append(source.stat().st_size)
    assert peaks[1] - peaks[0] < (sizes[1] - sizes[0]) / 3  # Holding the new text, or its tokens, would take more.
