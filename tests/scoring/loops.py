"""Each method as a plain loop over transformers, a token at a time. They share no code with the package."""

import functools

import numpy as np
import torch


@torch.no_grad()
def next_probabilities(model, ids):
    return model(torch.tensor([ids])).logits[0, -1].double().softmax(-1).numpy()


def window_start(position, window, stride):
    """Of the first window that predicts the token at this position."""
    return next(start for start in range(0, position, stride) if position <= start + window)


def alone(model, ids, window, stride):
    contexts = (ids[window_start(at, window, stride) : at] for at in range(1, len(ids)))
    return np.array([next_probabilities(model, context) for context in contexts])


def losses(probabilities, ids):
    return -np.log(probabilities[np.arange(len(ids) - 1), ids[1:]])


@functools.cache
def search(retro, query, k):
    return retro.search(query, k)


def in_context(model, retro, ids, window, stride, every, count=1, rerank=0, temperature=None):
    tokenizer, ending, result = retro.tokenizer, retro.tokenizer.encode("\n\n"), []
    room = window // 2 // (1 if temperature else count) - len(ending)

    def read(passages, start, at):
        front = [token for text in reversed(passages) for token in tokenizer.encode(text)[:room] + ending]
        while len(front) + at - start > window:
            start += window // 8
        return next_probabilities(model, front + ids[start:at])

    for at in range(1, len(ids)):
        start, known = window_start(at, window, stride), at // every * every
        query, found = tokenizer.decode(ids[max(known - 32, 0) : known]), []
        if query.strip():
            table = search(retro, query, rerank or count)
            found = list(zip(table.text + table.continuation, table.score, strict=True))
        if rerank:
            recent = range(max(known - 16, start + 1), known)
            found.sort(key=lambda each: -sum(np.log(read([each[0]], start, t)[ids[t]]) for t in recent))
        found = found[:count]
        if temperature and found:
            weights = torch.tensor([score / temperature for _, score in found]).softmax(0).tolist()
            result.append(sum(w * read([text], start, at) for w, (text, _) in zip(weights, found, strict=True)))
        else:
            result.append(read([text for text, _ in found], start, at))
    return np.array(result)


@torch.no_grad()
def keys(model, ids, window, stride):
    """GPT-2's, before each token but the first."""
    found = []
    with model.transformer.h[-1].ln_2.register_forward_hook(lambda _layer, _inputs, out: found.append(out[0, -1])):
        for at in range(1, len(ids)):
            model(torch.tensor([ids[window_start(at, window, stride) : at]]))
    return torch.stack(found).numpy()


def knn(model, stored, values, ids, window, stride, k, weight, temperature):
    result = (1 - weight) * alone(model, ids, window, stride)
    for row, query in zip(result, keys(model, ids, window, stride), strict=True):
        distances = ((stored.astype(float) - query) ** 2).sum(1)
        nearest = np.argsort(distances, kind="stable")[:k]
        votes = np.exp((distances.min() - distances[nearest]) / temperature)
        np.add.at(row, values[nearest], weight * votes / votes.sum())
    return result


def infinigram(model, documents, ids, window, stride, weight, sparse_weight):
    result = alone(model, ids, window, stride)
    for at, row in enumerate(result, 1):
        places, length = [(text, end) for text in documents for end in range(len(text))], 0
        while length < at:
            length += 1
            if not (longer := [(t, end) for t, end in places if end >= length and t[end - length] == ids[at - length]]):
                break
            places = longer
        following = [text[end] for text, end in places]
        share = sparse_weight if len(set(following)) == 1 else weight
        row *= 1 - share
        np.add.at(row, following, share / len(following))
    return result


@torch.no_grad()
def cross_attention(model, retro, ids, window, stride, count):
    tokenizer, size, result = retro.tokenizer, retro.chunk_length, []
    for at in range(1, len(ids)):
        context = ids[window_start(at, window, stride) : at]
        tokens = torch.zeros(1, len(context) // size, count, 2 * size, dtype=torch.int64)
        mask = tokens > 0
        for chunk in range(len(context) // size):
            for slot, number in enumerate(search(retro, tokenizer.decode(context[chunk * size :][:size]), count).chunk):
                own = retro.database.table.tokens[number : number + 2].ravel().tolist()
                own = own[: own.index(tokenizer.eod_id) + 1] if tokenizer.eod_id in own else own
                tokens[0, chunk, slot, : len(own)], mask[0, chunk, slot, : len(own)] = torch.tensor(own), True
        logits = model(torch.tensor([context]), neighbor_tokens=tokens, neighbor_mask=mask).logits
        result.append(logits[0, -1].double().softmax(-1).numpy())
    return np.array(result)
