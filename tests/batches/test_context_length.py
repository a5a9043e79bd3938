"""The report's figures on context length match a slow count over the spans, token by token."""

from collections import Counter

import numpy as np
import pytest
from support import FIXTURES, cli, load

import defrag


def slow_context(spans, attention):
    last = {"chunk": "chunk", "group": "group", "document": "offset"}[attention]
    lengths = Counter()
    for span in spans:
        lengths[span["chunk"], span[last]] += span["length"]
    in_view = np.concatenate([np.arange(1, n + 1) for n in lengths.values()])
    own_span = np.repeat(list(lengths.values()), list(lengths.values()))
    shares = {str(n): pytest.approx((in_view > n).mean()) for n in (2048, 8192)}
    return np.quantile(own_span, 0.5, method="inverted_cdf"), shares


def test_context_is_reported_by_attention_mode_and_source_with_a_note_if_short(
    pack, records, tmp_path
):
    books = pack([f"{i} " * 9000 for i in range(20)], 16_384, strategy="best-fit")
    notes = pack(records, 16_384, strategy="best-fit")
    blend = defrag.shuffle([books, notes], tmp_path / "blend", shard_chunks=7)
    for folder, rows in ((books, 3), (pack(records, 16_384), 3), (blend, 9)):
        contexts = folder.report()["context"]
        assert len(contexts) == rows
        for found in contexts:
            spans = [s for s in load(folder.path)[1] if found["source"] in (None, s.get("source"))]
            expected = slow_context(spans, found["attention"])
            assert (found["median_span"], found["seeing_more_than"]) == expected
    assert not any("short" in note for note in books.report()["notes"])
    assert "contexts are short: with group attention" in notes.report()["notes"][-1]
    printed = cli("report", blend.path).stdout
    assert "contexts are short in source 1" in printed and "group, source 0" in printed
    assert "context over 8k" in printed and "32k" not in printed
    assert "short in source 0" not in printed


def test_a_folder_of_the_first_release_reports_context_and_blends_with_a_new_one(pack, tmp_path):
    old = defrag.PackedFolder(FIXTURES / "format-1")
    found = old.report()["context"][-1]
    assert found["median_span"] == slow_context(load(old.path)[1], found["attention"])[0]
    new = pack(["a text"] * 30, old.chunk_size)
    for name, folders in (("a", [old, new]), ("b", [new, old])):
        blend = defrag.shuffle(folders, tmp_path / name, shard_chunks=2)
        assert defrag.verify(blend) and all(span["border"] >= 0 for span in load(blend.path)[1])
        assert "Group 0" in cli("show", blend.path, "--random", 99).stdout
