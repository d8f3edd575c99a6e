"""Plain scans, against which the suffix index is tested, and the corpora that they read."""

from collections import Counter

import numpy as np

import workbench as wb
from workbench.corpus.indexed import write_index

PROSE = {
    "Tides": 'The tide turned at noon. "The tide turned at noon." said the pilot (the tide turned at noon).',
    "Lines": "the harbor froze\nthe harbor froze over, and the harbor froze again... 'some say the harbor froze'.",
    "Quotes": 'He said "yes." She said "no." They said ("maybe.") We said ("never.") It said ("yes.")',
    "Keeper": "The keeper of the northern light wrote in his log that nine herons stood on the ice all night long.",
    "Empty": "",
    "海": "今日の海は静かです。明日の海は荒れます。今日の海は青いです。明日の海は静かです。",
    "Markup": "A café sells <b>bold</b> & <img src=x onerror=alert(1)> cakes to the pilot of the northern ferry.",
}


def megatron_corpus(prefix, documents, dtype="<u2", tokenizer=None):
    """A Megatron dataset of these ids. Nothing is appended to a document."""
    np.concatenate([np.array(document, dtype) for document in documents]).tofile(f"{prefix}.bin")
    lengths = np.array(list(map(len, documents)))
    write_index(prefix.with_suffix(".idx"), np.dtype(dtype), lambda: [lengths], [np.ones(len(lengths), np.int64)])
    return wb.Corpus.open(prefix, tokenizer)


def places(documents, query):
    """Each (document, offset) at which the ids occur."""
    size, query = len(query), list(query)
    return [(n, at) for n, ids in enumerate(documents) for at in range(len(ids)) if ids[at : at + size] == query]


def following(documents, query):
    """The length of the longest suffix that occurs before a token, and the counts of those tokens."""
    shared = Counter()
    for ids in documents:
        for at, token in enumerate(ids):
            size = 0
            while size < min(at, len(query)) and ids[at - 1 - size] == query[-1 - size]:
                size += 1
            shared[size, token] += 1
    longest = max(size for size, _ in shared)
    return longest, {token: count for (size, token), count in shared.items() if size == longest}


def longest_from(documents, item):
    """For each position of the item, the most tokens from there that one document holds."""
    best = np.zeros(len(item), int)
    for ids in documents:
        runs = np.zeros(len(ids) + 1, int)
        for at in reversed(range(len(item))):
            runs[:-1] = np.where(np.array(ids) == item[at], runs[1:] + 1, 0)
            best[at] = max(best[at], runs.max())
    return best


def random_documents(rng, alphabet):
    """Few distinct ids, empty documents, and long copies of earlier text, some of which end where their source does."""
    documents = [rng.choice(alphabet, 90).tolist()]
    for _ in range(rng.integers(3, 9)):
        fresh = rng.choice(alphabet, rng.choice([0, 0, 1, 2, 7, 40, 150])).tolist()
        source = documents[rng.integers(len(documents))]
        copied = source[rng.integers(10) : rng.choice([0, 35, 60, 999])]
        documents.append(fresh + copied if rng.random() < 0.5 else copied + fresh)
    return documents


def random_query(rng, documents, alphabet):
    """A piece of the joined documents, which may cross their ends, sometimes with a changed id."""
    joined = [token for ids in documents for token in ids]
    start = rng.integers(len(joined))
    query = joined[start : start + rng.choice([1, 2, 3, 5, 29, 30, 31, 32, 33, 70, 140])]
    if rng.random() < 0.3:
        query[rng.integers(len(query))] = int(rng.choice(alphabet))
    return query
