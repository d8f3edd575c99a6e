"""Peak memory of the fullest rank as tensor and pipeline parallelism grow, beside one process and the estimate.

It is resident memory on the CPU, less that of a run of a tiny model, which is mostly torch itself.
"""

import tempfile
from pathlib import Path

import workbench as wb
from workbench import notebook

MODEL = wb.ModelConfig(kind="gpt", layers=8, hidden=768, heads=12, vocab_size=16_384)
LAYOUTS = [(1, 1), (2, 1), (4, 1), (1, 2), (1, 4), (2, 2), (1, 1, 2, True)]
CONFIG = wb.TrainConfig(train_steps=2, global_batch_size=4, micro_batch_size=1, seq_length=32, save_checkpoints=False)


def measure(model, corpus, out, layout):
    trainer = wb.Trainer(model, corpus, out, CONFIG, layout, valid_fraction=0, device="cpu")
    return trainer.fit().metrics.memory_gb.max(), trainer.memory().total_gb.max()


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    corpus = notebook.corpus("sample", folder / "corpus", workers=1)
    idle, _ = measure(wb.ModelConfig(layers=1, hidden=8), corpus, folder / "tiny", wb.Layout())
    print(f"{MODEL}, less {idle:.2f} GB for a tiny model")
    single = None
    for number, sizes in enumerate(LAYOUTS):
        layout = wb.Layout(*sizes)
        peak, estimate = measure(MODEL, corpus, folder / str(number), layout)
        used = peak - idle
        single = single or used
        print(f"{layout!r:40} {used:.2f} GB, {used / single:.2f} of one process; estimate {estimate:.2f} GB")
