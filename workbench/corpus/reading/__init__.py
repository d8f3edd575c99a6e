"""Reading people's files: finding them, decoding them, and cutting them into records."""

from workbench.corpus.reading.records import Options, Piece, Reader, Records
from workbench.corpus.reading.sources import find_files, open_reader, read_records, read_text

__all__ = ["Options", "Piece", "Reader", "Records", "find_files", "open_reader", "read_records", "read_text"]
