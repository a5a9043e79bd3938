"""This module makes a large corpus from many altered copies of a small one.

In each copy, words and parts of words are swapped for about equally common ones. So no copy is a
near-duplicate of another, and most rare words are new to a tokenizer's cache.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import zstandard

from eval.common import tokenize_corpus

#: So many of the commonest tokens are never swapped.
UNSWAPPED_TOKENS = 100
#: In order of frequency, tokens are swapped within bands of this many.
BAND_SIZE = 32
RECORD_START = b'{"text":"'
RECORD_END = b'"}\n'

JSON_ESCAPES = {byte: b"\\u%04x" % byte for byte in range(32)}
JSON_ESCAPES[ord('"')] = b'\\"'
JSON_ESCAPES[ord("\\")] = b"\\\\"


def write_copies(corpus: str, tokenizer: str, tokens: float, folder: Path) -> list[Path]:
    """Write copies with about `tokens` tokens in all, as zstd JSONL. Existing copies are reused."""
    documents = tokenize_corpus(corpus, tokenizer).to_fragments()
    pieces = documents.pieces
    assert pieces is not None
    token_ids = documents.tokens
    swappable = find_swappable_tokens(token_ids, pieces)

    # With escaped spellings, and an EOS that starts the next record, decoding gives JSONL directly.
    spellings = [escape_for_json(piece) for piece in pieces]
    eos_id = token_ids[documents.offsets[1] - 1]
    spellings[eos_id] = RECORD_END + RECORD_START
    spelling_bytes = np.frombuffer(b"".join(spellings), np.uint8)
    sizes = np.array([len(spelling) for spelling in spellings])
    starts = np.cumsum(sizes) - sizes

    def write_copy(number: int) -> Path:
        path = folder / f"{number:05d}.jsonl.zst"
        if path.exists():
            return path
        substitutes = draw_substitutes(swappable, len(pieces), seed=number)
        text = decode(token_ids, starts[substitutes], sizes[substitutes], spelling_bytes)
        partial_path = path.with_name(f"part{path.name}")
        with zstandard.open(partial_path, "wb", zstandard.ZstdCompressor(level=1)) as file:
            file.write(RECORD_START)
            file.write(text[: -len(RECORD_START)].data)
        partial_path.rename(path)
        return path

    folder.mkdir(parents=True, exist_ok=True)
    copy_count = max(round(tokens / len(token_ids)), 1)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(write_copy, range(copy_count)))


def escape_for_json(piece: bytes) -> bytes:
    return b"".join(JSON_ESCAPES.get(byte, bytes([byte])) for byte in piece)


def find_swappable_tokens(token_ids: np.ndarray, pieces: Sequence[bytes]) -> list[np.ndarray]:
    """Return the tokens that start a word, and those that continue one, each commonest first."""
    counts = np.bincount(token_ids, minlength=len(pieces))
    by_frequency = np.argsort(-counts)[UNSWAPPED_TOKENS : np.count_nonzero(counts)]
    word_starts = []
    word_parts = []
    for token in by_frequency:
        piece = pieces[token]
        if piece.startswith(b" ") and piece[1:].isalpha():
            word_starts.append(token)
        elif piece.isalpha() and piece.islower():
            word_parts.append(token)
    return [np.array(word_starts, np.int64), np.array(word_parts, np.int64)]


def draw_substitutes(swappable: list[np.ndarray], vocabulary_size: int, seed: int) -> np.ndarray:
    """Return the token that replaces each token of the vocabulary in one copy."""
    rng = np.random.default_rng(seed)
    substitutes = np.arange(vocabulary_size)
    for tokens in swappable:
        bands = np.arange(len(tokens)) // BAND_SIZE
        shuffled_within_bands = np.argsort(bands + rng.random(len(tokens)))
        substitutes[tokens] = tokens[shuffled_within_bands]
    return substitutes


@numba.njit(nogil=True)
def decode(
    token_ids: np.ndarray, starts: np.ndarray, sizes: np.ndarray, spelling_bytes: np.ndarray
) -> np.ndarray:
    """Join the tokens' spellings. Token t is spelled `spelling_bytes[starts[t]:][:sizes[t]]`."""
    total_size = 0
    for token in token_ids:
        total_size += sizes[token]
    text = np.empty(total_size, np.uint8)
    position = 0
    for token in token_ids:
        for source in range(starts[token], starts[token] + sizes[token]):
            text[position] = spelling_bytes[source]
            position += 1
    return text
