"""SmolLM2's answers to XQuAD's English questions, without passages and with two from BM25, before and after reranking.

    python benchmarks/answers.py [XQUAD_EN_JSON] [--limit 100] [--out FOLDER]

XQuAD's 240 paragraphs are searched. It takes about ten minutes on one core.
"""

import argparse
from pathlib import Path

from _measure import CORPORA

import workbench as wb

MODEL, RERANKER = "HuggingFaceTB/SmolLM2-135M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="?", type=Path, default=CORPORA / "xquad" / "xquad.en.json")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if not options.questions.is_file():
        parser.exit(message=f"Skipped: {options.questions} does not exist; pass XQuAD's English file.\n")
    questions = wb.Questions.read(options.questions)
    bm25 = wb.Retriever(questions.passages)
    retrievers = {"BM25": bm25, "BM25, reranked": bm25.reranked(RERANKER, candidates=10)}
    answers = wb.answer(MODEL, questions, retrievers, limit=options.limit, out=options.out)
    table = answers.table
    found = [questions.paragraphs[row.number] in row.prompt for row in table.itertuples()]
    print(
        wb.compact(
            answers.summary().assign(own_paragraph=table.assign(x=found).groupby("retriever").x.mean())
        ).to_string()
    )
    print(wb.compact(answers.summary(against="BM25")).filter(like="gain").to_string())
