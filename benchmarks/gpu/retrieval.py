"""Embedding beside a bare forward pass, and exact search beside a matrix product with ``topk``."""

import common
import numpy as np
import torch
import transformers

import workbench as wb
from workbench.launch import devices
from workbench.retrieval.indexes import Filter, Queries
from workbench.retrieval.indexes.exact import open_exact
from workbench.train.log import peak_flops

BATCH, LENGTH, K = 128, 128, 20


def utilization(flops, device):
    peak = peak_flops(devices.device_name(device), "fp16")
    return peak and flops / peak


def embed(name, device, tiny, folder):
    """BERT-base, from text to a folder of vectors. A build of one batch gives the fixed cost, which is subtracted."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
    settings, count = transformers.BertConfig(**sizes if tiny else {}), 4096 if tiny else 131_072
    model = transformers.BertModel(settings).eval()
    model.save_pretrained(folder / "model")
    (tokenizer := common.word_tokenizer(settings.vocab_size)).save_pretrained(folder / "model")
    texts = common.texts(count + BATCH, LENGTH - 2, settings.vocab_size)

    def build(out, some):
        builder = wb.IndexBuilder(folder / "model", some, folder / out, 1, BATCH, device=device)
        return common.seconds(builder.build_and_save_index, device)

    build("warm", texts[:BATCH])
    ours = count / (build("all", texts) - build("one", texts[:BATCH]))

    model.to(device, torch.float32 if device == "cpu" else torch.float16)
    ids, passes = tokenizer(texts[:BATCH], return_tensors="pt").input_ids.to(device), count // BATCH // 4
    with torch.inference_mode():
        model(ids)
        theirs = passes * BATCH / common.seconds(lambda: [model(ids).pooler_output for _ in range(passes)], device)
    weights = sum(weight.numel() for weight in model.encoder.parameters())
    return {
        "unit": "texts",
        "ours": ours,
        "baseline": "a bare forward pass",
        "theirs": theirs,
        "utilization": utilization(2 * weights * LENGTH * ours, device),
    }


def search(name, device, tiny, folder):
    """Ours also rescores its candidates in float32 on the CPU, which makes its result exact."""
    rows, count, width = (5000, 256, 32) if tiny else (2_000_000, 16_384, 384)
    vectors, queries = (np.random.default_rng(n).standard_normal((n, width), np.float32) for n in (rows, count))
    searcher = open_exact(vectors, f"{device}:0")  # On the CPU, this too takes the path of a GPU.
    searcher(Queries(queries[:256]), K, Filter())
    ours = count / common.seconds(lambda: searcher(Queries(queries), K, Filter()), device)

    database = torch.from_numpy(vectors).to(device).half()

    def plain(some):
        parts = torch.from_numpy(some).to(device).half().split(1024)
        return torch.cat([(part @ database.T).topk(K).indices for part in parts]).cpu()

    plain(queries[:256])
    return {
        "unit": "queries",
        "ours": ours,
        "baseline": "a product and topk in float16",
        "theirs": count / common.seconds(lambda: plain(queries), device),
        "utilization": utilization(2 * rows * width * ours, device),
    }
