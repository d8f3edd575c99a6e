import pytest
import torch
from torch.testing import assert_close

from tests.models.tiny import tiny_model, tokens


@pytest.mark.parametrize("settings", [{}, {"pooling": "mean"}, {"pooling": "pooler"}, {"tower": "bag"}], ids=str)
def test_a_text_has_one_vector_alone_and_beside_a_longer_one(settings):
    model, ids = tiny_model(kind="biencoder", **settings), tokens(3, 9)
    mask = torch.ones_like(ids)
    mask[0, 5:] = mask[2] = 0
    vectors = model.embed_context(ids, mask)
    assert vectors.shape == (3, 128)
    assert_close(vectors[0], model.embed_context(ids[:1, :5])[0])
    assert vectors.isfinite().all()


@pytest.mark.parametrize("shared", [False, True])
def test_towers_are_shared_on_request(shared):
    model, ids = tiny_model(kind="biencoder", shared_towers=shared, projection=0), tokens(2, 9)
    queries, contexts = model(ids, None, ids, None)
    assert queries.shape == (2, 16)
    assert torch.equal(queries, contexts) == shared


def test_the_bag_is_a_weighted_sum_of_unit_length():
    model = tiny_model(kind="biencoder", tower="bag", shared_towers=True, projection=0)
    words, weights = model.shared.words.weight, model.shared.log_weights.weight.exp()
    total = 2 * weights[3] * words[3] + weights[7] * words[7]
    assert_close(model.embed_query(torch.tensor([[3, 7, 3]]))[0], total / total.norm())
