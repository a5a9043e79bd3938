"""A corpus as training documents, and held-out documents in four contexts."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import fsspec
import numpy as np
from tokenizers import ByteLevelBPETokenizer

from retrievers import BM25Retriever, Fragments

from .presets import Preset

EOS = 0
# "alone" is the better of the first two: an arm may never have seen a text start at position 0, or
# never one that follows an EOS.
CONTEXTS = ("nothing", "eos", "relative", "stranger", "among strangers")
_MOST_HELD_OUT, _HELD_OUT_SHARE = 800, 0.06
_ENOUGH_LINKS = 0.25  # of those wanted; with fewer linking documents, neighbours stand in
_LIKE_LENGTH = 50  # a stranger is drawn from so many on each side of the relative's length


class Data(NamedTuple):
    tokenizer: Path
    training: list[dict]
    held_out: list[list[int]]
    #: For each name in CONTEXTS, the tokens before each held-out document.
    contexts: dict[str, list[list[int]]]
    by_links: bool


def prepare(corpus: str, preset: Preset, link_field: str, folder: Path) -> Data:
    with fsspec.open(corpus, "rt", compression="infer", encoding="utf-8-sig") as lines:
        parsed = (json.loads(line) for line in lines if line.strip())
        records = list(itertools.islice((r for r in parsed if r["text"]), preset.documents))
    texts, rng = [record["text"][: preset.opening] for record in records], np.random.default_rng(0)
    wanted = min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * len(records)))
    relative_of = _held_out(links := _links(records, link_field), wanted, rng)
    if not (by_links := len(relative_of) >= max(_ENOUGH_LINKS * wanted, 2)):
        search = BM25Retriever().index(Fragments.from_texts(texts))
        nearest = search(np.arange(len(texts)), 1, None)[0]
        relative_of = _held_out([row[row >= 0].tolist() for row in nearest], wanted, rng)
    if len(relative_of) < 2:
        raise SystemExit(f"{corpus}: too few documents have a relative")

    rows = [row for row in range(len(texts)) if row not in relative_of]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [texts[row] for row in rows],
        preset.vocabulary,
        show_progress=False,
        special_tokens=["\0eos"],
    )
    tokenizer.save(str(path := folder / "tokenizer.json"))
    ids = [encoded.ids for encoded in tokenizer.encode_batch(texts)]
    # Four documents fit a chunk, so no context is longer than what any arm could have seen.
    short = [[*tokens[: preset.chunk_size // 4 - 1], EOS] for tokens in ids]

    by_length = sorted(rng.permutation(rows).tolist(), key=lambda row: len(short[row]))
    place_of = {row: place for place, row in enumerate(by_length)}
    contexts = {name: [] for name in CONTEXTS}
    for own, relative in relative_of.items():
        # As long as the relative, so that the two contexts differ in content and not in positions.
        place = place_of[relative]
        alike = by_length[max(place - _LIKE_LENGTH, 0) : place + _LIKE_LENGTH]
        unlinked = [
            row for row in alike if row not in (relative, *links[own]) and own not in links[row]
        ]
        first, second = rng.choice(unlinked, 2, replace=False)
        among = [
            token for row in rng.permutation([relative, first, second]) for token in short[row]
        ]
        for name, tokens in zip(
            CONTEXTS, ([], [EOS], short[relative], short[first], among), strict=True
        ):
            contexts[name].append(tokens)
    training = [{**records[row], "text": None, "input_ids": ids[row]} for row in rows]
    # Without their EOS, which marks where the opening was cut and so follows from its position.
    return Data(path, training, [short[row][:-1] for row in relative_of], contexts, by_links)


def _links(records: list[dict], field: str) -> list[list[int]]:
    row_of = {record["id"]: row for row, record in enumerate(records) if "id" in record}
    return [[row_of[name] for name in r.get(field) or () if name in row_of] for r in records]


def _held_out(candidates: list[list[int]], wanted: int, rng: np.random.Generator) -> dict[int, int]:
    """Documents to hold out, each with a relative that stays in the training data."""
    relative_of, staying = {}, set()
    for row in rng.permutation(len(candidates)).tolist():
        free = [other for other in candidates[row] if other != row and other not in relative_of]
        if free and row not in staying and len(relative_of) < wanted:
            relative_of[row] = free[rng.integers(len(free))]
            staying.add(relative_of[row])
    return relative_of
