"""A large corpus from a small one, again and again.

In each copy, words and parts of words are swapped for about as common ones, so no copy is a
near-duplicate, and most rare words are new to a tokenizer's cache.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import zstandard

from eval.common import tokenize_corpus

KEPT, SWAP_WITHIN = 100, 32
OPENING = b'{"text":"'


def write_copies(corpus: str, tokenizer: str, tokens: float, folder: Path) -> list[Path]:
    buffer = tokenize_corpus(corpus, tokenizer)
    whole, pieces = buffer.to_fragments(), buffer.pieces
    ids = whole.tokens
    special = {ord('"'): b'\\"', ord("\\"): b"\\\\"} | {c: b"\\u%04x" % c for c in range(32)}
    spelled = [b"".join(special.get(c, bytes([c])) for c in piece) for piece in pieces]
    spelled[ids[whole.offsets[1] - 1]] = b'"}\n' + OPENING  # the EOS
    letters, edges = np.frombuffer(b"".join(spelled), np.uint8), np.cumsum([0, *map(len, spelled)])
    common = np.argsort(-np.bincount(ids, minlength=len(pieces)))[KEPT : len(np.unique(ids))]
    words = [token for token in common if pieces[token][:1] == b" " and pieces[token][1:].isalpha()]
    parts = [token for token in common if pieces[token].isalpha() and pieces[token].islower()]

    def write(copy: int) -> Path:
        if not (path := folder / f"{copy:05d}.jsonl.zst").exists():
            rng, new = np.random.default_rng(copy), np.arange(len(pieces))
            for own in map(np.array, (words, parts)):
                new[own] = own[
                    np.argsort(np.arange(len(own)) // SWAP_WITHIN + rng.random(len(own)))
                ]
            text = _spelled(ids, edges[new], np.diff(edges)[new], letters)[: -len(OPENING)]
            with zstandard.open(
                part := path.with_name("part" + path.name), "wb", zstandard.ZstdCompressor(1)
            ) as file:
                file.write(OPENING)
                file.write(text.data)
            part.rename(path)
        return path

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(write, range(round(tokens / len(ids)))))


@numba.njit(nogil=True)
def _spelled(ids, starts, sizes, letters):
    size = 0
    for token in ids:
        size += sizes[token]
    text, place = np.empty(size, np.uint8), 0
    for token in ids:
        for letter in range(starts[token], starts[token] + sizes[token]):
            text[place], place = letters[letter], place + 1
    return text
