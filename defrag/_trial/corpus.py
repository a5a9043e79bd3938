"""The trial's own small corpus: a part of the user's, in a vocabulary that a small model can afford."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tokenizers import ByteLevelBPETokenizer

from .._documents.buffer import Buffer
from .._documents.ties import TIE_OPTIONS
from .._options.settings import Settings
from .._plan.packer import Packer
from .._support.arrays import Array, offsets_of, rows_by_value
from .._tokenize.vocabulary import Vocabulary

_LEARNED = _BATCH = 1 << 24  # tokens of the pool


def in_related_order(pool: Buffer, settings: Settings, scale: float, threads: int) -> Array:
    """The rows, by shuffled related chunks: in a plain sample, few would still have their relatives."""
    ties = {name: settings.options.get(name) for name in TIE_OPTIONS}
    plan = Packer(Settings.of(int(settings.chunk_size * scale), ties)).plan_all(pool, threads)
    return np.asarray(plan["doc"][plan["start"] + plan["length"] == plan["doc_length"]])


def openings(buffer: Buffer, longest: float) -> Buffer:
    return replace(buffer, lengths=buffer.lengths.clip(max=int(longest)), targets=None)


def first(buffer: Buffer, tokens: float) -> Buffer:
    """The documents that start within so many tokens."""
    return buffer.take(np.flatnonzero(offsets_of(buffer.lengths)[:-1] < tokens))


def retokenized(training: Buffer, held: Buffer, vocabulary: int) -> Iterator[Buffer]:
    """Both, with a BPE of that size, which is learned from the first. Its last id is EOS."""
    tokenizer, texts = ByteLevelBPETokenizer(), _texts(first(training, _LEARNED))
    tokenizer.train_from_iterator(texts, vocabulary - 1, show_progress=False)
    pieces = Vocabulary.parse(tokenizer.to_str()).pieces
    pieces += (b"",) * (vocabulary - len(pieces))
    for buffer in (training, held):
        documents = []
        for _, rows in rows_by_value(offsets_of(buffer.lengths)[:-1] // _BATCH):
            encoded = tokenizer.encode_batch(_texts(buffer.take(rows)))
            documents += [np.array([*own.ids, vocabulary - 1], np.uint16) for own in encoded]
        lengths = np.array(list(map(len, documents)))
        places = {"array_of": 0 * lengths, "starts": offsets_of(lengths)[:-1], "lengths": lengths}
        yield replace(buffer, arrays=[np.concatenate(documents)], pieces=pieces, **places)


def _texts(buffer: Buffer) -> list[str]:
    return list(map(buffer.whole().text, range(len(buffer))))
