"""Text to token memmaps; splits, blends, and the samples cut from them."""

from workbench.corpus.blend import Blend, as_blend
from workbench.corpus.corpus import Corpus
from workbench.corpus.ict import ICTBlocks
from workbench.corpus.tokenizer import Tokenizer

__all__ = ["Blend", "Corpus", "ICTBlocks", "Tokenizer", "as_blend"]
