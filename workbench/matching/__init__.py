"""Exact matches in tokenized text, by a suffix array: counting, finding, tracing and contamination."""

from workbench.matching.suffixes import SuffixIndex
from workbench.matching.tracing import Trace

__all__ = ["SuffixIndex", "Trace"]
