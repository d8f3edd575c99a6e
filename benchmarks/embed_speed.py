"""MiniLM through IndexBuilder, beside padded batches in input order, sentence-transformers, and a matrix product."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from _measure import interleaved
from sentence_transformers import SentenceTransformer

import workbench as wb
from workbench.notebook.docstrings import gather_docstrings

NAME, TEXTS, BATCH, LENGTH, SIZE, PRODUCTS = "sentence-transformers/all-MiniLM-L6-v2", 384, 128, 256, 2048, 8


def main(folder: Path) -> None:
    docstrings = pd.read_json(gather_docstrings(folder / "docstrings", ["numpy"]), lines=True).text
    paragraphs = docstrings.str.split("\n\n").explode()
    texts = paragraphs[paragraphs.str.len() >= 150].drop_duplicates().sample(TEXTS, random_state=0).tolist()
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(NAME), transformers.AutoModel.from_pretrained(NAME)
    rival, matrix, vectors = SentenceTransformer(NAME, device="cpu"), torch.randn(SIZE, SIZE), {}

    def ours() -> None:
        """The whole call, with loading the model and writing the folder."""
        builder = wb.IndexBuilder(NAME, texts, tempfile.mkdtemp(dir=folder), 1, BATCH, device="cpu")
        vectors["ours"] = builder.build_and_save_index().vectors

    @torch.inference_mode()
    def padded() -> None:
        parts = []
        for start in range(0, TEXTS, BATCH):
            batch = tokenizer(
                texts[start : start + BATCH], padding=True, truncation=True, max_length=LENGTH, return_tensors="pt"
            )
            parts.append((model(**batch)[0] * batch.attention_mask[..., None]).sum(1))
        vectors["padded"] = torch.nn.functional.normalize(torch.cat(parts)).numpy()

    works = {
        "IndexBuilder": ours,
        "padded batches in order": padded,
        "sentence-transformers": lambda: vectors.update(rival=rival.encode(texts)),
        "torch.mm": lambda: [torch.mm(matrix, matrix) for _ in range(PRODUCTS)],
    }
    times = interleaved(works)
    lengths = np.array([len(ids) for ids in tokenizer(texts, truncation=True, max_length=LENGTH).input_ids])
    config = model.config
    per_token = 2 * config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size + 2 * lengths)
    rate = config.num_hidden_layers * (lengths * per_token).sum() / times["IndexBuilder"]
    product = PRODUCTS * 2 * SIZE**3 / times.pop("torch.mm")
    print(f"{TEXTS} paragraphs of {lengths.mean():.0f} tokens on average, {torch.get_num_threads()} thread(s)")
    for name, seconds in times.items():
        print(f"{name}: {lengths.sum() / seconds:,.0f} tokens/s, {seconds / times['IndexBuilder']:.2f} times our time")
    print(f"On real tokens: {rate / 1e9:.0f} GFLOP/s, {rate / product:.0%} of torch.mm's {product / 1e9:.0f}")
    print(f"Largest difference: {max(np.abs(vectors['ours'] - other).max() for other in vectors.values()):.1e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        main(Path(scratch))
