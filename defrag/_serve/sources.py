"""Which of a blend's folders a chunk came from."""

from .._folder.chunks import Chunks


def source_of(chunks: Chunks, row: int) -> int:
    """-1 for a chunk of padding, and for one in which a repack has mixed several sources."""
    own = set(chunks.column("source")[chunks.starts[row] : chunks.starts[row + 1]].tolist())
    return own.pop() if len(own) == 1 else -1
