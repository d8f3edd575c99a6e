"""What the shipped notebooks share: where results go, and the two sources of text that need no download."""

from workbench.notebook.examples import gravest_finding, print_neighbors, telling_chunk
from workbench.notebook.inputs import corpus, folder, retro
from workbench.notebook.sweeps import plot_sweep, sweep

__all__ = ["corpus", "folder", "gravest_finding", "plot_sweep", "print_neighbors", "retro", "sweep", "telling_chunk"]
