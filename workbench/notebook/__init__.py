"""What the shipped notebooks share: where results go, and the two sources of text that need no download."""

from workbench.notebook.examples import gravest_finding, print_neighbors, telling_chunk
from workbench.notebook.inputs import corpus, folder, retro

__all__ = ["corpus", "folder", "gravest_finding", "print_neighbors", "retro", "telling_chunk"]
