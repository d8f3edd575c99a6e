"""Training the Llama family: against transformers, across layouts, and back into ``transformers.pipeline``."""

import pytest
import tokenizers
import torch
import transformers

import workbench as wb
from tests.checkpoints.helpers import quiet_convert, reloaded, saved
from tests.models.tiny import LLAMA
from tests.train.objectives import Neighbors, Pairs
from tests.train.support import assert_same_curves, fit_here, fit_together, make_corpus, make_trainer, tiny
from workbench import notebook
from workbench.models import build_model
from workbench.train import generate

MODELS = {
    "llama": tiny(**LLAMA, rope_scaling={"original_max_position_embeddings": 8}),
    "mistral": tiny(**LLAMA, head_size=6, sliding_window=16),
    "qwen2": tiny(**LLAMA, qkv_bias=True),
    "qwen3": tiny(**LLAMA | {"tie_embeddings": True}, qk_norm=True, head_size=4),
    "retro": tiny("retro", **LLAMA, qk_norm=True, chunk_length=8, retro_layers=(1, 2), encoder_layers=1),
    "mpnet": tiny("biencoder", layers=1, norm="post", relative_positions=True, pooling="mean", projection=8),
}
OBJECTIVES = {"retro": Neighbors, "mpnet": Pairs}
TWO = {"tp": wb.Layout(tp=2), "pp": wb.Layout(pp=2), "sharded": wb.Layout(dp=2, sharded=True)}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def trainer(corpus, out, name, layout=None, **settings):
    return make_trainer(
        corpus, out, MODELS[name], layout, {"objective": OBJECTIVES.get(name)}, train_steps=3, **settings
    )


@pytest.mark.slow
def test_two_ranks_match_one(corpus, tmp_path):
    cases = [(name, layout) for name in MODELS for layout in TWO if (name, layout) != ("mpnet", "pp")]
    runs = fit_together({case: trainer(corpus, tmp_path / "-".join(case), case[0], TWO[case[1]]) for case in cases})
    single = {name: fit_here(trainer(corpus, tmp_path / name, name)) for name in MODELS}
    for (name, _), run in runs.items():
        assert_same_curves(run, single[name])


@pytest.mark.slow
def test_the_norms_of_heads_stay_right_under_sharding_and_tensor_parallelism_together(corpus, tmp_path):
    run = fit_together({4: trainer(corpus, tmp_path / "four", "qwen3", wb.Layout(tp=2, dp=2, sharded=True))})[4]
    assert_same_curves(run, fit_here(trainer(corpus, tmp_path / "one", "qwen3")))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_loss_and_gradient_are_transformers(corpus, tmp_path, name):
    start = fit_here(trainer(corpus, tmp_path / "start", name, precision="bf16"))
    exported = quiet_convert(start, tmp_path / "exported", "huggingface")
    ours = make_trainer(corpus, tmp_path / "run", exported.path, options={"valid_fraction": 0}, train_steps=1)
    batch, theirs = ours.batch(1), reloaded(exported.path).requires_grad_()
    logits = theirs(torch.tensor(batch["input_ids"])).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(batch["labels"]).flatten())
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(theirs.parameters())))
    row = fit_here(ours).metrics.iloc[0]
    assert (row.loss, row.grad_norm) == pytest.approx((loss.item(), norm.item()), abs=1e-4)
    assert theirs.config.max_position_embeddings == 16


