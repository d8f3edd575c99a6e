"""Answering questions with each retriever's passages in the prompt, and without any."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from workbench import store
from workbench.errors import InvalidValue, check_int, check_labelled
from workbench.inference.sampling import Sampler
from workbench.inference.tables import Frames, Tables, Work
from workbench.retrieval.answers import exact_match, token_f1
from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.questions import Questions
from workbench.scoring.answers import KIND, NONE, Answers
from workbench.scoring.generation import continue_tokens
from workbench.scoring.method import Method
from workbench.scoring.model import CausalModel
from workbench.scoring.perplexity import named_methods
from workbench.scoring.sources import Source, as_source

# The worked example shows that an answer is a few words. Without it, a model writes sentences or an empty line.
TEMPLATE = "{passages}Q: What is the capital of France?\nA: Paris\nQ: {question}\nA:"
_STEP_QUESTIONS = 8


def _prompt(model: CausalModel, template: str, question: str, passages: list[str], max_tokens: int) -> str:
    """The best passage comes last. If the window is too short, the longest passages are cut to one length."""
    tokenizer, room = model.tokenizer, model.window - len(model.lead) - max_tokens + 1
    encoded = list(map(tokenizer.encode, passages))
    length = max(map(len, encoded), default=0)
    while True:
        cut = (
            text if len(ids) <= length else tokenizer.decode(ids[:length])
            for text, ids in zip(passages, encoded, strict=True)
        )
        fields = {"{passages}": "".join(reversed([f"{text}\n\n" for text in cut])), "{question}": question}
        prompt = "".join(fields.get(part, part) for part in re.split(r"(\{passages\}|\{question\})", template))
        if (excess := len(tokenizer.encode(prompt)) - room) <= 0:
            return prompt
        if (length := length - -(-excess // max(len(passages), 1))) < 1:
            raise InvalidValue(
                f"The question {question!r:.80}, with {len(passages)} passage(s) and max_tokens={max_tokens}, outruns "
                f"the window of {model.window} tokens; use fewer passages or tokens, or a shorter template."
            )


def _passages(source: Source, questions: list[str], count: int) -> list[list[str]]:
    rows = source.search(questions, count, questions=True)[1]
    return [list(map(source.shown, source.passages(own[own >= 0]))) for own in rows]


def _groups(questions: Questions) -> np.ndarray:
    """Questions on one paragraph are not independent, so the bootstrap draws them together."""
    return pd.factorize(pd.Series(questions.paragraphs or range(len(questions))))[0]


def _with_answers(questions: Any) -> Questions:
    questions = questions if isinstance(questions, Questions) else Questions.read(questions)
    if questions.match == "regex" or not questions.answers or not all(questions.answers):
        raise InvalidValue(
            f"{questions!r} lack a plain answer for each question, so a prediction cannot be scored; give questions "
            "with answers, or score only the retrievers with compare_retrievers."
        )
    return questions


def answer(
    model: Any,
    questions: Any,
    retrievers: Mapping[str, Any] | None = None,
    num_passages: int = 2,
    *,
    methods: Mapping[str, Method] | None = None,
    template: str = TEMPLATE,
    max_tokens: int = 16,
    limit: int | None = None,
    seed: int = 0,
    out: store.StrPath | None = None,
    overwrite: bool = False,
    window: int | None = None,
    tokenizer: Any = None,
    device: str = "auto",
) -> Answers:
    """Answer questions without passages and with each retriever's, and score the answers as SQuAD does.

    Decoding is greedy, and stops at the first line end. ``model``, ``out``, ``overwrite``, ``window``, ``tokenizer``
    and ``device`` are as in ``perplexity``.

    Args:
        questions: ``Questions`` with answers, or a file that ``Questions.read`` takes.
        retrievers: A name for each ``Retriever``, ``RetroInspector`` or function from queries to passages.
        num_passages: How many passages the prompt holds. The best one comes last.
        methods: Also answer with these ways of reading, by name, from the prompt without passages.
        template: The prompt, with ``{passages}`` and ``{question}``. The default holds one worked example.
        max_tokens: The longest answer.
        limit: Answer only this many questions, drawn at random.
        seed: Chooses those questions and the intervals' resamples.
    """
    asked, count, seed = _with_answers(questions), check_int("num_passages", num_passages), check_int("seed", seed, 0)
    if not isinstance(template, str) or template.count("{passages}") != 1 or "{question}" not in template:
        raise InvalidValue(f"template={template!r:.120} is not valid; give a text with {{passages}} and {{question}}.")
    given = {} if retrievers in (None, {}) else check_labelled("retrievers", retrievers, object, "a Retriever")
    sources = {name: as_source(f"retrievers[{name!r}]", each) for name, each in given.items()}
    readers, sampler = named_methods(methods), Sampler(max_tokens, 0, None, 1, 0)
    if taken := sorted(sources.keys() & {NONE, *readers}):
        raise InvalidValue(f"The name {taken[0]!r} is taken by another row; give that retriever another name.")
    guesses = [each.tokenizer for each in sources.values()] + [each.tokenizer for each in readers.values()]
    loaded = CausalModel(model, tokenizer, window, None, device, guesses)
    for method in readers.values():
        method.check(loaded)
    numbers = sample_rows(len(asked), len(asked) if limit is None else check_int("limit", limit), seed).tolist()
    texts, groups = [asked.texts[number] for number in numbers], _groups(asked)
    write = partial(_prompt, loaded, template, max_tokens=sampler.max_tokens)
    prompts = {NONE: [write(text, []) for text in texts]}
    prompts |= {name: list(map(write, texts, _passages(source, texts, count))) for name, source in sources.items()}
    prompts |= dict.fromkeys(readers, prompts[NONE])

    def row(place: int, name: str) -> dict[str, Any]:
        number, prompt, coder = numbers[place], prompts[name][place], loaded.tokenizer
        given, right = loaded.with_lead(coder.encode(prompt)).tolist(), (asked.answers or [])[number]
        new = continue_tokens(loaded, readers.get(name), given, sampler, ["\n"])
        said = coder.decode(new).partition("\n")[0].strip()
        scores = {"exact_match": exact_match(said, right), "f1": token_f1(said, right)}
        more = {
            "answers": " | ".join(dict.fromkeys(right)),
            "prompt": prompt,
            "number": number,
            "group": groups[number],
        }
        return {"question": texts[place], "retriever": name, "prediction": said, **scores, **more}

    def step(index: int) -> Frames:
        places = range(len(numbers))[index * _STEP_QUESTIONS :][:_STEP_QUESTIONS]
        return {"table": pd.DataFrame(row(place, name) for place in places for name in prompts)}

    def finish(frames: Frames) -> Tables:
        origin = {"model": loaded.cited, "questions": len(numbers), "retrievers": list(prompts)[1:]}
        return Tables(KIND, frames, {"model": loaded.label, "template": template, "seed": seed}, origin)

    def identity() -> tuple[dict[str, Any], dict[str, Any]]:
        inputs = {
            "the model": loaded.fingerprint,
            "the question set": store.fingerprint(numbers, asked.answers, groups),
        }
        inputs |= {f"the prompt for {name!r}": store.fingerprint(each) for name, each in prompts.items()}
        inputs |= {f"the method {name!r}": method.fingerprint for name, method in readers.items()}
        return {"rows": list(prompts), "max_tokens": sampler.max_tokens, "window": loaded.window, "seed": seed}, inputs

    steps = -(-len(numbers) // _STEP_QUESTIONS)
    return Answers(Work(KIND, "Answering", steps, step, finish, identity).run(out, overwrite))
