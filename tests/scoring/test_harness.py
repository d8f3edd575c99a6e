"""``as_lm_eval`` beside lm-evaluation-harness's own model for transformers."""

import copy

import pytest
import tokenizers

import workbench as wb
from tests.support import write_jsonl

pytestmark = pytest.mark.slow  # Importing the harness takes a quarter of a minute.


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, number) for number, each in enumerate(arguments)]


@pytest.mark.parametrize("start_token", [False, True])
def test_without_a_method_it_is_hflm(folder, theirs, sample_retro, texts, start_token):
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    backend, names = copy.deepcopy(sample_retro.tokenizer.backend), ("<|startoftext|>", "<|endoftext|>")
    if start_token:
        start = [(names[0], sample_retro.tokenizer.bos_id)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{names[0]} $A", None, start)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=names[0], eos_token=names[1])
    reference, lm = HFLM(theirs, tokenizer=tokenizer), wb.as_lm_eval(folder, tokenizer=tokenizer)
    long = " ".join(texts[:4])
    generating = requests(*((text, {"until": ["e "], "max_gen_toks": 9}) for text in (texts[0][:50], long)))
    assert lm.generate_until(generating) == reference.generate_until(generating)
    likeliest = lm.generate_until(requests(("The tide", {"until": [], "max_gen_toks": 1})))[0]
    pairs = requests(("The tide ", "turns"), ("", "The light"), (long, " and more"), ("The tide", likeliest))
    (found, greedy), (expected, expected_greedy) = (zip(*m.loglikelihood(pairs), strict=True) for m in (lm, reference))
    assert found == pytest.approx(expected, abs=1e-3) and greedy == expected_greedy
    rolling = requests((long,), ("The tide",))
    assert lm.loglikelihood_rolling(rolling) == pytest.approx(reference.loglikelihood_rolling(rolling), rel=1e-5)


def test_a_local_task_runs_and_a_method_changes_its_result(ours, train, methods, tmp_path, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    decode = train.tokenizer.decode
    items = [{"text": decode(train[n][:30]), "choices": ["Q", decode(train[n][30:36])], "label": 1} for n in range(6)]
    files = {"data_files": {"test": str(write_jsonl(tmp_path / "items.jsonl", items))}, "cache_dir": str(tmp_path)}
    task = {
        "task": "continue",
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)

    def accuracy(method):
        options = {"tasks": [dict(task)], "task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
        return lm_eval.simple_evaluate(wb.as_lm_eval(ours, method), **options)["results"]["continue"]["acc,none"]

    assert accuracy(None) == 0 and accuracy(methods["kNN-LM"].replace(weight=0.9, k=1)) == 1
    reading = wb.as_lm_eval(ours, methods["in context"])
    assert reading.loglikelihood(requests(("tide", " race"))) != wb.as_lm_eval(ours).loglikelihood(
        requests(("tide", " race"))
    )
