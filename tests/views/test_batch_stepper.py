import pandas as pd
import pytest

import workbench as wb
from tests.train.support import make_trainer, sentences
from tests.views.test_browsers import act, visible
from workbench.corpus.samples import IGNORE


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("stepper"), [f"<img src=x> 語 {text}" for text in sentences(60)]
    corpus = wb.Corpus.build(pd.DataFrame({"text": texts}), folder / "corpus", None, workers=1, vocab_size=270)
    return make_trainer(corpus, folder / "run", "bert", seq_length=128, global_batch_size=10)


def test_it_shows_a_steps_samples_and_masks_a_page_at_a_time(trainer):
    stepper, batch = trainer.browse(), trainer.batch(3)
    stepper.step = 3
    page = stepper._repr_html_()
    assert f"{(batch['labels'] != IGNORE).sum()} scored tokens" in page
    assert "語" in page and "\ufffd" not in page  # Its three bytes are three tokens, which are masked one by one.
    assert "<img" not in page and "<img src=x>" in visible(page)
    assert 'class="wb-masked" title="seen as &lt;|mask|&gt;"' in page
    assert [f"sample {sample}<" in page for sample in batch["sample"]] == [True] * 8 + [False] * 2
    act(stepper, "page", "1")
    assert [f"sample {sample}<" in stepper._html for sample in batch["sample"]] == [False] * 8 + [True] * 2


def test_a_step_that_does_not_exist_is_named_and_changes_nothing(trainer):
    stepper = trainer.browse(10)
    with pytest.raises(IndexError, match="step 11 does not exist"):
        stepper.step = 11
    act(stepper, "number", "0")
    assert "step 0 does not exist" in visible(stepper._html) and stepper.step == 10
    act(stepper, "key", "left")
    assert stepper.step == 9 and not stepper.error
