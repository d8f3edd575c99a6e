"""What the shipped notebooks share: where results go, and the two sources of text that need no download."""

from workbench.notebook.inputs import corpus, folder

__all__ = ["corpus", "folder"]
