"""What each database document contributes: how much the loss rises without it and its near copies."""

from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from workbench import launch
from workbench.corpus.duplicates import copy_pairs
from workbench.database import ChunkDatabase
from workbench.inference.exclusion import Document
from workbench.inference.scoring import Experiment

_COLUMNS = {"dataset": str, "document": int, "title": str, "copies": int, "reads": int, "gain": float, "group": object}


def _copy_groups(database: ChunkDatabase, read: set[Document]) -> dict[Document, tuple[Document, ...]]:
    """For each document that was read, the documents of the database that near copying connects it with."""
    stored = database.train.documents()
    asked = [each.only(sorted(number for at, number in read if at == dataset)) for dataset, each in enumerate(stored)]
    pairs = np.vstack([copy_pairs(stored, asked), np.tile(np.array(sorted(read), np.int64).reshape(-1, 2), 2)])
    documents, nodes = np.unique(pairs.reshape(-1, 2), axis=0, return_inverse=True)
    graph = coo_array((np.ones(len(pairs)), tuple(nodes.reshape(-1, 2).T)), shape=(len(documents),) * 2)
    members = defaultdict(list)
    for label, (dataset, number) in zip(
        connected_components(graph, directed=False)[1], documents.tolist(), strict=True
    ):
        members[label].append((dataset, number))
    return {document: tuple(group) for group in members.values() for document in group}


def attribute(experiment: Experiment, database: ChunkDatabase, numbers: np.ndarray, allow_seen: bool) -> pd.DataFrame:
    """Each sample is scored again once for each group of copies that it read."""
    experiment.report_seen(numbers, allow_seen)
    reads = {number: experiment.documents_read(number, allow_seen) for number in numbers.tolist()}
    groups = _copy_groups(database, {document for read in reads.values() for document in read})
    gains: dict[tuple[Document, ...], float] = defaultdict(float)
    counts: dict[tuple[Document, ...], int] = defaultdict(int)
    with launch.progress(len(numbers), "Attributing", "sample") as bar:
        for number, read in reads.items():
            removed = sorted({groups[document] for document in read})
            for group, rise in zip(removed, experiment.rises(number, removed, allow_seen), strict=True):
                gains[group] += rise
                counts[group] += sum(read.get(document, 0) for document in group)
            bar.update()
    names, rows = database.train.datasets, []
    for group in sorted(gains):
        (dataset, document), listed = group[0], [(names[at], number) for at, number in group]
        title = database.train.title(dataset, document)
        rows.append((names[dataset], document, title, len(group) - 1, counts[group], gains[group], listed))
    table = pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)
    return table.sort_values("gain", ascending=False, kind="stable", ignore_index=True)
