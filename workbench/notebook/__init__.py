"""What the shipped notebooks share: where results go, and the two sources of text that need no download."""

from workbench.notebook.examples import print_neighbors, telling_chunk
from workbench.notebook.inputs import corpus, folder

__all__ = ["corpus", "folder", "print_neighbors", "telling_chunk"]
