"""``Trainer`` beside a plain loop: a compiled model, autocast, fused AdamW, and batches already on the device."""

import common
import torch
import torch.nn.functional as F
import transformers

import workbench as wb
from workbench import launch
from workbench.models import build_model
from workbench.train.batches import train_batch

LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "num_attention_heads": 32}
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
# The vocabulary, the batch and the length. The Llama is half of Llama 3.2 1B's layers, with a smaller vocabulary.
MODELS = {
    "gpt2-124m": (50_257, 32, 1024),
    "roberta-base": (50_265, 64, 512),
    "llama": (32_000, 8, 2048),
    "retro": (50_257, 16, 1024),
}


def pretrained(name, vocabulary, tiny):
    """transformers' model, with random weights. Only RoBERTa is pretrained with dropout nowadays."""
    sizes = (TINY if tiny else {}) | {"vocab_size": vocabulary, "bos_token_id": 2, "eos_token_id": 3}
    if name == "gpt2-124m":
        settings = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **settings))
    sizes |= {"intermediate_size": 64} if tiny else {}
    if name == "llama":
        settings = {"num_key_value_heads": 2 if tiny else 8, "tie_word_embeddings": True, "use_cache": False}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA | sizes, **settings))
    settings = {"max_position_embeddings": 514, "type_vocab_size": 1, "pad_token_id": 0}
    return transformers.RobertaForMaskedLM(transformers.RobertaConfig(**sizes, **settings))


def plain_loop(worker, start, batches, config):
    """The seconds of one step. It has a process of its own, as the trainer has."""
    device, kind = worker.device, torch.device(worker.device).type
    if isinstance(start, wb.ModelConfig):
        model = build_model(start)
    else:
        model = getattr(transformers, transformers.AutoConfig.from_pretrained(start).architectures[0])
        model = model.from_pretrained(start)
    model.to(device).train()
    batches = [{name: torch.from_numpy(array).to(device) for name, array in batch.items()} for batch in batches]
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, fused=True)

    def loss(batch):
        neighbors = {name: batch[name] for name in ("neighbor_tokens", "neighbor_mask") if name in batch}
        logits = model(batch["input_ids"], **neighbors).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten())

    loss = torch.compile(loss) if config.compile else loss

    def steps(some):
        for batch in some:
            with torch.autocast(kind, torch.bfloat16, enabled=config.precision == "bf16"):
                value = loss(batch)
            value.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.grad_clip)
            optimizer.step()
            optimizer.zero_grad()

    steps(batches[: config.log_every])
    return common.seconds(lambda: steps(batches[config.log_every :]), kind) / (len(batches) - config.log_every)


def measure(name, device, tiny, folder):
    """The first third of the steps warms up."""
    (vocabulary, batch, length), third = ((300, 2, 32), 2) if tiny else (MODELS[name], 15)
    data = common.corpus(folder, 8 * batch * length, length, vocabulary)
    if name == "retro":
        sizes = {"layers": 2, "hidden": 32, "heads": 4} if tiny else {"layers": 12, "hidden": 768, "heads": 12}
        start, baseline = wb.ModelConfig("retro", **sizes), "our model in a plain loop"
        options = {"valid_fraction": 0.01, "embedder": "tfidf-16", "num_neighbors": 2, "workers": 1, "device": device}
        data = wb.build_retro(data, folder / "retro", length // 4 if tiny else 64, length, index="exact", **options)
    else:
        pretrained(name, vocabulary, tiny).save_pretrained(start := folder / "start")
        baseline = "transformers in a plain loop"
    steps = {"train_steps": 3 * third, "log_every": third, "val_every": 0, "save_checkpoints": False}
    config = wb.TrainConfig(global_batch_size=batch, seq_length=length, lr=1e-4, compile=not tiny, **steps)
    trainer = wb.Trainer(start, data, folder / "run", config, valid_fraction=0, device=device)
    timed = trainer.fit().metrics.iloc[1:].mean()

    batches = [train_batch(trainer.objective.train, trainer.config, step + 1) for step in range(3 * third)]
    (step,) = launch.run(
        plain_loop, trainer.model if name == "retro" else start, batches, trainer.config, device=device
    )
    return {
        "unit": "tokens",
        "ours": batch * length / timed.seconds_per_step,
        "baseline": baseline,
        "theirs": batch * length / step,
        "utilization": timed.dropna().get("utilisation"),
        "wait": timed.data_wait,
    }
