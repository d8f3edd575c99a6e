"""gpt2's perplexity on WikiText-2's raw test text, with window and stride 1,024, beside the published 29.94.

    python benchmarks/published_perplexity.py [TEST_RAW_TXT] [--out FOLDER]

It takes about 20 minutes on one core. With --out, an interrupted run resumes.
"""

import argparse
import sys
from pathlib import Path

from _measure import CORPORA

import workbench as wb

PUBLISHED, TOLERANCE = 29.94, 0.05  # karpathy/llm.c, pull request 276.

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, default=CORPORA / "wikitext-2" / "test.raw.txt")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if not options.text.is_file():
        parser.exit(message=f"Skipped: {options.text} does not exist; pass WikiText-2's raw test file.\n")
    text = options.text.read_text(encoding="utf-8")
    scores = wb.perplexity("openai-community/gpt2", text, window=1024, stride=1024, out=options.out)
    row = scores.summary().loc["none"]
    print(row[["tokens", "perplexity", "word_perplexity", "bits_per_byte"]].to_string())
    print(f"{scores.documents.words.sum():,} words; published perplexity: {PUBLISHED}")
    sys.exit(int(abs(row.perplexity - PUBLISHED) > TOLERANCE))
