import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from workbench.retrieval.answers import exact_match, token_f1

TEMPLATE = "{passages}{x} {question}"


@pytest.mark.parametrize(
    ("prediction", "answers", "match", "f1"),
    [
        ("The  Eiffel tower.", ["x", "eiffel Tower"], 1, 1),
        ("a tall tower in Paris", ["tower of Paris", "Paris"], 0, 4 / 7),
        ("very very tall", ["very tall tall"], 0, 2 / 3),
        ("68,511", ["68511"], 1, 1),
        ("theory", ["ory"], 0, 0),
        ("", ["Paris"], 0, 0),
    ],
)
def test_squads_scores(prediction, answers, match, f1):
    assert (exact_match(prediction, answers), token_f1(prediction, answers)) == (match, pytest.approx(f1))


def greedy(model, tokenizer, prompt, count=4):
    ids = torch.tensor([tokenizer.encode(prompt)])
    new = model.generate(ids, do_sample=False, max_new_tokens=count, pad_token_id=0)[0, ids.shape[1] :]
    return tokenizer.decode(new).split("<|endoftext|>")[0].split("\n")[0].strip()


def test_answers_are_transformers_greedy_ones(ours, theirs, sample_retro, methods, tmp_path):
    passages, tokenizer = (["The tide turns at noon.", "A white light.", "The tide is high."], sample_retro.tokenizer)
    texts = ["When is the tide high?", "Is the light white?", "Zzz?"]
    prompts = [f"{passages[0]}\n\n{passages[2]}\n\n{{x}} {texts[0]}", f"{{x}} {texts[1]}", f"{{x}} {texts[2]}"]
    questions = wb.Questions(texts, [[greedy(theirs, tokenizer, prompt)] for prompt in prompts])
    retrievers = {"BM25": wb.Retriever(passages), "own": lambda queries: [passages[1:2]] * len(queries)}
    options = {"methods": {"kNN": methods["kNN-LM"]}, "template": TEMPLATE, "max_tokens": 4, "out": tmp_path / "a"}
    answers = wb.answer(ours, questions, retrievers | {"chunks": sample_retro}, **options)
    table = answers.table.set_index(["retriever", "question"]).sort_index()
    assert table.prompt["BM25", texts[0]] == prompts[0] and table.prompt["own", texts[2]].startswith(passages[1])
    assert table.drop("kNN").prediction.tolist() == [greedy(theirs, tokenizer, p) for p in table.drop("kNN").prompt]
    cut = wb.answer(
        ours, questions, {"long": wb.Retriever([30 * p for p in passages])}, template=TEMPLATE, max_tokens=4
    )
    assert 91 <= len(tokenizer.encode(cut.table.prompt[1])) <= 93 and cut.table.prompt[1].endswith(texts[0])
    with_knn = methods["kNN-LM"].generate(ours, prompts[1], 4, temperature=0).continuation
    assert table.prediction["kNN", texts[1]] == with_knn.strip()
    summary = wb.Answers.open(tmp_path / "a").summary()
    assert list(summary.index) == ["none", "BM25", "own", "chunks", "kNN"]
    assert summary.exact_match[:3].tolist() == [2 / 3, 2 / 3, 0] and summary.exact_match_gain["own"] == -2 / 3
    with pytest.raises(wb.WorkbenchError, match="the prompt for 'BM25' has changed"):
        wb.answer(ours, questions, retrievers | {"BM25": wb.Retriever(passages[:2]), "chunks": sample_retro}, **options)


def test_what_cannot_be_answered_is_refused(ours):
    questions = wb.Questions(["Why?"], [["So."]])
    cases = {
        "lack a plain answer": {"questions": wb.Questions(["Why?"], None, ["So."])},
        "cannot be searched": {"retrievers": {"it": "bm25"}},
        "'none' is taken": {"retrievers": {"none": wb.Retriever(["So."])}},
        "outruns the window": {"max_tokens": 96},
        "give a text with": {"template": "{question}"},
    }
    for message, arguments in cases.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.answer(ours, **{"questions": questions} | arguments)


@pytest.fixture
def questions():
    texts = ["red fox", "red hen lays", "red barn door open"]
    return wb.Questions(texts, None, ["a red fox", "a red hen lays eggs daily", "the red barn door is open to all"])


def test_a_function_enters_a_comparison(questions):
    bm25, paragraphs = wb.Retriever(questions.passages), questions.paragraphs
    retrievers = {
        "BM25": bm25,
        "tables": lambda queries, k: [bm25.search(query, k) for query in queries],
        "fixed": lambda queries: [[paragraphs[2], paragraphs[2], {"text": paragraphs[0], "score": 9}]] * len(queries),
    }
    compared = wb.compare_retrievers(retrievers, questions)
    assert compared.ranks.to_dict("list") == {"BM25": [1, 1, 1], "tables": [1, 1, 1], "fixed": [2, np.inf, 1]}
    assert "door is open to all" in compared.browse(right="fixed")._html
    with pytest.raises(wb.WorkbenchError, match="must return for each query a list"):
        wb.compare_retrievers({"flat": lambda queries: queries}, questions)
    judged = wb.Questions(["red"], relevance=[{"b": 1}])
    distances = [[{"text": "x", "id": "a", "score": 0.1}, {"text": "y", "id": "b", "score": 0.9}]]
    assert wb.compare_retrievers({"it": lambda _: distances}, judged).ndcg.it[0] == pytest.approx(1 / np.log2(3))
    with pytest.raises(wb.WorkbenchError, match="without one"):
        wb.compare_retrievers({"it": lambda _: [["y"]]}, judged)


def test_reranking_orders_only_the_candidates(questions):
    bm25 = wb.Retriever(questions.passages)
    assert bm25.search("red").row.tolist() == [0, 1, 2]
    longest = bm25.reranked(lambda pairs: [len(passage) for _, passage in pairs], candidates=2)
    found = longest.search("red")
    assert isinstance(longest, wb.Retriever) and found.row.tolist() == [1, 0, 2] and found.score.tolist() == [25, 9, 8]
    assert longest.search_many(["red", "fox", "zzz"], 2)[1].tolist() == [[1, 0], [0, -1], [-1, -1]]
    assert wb.compare_retrievers({"it": longest}, questions).ranks.it.tolist() == [2, 1, 1]
    with pytest.raises(wb.WorkbenchError, match="single finite score"):
        bm25.reranked(lambda pairs: [[0, 1]] * len(pairs)).search("red")


@pytest.mark.slow
def test_a_cross_encoder_gives_transformers_scores(hub, folder):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name, query = hub("cross-encoder/ms-marco-MiniLM-L6-v2"), "How many people live in Berlin?"
    passages = pd.DataFrame({"text": ["How many people ask how to live in Berlin?", "Berlin has 3.5 million people."]})
    found = wb.Retriever(passages).reranked(name).search(query)
    pairs = AutoTokenizer.from_pretrained(name)([query] * 2, list(found.text), padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(name)(**pairs).logits[:, 0].tolist()
    assert found.row.tolist() == [1, 0] and found.score.tolist() == pytest.approx(expected, abs=1e-3)
    with pytest.raises(wb.WorkbenchError, match="has no head that scores"):
        wb.Retriever(passages).reranked(folder)
