import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from tests.checkpoints.helpers import quiet_convert, saved
from tests.models.tiny import scramble, tokens
from workbench.checkpoints import as_biencoder, load_model, retrofit
from workbench.errors import WorkbenchError
from workbench.models import is_retrieval_tensor


@pytest.mark.parametrize("form", ["paper", "copy_ready"])
def test_a_retrofit_starts_as_its_base_and_can_learn(tmp_path, form):
    base, path = saved(tmp_path / "gpt", layers=4)
    source = pickle.loads(pickle.dumps(retrofit(path, cross_attention=form, retro_layers=(2, 4))))
    assert set(source.fresh) == set(filter(is_retrieval_tensor, source.specs)) == source.specs.keys() - base.weights()
    model = load_model(quiet_convert(source, tmp_path / "retro", "workbench", verify=True))
    ids, neighbors = tokens(2, 12), tokens(2, 3, 2, 8)
    want = base(ids).logits
    assert torch.equal(model(ids, neighbor_tokens=neighbors).logits, want)

    optimizer = torch.optim.AdamW([model.weights()[name] for name in source.fresh], 1e-2)
    for _ in range(3):
        F.cross_entropy(model(ids, neighbor_tokens=neighbors).logits.flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
    assert torch.equal(model(ids).logits, want)
    assert not torch.equal(*(model(ids, neighbor_tokens=given).logits for given in (neighbors, neighbors.flip(0))))


def test_a_retrofit_keeps_the_base_architecture(tmp_path):
    with pytest.raises(WorkbenchError, match="hidden=32 would not fit"):
        retrofit(saved(tmp_path / "gpt")[1], hidden=32)
    with pytest.raises(WorkbenchError, match="only a 'gpt'"):
        retrofit(saved(tmp_path / "bert", kind="bert")[1])
    with pytest.raises(WorkbenchError, match="start a bi-encoder from BERT"):
        as_biencoder(tmp_path / "gpt")


def test_both_towers_start_from_a_masked_lm_and_fresh_weights_are_listed(tmp_path):
    base, path = saved(tmp_path, kind="bert")
    source = as_biencoder(path)
    assert set(source.fresh) == {f"{a}.projection.{b}" for a in ("query", "context") for b in ("weight", "bias")}
    model, ids = load_model(source), tokens(2, 9)
    first = base.run_layers(base.embedding(ids))[:, 0]
    assert_close(model.embed_query(ids), model.query.projection(first))
    assert_close(model.embed_context(ids), model.context.projection(first))
    bag = load_model(as_biencoder(path, tower="bag", shared_towers=True))
    assert torch.equal(bag.shared.words.weight, base.embedding.words.weight) and bag.config.normalize


def test_towers_start_from_an_encoder_without_a_head(tmp_path):
    settings = transformers.BertConfig(
        vocab_size=37, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24
    )
    encoder, ids = scramble(transformers.BertModel(settings)), tokens(2, 9)
    encoder.save_pretrained(tmp_path)
    source = as_biencoder(tmp_path, projection=0, pooling="mean", shared_towers=True)
    assert not source.fresh
    assert_close(load_model(source).embed_query(ids), encoder(ids).last_hidden_state.mean(1))
    with pytest.raises(WorkbenchError, match=r"lacks head\.dense\.weight.*random"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("DistilBert", {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24}),
        ("MPNet", {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}),
    ],
)
def test_distilbert_and_mpnet_start_a_biencoder(tmp_path, family, sizes):
    encoder = getattr(transformers, f"{family}Model")
    theirs = scramble(encoder(encoder.config_class(vocab_size=37, max_position_embeddings=200, **sizes)))
    theirs.save_pretrained(tmp_path / "source")
    ids = tokens(2, 180)  # It is longer than MPNet's farthest bucket.
    ids[0, 50:] = 1
    mask = ids != 1
    want = (theirs(ids, attention_mask=mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    start = pickle.loads(pickle.dumps(as_biencoder(tmp_path / "source", pooling="mean", projection=0)))
    assert not start.fresh
    model = load_model(quiet_convert(start, tmp_path / "out", "workbench", tp=2))
    for embed in (model.embed_query, model.embed_context):
        torch.testing.assert_close(embed(ids, mask), want, atol=1e-5, rtol=0)
