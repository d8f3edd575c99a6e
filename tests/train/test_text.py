import pytest
import torch
import transformers

import workbench as wb
from tests.train.support import fit_here, make_trainer
from workbench.train import fill_mask, generate


def test_a_run_generates_beyond_its_positions_and_refuses_the_wrong_task(corpus, tmp_path):
    run = fit_here(make_trainer(corpus, tmp_path))
    texts = [run.generate("abc", 40, seed=seed, top_k=3) for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("abc") and len(texts[0]) >= 43
    with pytest.raises(wb.WorkbenchError, match="outruns the model's 16 positions"):
        run.generate("x y z " * 20)
    with pytest.raises(wb.WorkbenchError, match="cannot fill masks; try generate"):
        run.fill_mask("a [MASK]")


@pytest.mark.slow
def test_greedy_text_is_that_of_transformers(hub):
    name, prompt = hub("distilbert/distilgpt2"), "The capital of France"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    expected = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8, do_sample=False)
    assert generate(name, prompt, 8, temperature=0) == tokenizer.decode(expected[0])


@pytest.mark.slow
def test_masks_are_filled_as_in_transformers(hub):
    name = hub("FacebookAI/roberta-base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The capital of France is<mask>, on the<mask>.", return_tensors="pt").input_ids
    with torch.no_grad():
        logits = transformers.AutoModelForMaskedLM.from_pretrained(name)(ids).logits[ids == tokenizer.mask_token_id]
    expected = logits.softmax(-1).topk(3)
    found = fill_mask(name, "The capital of France is [MASK], on the <mask>.", 3)
    assert found.id.tolist() == expected.indices.flatten().tolist() and found.token[0] == " Paris"
    assert found.probability.tolist() == pytest.approx(expected.values.flatten().tolist(), abs=1e-4)