def test_the_estimate_counts_the_activations_that_autograd_keeps(corpus, tmp_path):
    model = tiny(**LLAMA, layers=8, hidden=64, ffn_hidden=176)
    planned = make_trainer(corpus, tmp_path, model, micro_batch_size=8)
    kept = {}

    def keep(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    built = build_model(planned.model)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = built(torch.tensor(planned.batch(1)["input_ids"])).logits.log_softmax(-1)
    estimate = planned.memory().iloc[0]
    assert output.requires_grad and estimate.parameters == sum(weight.numel() for weight in built.parameters())
    assert estimate.activations_gb * 1e9 == pytest.approx(sum(kept.values()), rel=0.1)


@pytest.mark.parametrize("added", [[], ["<new>"]])
def test_the_chat_template_and_generation_settings_survive_training_and_megatron(corpus, tmp_path, added):
    first = fit_here(trainer(corpus, tmp_path / "first", "mistral"))
    source = quiet_convert(first, tmp_path / "exported", "huggingface").path
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "chat")
    model = reloaded(source)
    model.generation_config.update(eos_token_id=[0, 5], repetition_penalty=1.3)
    model.save_pretrained(tmp_path / "chat")

    with pytest.raises(wb.WorkbenchError, match="would cut off tokens"):
        wb.convert(tmp_path / "chat", tmp_path / "cut", true_vocab_size=300)

    tokenizer.add_tokens(added)
    data = make_corpus(tmp_path / "data", 30, tokenizer=tokenizer)
    options = {"model_settings": {"vocab_size": len(tokenizer)}, "valid_fraction": 0}
    run = fit_here(make_trainer(data, tmp_path / "run", tmp_path / "chat", options=options, train_steps=1))
    out = quiet_convert(quiet_convert(run, tmp_path / "megatron"), tmp_path / "out", "huggingface").path
    pipeline = transformers.pipeline("text-generation", str(out))
    assert pipeline.tokenizer.get_vocab() == tokenizer.get_vocab()
    assert pipeline.tokenizer.apply_chat_template(CHAT) == tokenizer.apply_chat_template(CHAT)
    assert (pipeline.model.config.eos_token_id, pipeline.model.generation_config.repetition_penalty) == ([0, 5], 1.3)
    assert pipeline(CHAT, max_new_tokens=2)[0]["generated_text"][-1]["role"] == "assistant"


@pytest.mark.slow
def test_smollm2_writes_transformers_text_trains_on_three_ranks_and_goes_back(hub, tmp_path):
    def reply(folder):
        pipeline = transformers.pipeline("text-generation", str(folder), dtype=torch.float32)
        prompt = pipeline.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
        text = pipeline(CHAT, max_new_tokens=7, do_sample=False)[0]["generated_text"][-1]["content"]
        assert generate(folder, prompt, 7, temperature=0) == prompt + text
        return text

    assert "Paris" in reply(hub(SMOL))
    corpus = notebook.corpus("sample", tmp_path / "corpus", SMOL, workers=1)
    settings = {"train_steps": 3, "global_batch_size": 2, "seq_length": 32, "lr": 5e-5, "warmup_steps": 0}
    started = make_trainer(corpus, tmp_path / "run", SMOL, wb.Layout(tp=3), {"valid_fraction": 0}, **settings)
    run, batch = fit_together({3: started})[3], started.batch(1)
    out = quiet_convert(run, tmp_path / "out", "huggingface").path
    losses = []
    for folder in (SMOL, out):
        with torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            logits = model(torch.tensor(batch["input_ids"])).logits.flatten(0, 1)
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]).flatten()).item())
    assert run.metrics.loss[0] == pytest.approx(losses[0], abs=1e-4)
    assert losses[1] < losses[0] - 0.05
    assert "Paris" in reply(out)


def test_generation_starts_and_stops_as_in_transformers(corpus, tmp_path):
    source = saved(tmp_path / "ours", **LLAMA, vocab_size=301, max_positions=64)[1]
    model, folder = reloaded(quiet_convert(source, tmp_path / "exported", "huggingface").path), tmp_path / "chat"
    backend, prompt = tokenizers.Tokenizer.from_str(corpus.tokenizer.serialized), corpus.text(0)[:12]
    start = ("<|startoftext|>", corpus.tokenizer.bos_id)
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    wb.Tokenizer(backend).save(folder)

    def theirs(ids):
        return model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()

    written = theirs(backend.encode(prompt).ids)
    assert written != theirs(corpus.tokenizer.encode(prompt))
    model.generation_config.eos_token_id = [0, last := list(dict.fromkeys(written))[-1]]
    model.save_pretrained(folder)
    expected = prompt + corpus.tokenizer.decode(written[: written.index(last)])
    assert generate(folder, prompt, 12, temperature=0) == expected != prompt
    assert generate(folder, start[0] + prompt, 12, temperature=0) == start[0] + expected
