"""The sizes of a trial."""

from typing import NamedTuple


class Preset(NamedTuple):
    #: The first so many documents, and of each the first so many characters.
    documents: int
    opening: int
    vocabulary: int
    chunk_size: int
    layers: int
    width: int
    heads: int
    chunks_a_step: int
    learning_rate: float


PRESETS = {
    "small": Preset(30_000, 450, 4096, 512, 2, 64, 2, 2, 0.006),
    "large": Preset(30_000, 2000, 8192, 2048, 6, 384, 6, 4, 0.002),
}
