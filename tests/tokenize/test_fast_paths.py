"""Each fast path must agree with its slow one: gigatoken with `tokenizers`, Arrow with Python's JSON."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support import GPT2, SMOL, write
from tokenizers import AddedToken
from tokenizers import Tokenizer as Reference

from defrag import DefragError
from defrag.read.files import InputFile
from defrag.read.json_files import JsonLines
from defrag.read.records import JsonColumns, read_by_columns
from defrag.tokenize import fast
from defrag.tokenize.backends import load_reference_backend, reference_is_fast
from defrag.tokenize.tokenizer import Tokenizer
from eval.differential import (
    find_mismatches,
    make_mixtures,
    make_runs,
    make_variant,
    put_in_contexts,
)


def definition_of(name):
    return Path(hf_hub_download(name, "tokenizer.json")).read_text("utf-8")


@pytest.mark.full
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_fast_back_end_gives_odd_texts_the_reference_ids(name):
    tokenizer = Tokenizer(name, definition_of(name))
    texts = [
        *make_mixtures(list(tokenizer.vocabulary.added), random.Random(0), 1500),
        *make_runs([2, 65]),
    ]
    texts += put_in_contexts(
        [*range(0x300), *range(0x300, 0x20000, 199), 0x1D2C1, 0x10D4A, 0x323B0]
    )
    assert find_mismatches(tokenizer, texts, special_as_text=True) == []
    assert find_mismatches(tokenizer, texts[:1500], special_as_text=False) == []


@pytest.mark.full
def test_odd_tokenizers_get_the_reference_ids_or_fall_back():
    found = []
    for rng in map(random.Random, range(6)):
        tokenizer = Tokenizer("odd", make_variant(definition_of(SMOL), rng))
        texts = list(make_mixtures(list(tokenizer.vocabulary.added)[-4:], rng, 500))
        found.append(find_mismatches(tokenizer, texts, special_as_text=rng.random() < 0.5))
    assert not any(found) and [] in found and None in found


@pytest.mark.full
def test_overlapping_added_tokens_are_right_and_a_repeated_merge_falls_back():
    reference = Reference.from_str(definition_of(GPT2))
    reference.add_tokens(["foobar", AddedToken("bar", normalized=False)])
    spec = json.loads(reference.to_str())
    assert (
        find_mismatches(
            Tokenizer("overlap", json.dumps(spec)), ["plain", "a foobar"], special_as_text=True
        )
        == []
    )
    spec["model"]["merges"].append(spec["model"]["merges"][3000])
    assert find_mismatches(Tokenizer("repeat", json.dumps(spec)), [], special_as_text=True) is None


@pytest.mark.full
def test_the_cache_of_words_is_dropped_when_memory_grows(monkeypatch):
    tokenizer = Tokenizer(GPT2, definition_of(GPT2))
    before = tokenizer.encode(["some words"])
    (instance,) = tokenizer.fast_backend(special_as_text=True)._idle_instances
    loaded = instance.tokenizer
    for name, value in {
        "_MIN_BYTES_PER_LOAD": 1000,
        "_MAX_GROWTH_PER_INSTANCE": -(1 << 40),
        "_MEMORY_PER_WORKER": 0,
    }.items():
        monkeypatch.setattr(fast, name, value)
    tokenizer.encode(["word " * 300])
    assert all(map(np.array_equal, tokenizer.encode(["some words"]), before))
    assert instance.tokenizer is not loaded


USUAL = b'{"id": 7, "text": "2020-01-01 caf\\u00e9 \\"q\\"\\n\\ud83c\\udf0a", "m": {"s": 0.5, "l": ["a"]}}'
ODD_VALUES = [
    b"null", b'""', b"-0", b"1.0", b"1e2", b"true", b"18446744073709551616", b"9" * 5000, b"01", b"NaN",
    b"Inf", b"-Infinity", b"-NaN", b"1e999", b'"\\ud83d"', b'"\\udc00"', b'"\\u0000"', b'"\xff"',
    b'"\xed\xa0\x80"', b'"\t"', b'"\\x"', b'"7"', b"[" * 2000 + b"]" * 2000, b"{}", b"[1,]",
]  # fmt: skip
ODD_LINES = [
    *(form % value for value in ODD_VALUES for form in (
        b'{"id": %s, "text": "a"}', b'{"id": 1, "text": %s}', b'{"id": 1, "text": "a", "m": {"s": %s}}',
        b'{"id": 1, "text": "a", "m": {"l": [%s]}}',
    )),
    b"", b"   ", b"{}", b"null", USUAL + b"\r", USUAL + USUAL, USUAL + b"\0}", USUAL + b"\r" + USUAL,
    b"\xef\xbb\xbf" + USUAL, b'{"id": 1,\n"text": "a"}', b'{"id": 1, "text": "a", "text": "b"}',
    b'{"id": 1, "TEXT": "a"}', b'{"id": 1, "t\\u0065xt": "a"}', b'{"id": 1, "text": "a",}',
    b'{"id": 1, "text": "a", "text\\u0000": "b"}', b'{"id": 1, "text": null, "text": "b"}',
]  # fmt: skip


@pytest.mark.parametrize("place", [0, 20, 21])
def test_json_read_by_arrow_equals_json_read_by_python(tmp_path, place):
    def seen(rows):
        fields = [rows.column(name) for name in ("text", "id", "m.s")]
        return repr(
            [rows.find_present_fields(["text", "id", "m"]), fields, [*rows.lines], rows.line_count]
        )

    taken = 0
    for line in ODD_LINES:
        lines = [*[USUAL] * place, line, *[USUAL] * (21 - place)]
        (read,) = JsonLines(
            InputFile.local(str(write(tmp_path / "c.jsonl", b"\n".join(lines))))
        ).blocks()
        rows = read_by_columns(read, 1 << 20)
        taken += isinstance(rows.records, JsonColumns)
        assert seen(rows) == seen(read()), line[:80]
        assert not isinstance(rows.records, JsonColumns) or {*map(type, rows.records)} == {dict}, (
            line
        )
    assert taken > 10


@pytest.mark.parametrize("name", ["c.jsonl", "c.txt"])
def test_a_document_too_long_for_the_memory_is_refused(pack, tmp_path, name):
    text = "word " * (8 << 20)
    path = write(tmp_path / name, text if name == "c.txt" else json.dumps({"text": text}))
    with pytest.raises(DefragError, match=r"40 MB is more than --memory has room for \(38 MB\)"):
        pack(path, memory="512MB", on_error="skip")


@pytest.mark.skipif(not reference_is_fast(), reason="before 1.0 it reads the variable itself")
def test_the_reference_back_end_uses_only_the_workers_threads(monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")
    load_reference_backend(
        json.dumps({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}),
        special_as_text=False,
    )
    assert tokenizers.get_max_threads() == 1
