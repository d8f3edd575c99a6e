"""The main jobs, each with a check of its result, for an environment that has the workbench and no test tools.

python jobs.py JOB
"""

import sys

import numpy as np
import pandas as pd

import workbench as wb
from workbench import notebook


def find_neighbors():
    """Each document has a twin on the same subject, and shares no word with the others."""
    rng = np.random.default_rng(0)
    subjects = [["".join(rng.choice(list("abcdefghiklmnoprstu"), 7)) for _ in range(6)] for _ in range(20)]
    # Twins lie far apart, because a sample retrieves from none of its own documents.
    texts = [" ".join(rng.choice(words, 60)) for words in subjects * 2]
    corpus = wb.Corpus.build(pd.DataFrame({"text": texts}), "corpus", tokenizer=None, vocab_size=1200, workers=1)
    valid = wb.Corpus.build(
        pd.DataFrame({"text": [" ".join(subjects[0])]}), "valid", tokenizer=corpus.tokenizer, workers=1
    )
    for index in ("exact", "bm25"):
        wb.build_retro(corpus, index, 32, 32, valid=valid, index=index, num_neighbors=2, workers=1)
        retro = wb.RetroInspector(index)
        assert retro.get_pt_num_samples("train") >= len(texts)
        for sample in range(retro.get_pt_num_samples("train")):
            arrays = retro.get_pt_sample("train", sample)
            if arrays["text_mask"].sum() > 8:  # The end of a document may hold no whole word.
                assert retro.neighbors(sample, 0).document[0] == (arrays["doc_ids"][0] + 20) % 40, (index, sample)
        assert retro.search(" ".join(subjects[7]), k=1).document[0] % 20 == 7

    from sklearn.feature_extraction.text import TfidfVectorizer

    # The neighbors above would also be found with wrong weights for repeated words.
    vectors = wb.IndexBuilder("tfidf", texts, "vectors").build_and_save_index().vectors
    expected = TfidfVectorizer(sublinear_tf=True).fit_transform(texts).toarray()
    np.testing.assert_allclose(vectors @ vectors.T, expected @ expected.T, atol=1e-4)


def train():
    """Two ranks that save, pause and resume on another layout give the curve of one process."""
    corpus = notebook.corpus("sample", "corpus", workers=1)
    model = wb.ModelConfig(kind="gpt", layers=2, hidden=32, heads=4)
    config = wb.TrainConfig(train_steps=12, global_batch_size=8, seq_length=16, lr=5e-3, warmup_steps=2, log_every=1)

    def fit(out, layout, until=None):
        return wb.Trainer(model, corpus, out, config, layout, device="cpu").fit(until)

    one = fit("one", wb.Layout())
    assert one.metrics.loss.iloc[-1] < one.metrics.loss.iloc[0] - 0.3
    paused = fit("two", wb.Layout(dp=2, sharded=True), until=6)
    assert (paused.state, paused.step) == ("paused", 6)
    before = paused.metrics
    two = fit("two", wb.Layout(tp=2))
    assert two.state == "finished" and two.metrics.step.tolist() == list(range(1, 13))
    # A run that began again would give the same losses, but other timings.
    assert two.metrics.seconds_per_step[:6].equals(before.seconds_per_step)
    for column in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(two.metrics[column], one.metrics[column], rtol=0, atol=1e-4, err_msg=column)
    return two


def convert(run):
    """The weights pass through Megatron's two formats unchanged, and transformers gives our logits with them."""
    import torch
    import transformers

    split = wb.convert(run.last, "megatron", "megatron", tp=2, pp=2, optimizer=False)
    assert (split.layout.tp, split.layout.pp, split.iteration) == (2, 2, run.step)
    core = wb.convert(split, "core", "megatron-core")
    exported = wb.convert(core, "exported", "huggingface")
    assert set(exported.diff(run.last).status) == {"equal"}
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained("exported"), torch.tensor([[5, 70, 200, 9]])
    torch.testing.assert_close(theirs(ids).logits, wb.load_model(run)(ids).logits, rtol=0, atol=2e-5)


def train_and_convert():
    convert(train())


if __name__ == "__main__":
    {"find_neighbors": find_neighbors, "train_and_convert": train_and_convert}[sys.argv[1]]()
    print(sys.argv[1], "is right")
