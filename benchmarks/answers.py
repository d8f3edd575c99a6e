"""SmolLM2's answers to XQuAD's English questions, without passages and with the best two of its 240 by BM25.

    python benchmarks/answers.py [XQUAD_EN_JSON] [--limit 40] [--rerank] [--out FOLDER]

A question takes about 3 seconds on one core, and twice that with --rerank, which adds a cross-encoder's row.
"""

import argparse
from pathlib import Path

from _measure import CORPORA

import workbench as wb

MODEL, RERANKER = "HuggingFaceTB/SmolLM2-135M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="?", type=Path, default=CORPORA / "xquad" / "xquad.en.json")
    parser.add_argument("--limit", type=int, default=40)
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if not options.questions.is_file():
        parser.exit(message=f"Skipped: {options.questions} does not exist; pass XQuAD's English file.\n")
    questions = wb.Questions.read(options.questions)
    retrievers = {"BM25": wb.Retriever(questions.passages)}
    if options.rerank:
        retrievers["BM25, reranked"] = retrievers["BM25"].reranked(RERANKER, candidates=10)
    answers = wb.answer(MODEL, questions, retrievers, limit=options.limit, out=options.out)
    table = answers.table.assign(own=[questions.paragraphs[r.number] in r.prompt for r in answers.table.itertuples()])
    print(wb.compact(answers.summary().assign(own_paragraph=table.groupby("retriever").own.mean())).to_string())
