"""The dry run agrees with `pack` exactly if it reads everything, and closely if it reads a sample.

Set DRY_RUNS=500 to compare the two on more drawn commands.
"""

import gzip
import os
import random
from collections import Counter
from pathlib import Path

import pytest
from support import jsonl, topical, write

import defrag
from defrag.read import json_files, sampling, sources

OPTIONS = {"tokenizer": "bytes", "chunk_size": 256, "strategy": "best-fit", "workers": 1}
RECORDS = [
    record | {"lang": "aab"[number % 3], "score": number % 5, "repo": number // 4}
    for number, record in enumerate(topical(2400, words=(3, 40)))
]
INPUTS = [["data"], ["data/web", "data/books.jsonl"], ["packed"], ["packed", "data"]]
#: A command draws some of these groups, and one choice from each. Several choices are mistakes.
RULES = [
    [{"limit": 25}, {"limit": 70}],
    [{"where": "score >= 2"}, {"where": "lang = 'a'"}, {"where": "scoer > 1"}],
    [{"min_tokens": 100}, {"max_tokens": 150}, {"min_tokens": 999}],
    [{"validation": "30%"}, {"validation": "20%", "validation_by": "lang"}],
    [{"dedupe": "exact"}, {"dedupe": "near"}],
    [{"decontaminate": "items.jsonl"}],
    [{"keep_together": "repo", "strategy": "related"}],
    [
        {"budget": 2000},
        {"budget": 20_000},
        {"budget": 20_000, "max_repeats": 9},
        {"mix": "lang", "share": {"a": 0.5, "b": 0.5}, "max_repeats": 2},
        {"mix": "lang", "share": {"a@150": 1}},
        {"mix": "input", "share": {"books": 0.3, "*": 0.7}, "budget": 3000},
    ],
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Return a folder with small files that are bundled, a packed folder and an evaluation set."""
    folder = tmp_path_factory.mktemp("project")
    copies = [record | {"id": f"copy-{record['id']}"} for record in RECORDS[:60:6]]
    write(folder / "data/books.jsonl", jsonl(RECORDS[:40]))
    write(folder / "data/web/0.jsonl", jsonl(RECORDS[40:80]))
    write(folder / "data/web/1.jsonl", jsonl([*copies, RECORDS[80] | {"text": ""}]))
    write(folder / "items.jsonl", jsonl({"question": record["text"]} for record in RECORDS[:50:9]))
    kept = ["lang", "score", "repo"]
    defrag.pack(RECORDS[20:60], folder / "packed", keep_field=kept, validation="20%", **OPTIONS)
    return folder


def compare_with_pack(inputs, output, **options):
    """Check that the dry run and `pack` give the same figures or error. Return the error, if any."""
    options = OPTIONS | options
    try:
        estimated = defrag.estimate(inputs, output, **options)
    except defrag.DefragError as error:
        with pytest.raises(defrag.DefragError) as refusal:
            defrag.pack(inputs, output, **options)
        assert str(refusal.value) == str(error)
        return str(error)

    report = defrag.pack(inputs, output, **options).report()
    ledger = report["ledger"]
    held_out = report["validation"] or {"documents": 0, "tokens": 0}
    assert estimated["tokens"] == ledger["tokens_placed"]
    assert estimated["validation_tokens"] == held_out["tokens"]
    assert estimated["shares"] == {one["value"]: one["available"] for one in report["mix"] or ()}
    assert estimated["notes"] == []
    by_input = estimated["inputs"]
    assert {one["sampled"] for one in by_input} == {1}
    assert sum(one["records"] for one in by_input) == ledger["records"] + held_out["documents"]
    left_out = sum((Counter(one["left_out"]) for one in by_input), Counter())
    never_tokenized = left_out.pop("filtered out", 0)
    assert left_out == ledger["tokens_left_out"]
    tokens_in = ledger["tokens_in"] + held_out["tokens"] + never_tokenized
    assert sum(one["tokens"] for one in by_input) == tokens_in
    return None


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRY_RUNS", "12"))))
def test_drawn_commands_give_the_figures_or_the_error_of_pack(project, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(project)
    rng = random.Random(seed)
    options = {"seed": seed}
    for choices in rng.sample(RULES, rng.randint(1, 4)):
        options |= rng.choice(choices)
    compare_with_pack(list(map(Path, rng.choice(INPUTS))), tmp_path / "out", **options)


def test_tokens_that_are_never_stored_count_for_their_own_input(tmp_path):
    examples = [{"prompt": "p" * 99, "completion": "c" * size, "ok": True} for size in (50, 200)]
    rejected = [{"prompt": "p", "completion": "c" * 998, "ok": False}, {"text": 5, "ok": False}]
    inputs = [
        write(tmp_path / "short.jsonl", jsonl(examples[:1])),
        write(tmp_path / "long.jsonl", jsonl(examples + rejected)),
    ]
    for too_long, lost in (("skip", {"too long": 300}), ("truncate", {"truncated": 44})):
        options = {"where": "ok", "too_long": too_long}
        short, long = defrag.estimate(inputs, **OPTIONS, **options)["inputs"]
        assert short["left_out"] == {}
        assert long["left_out"] == {"filtered out": 1000, **lost}
        assert compare_with_pack(inputs, tmp_path / too_long, **options) is None


def test_an_output_is_checked_and_never_written(tmp_path):
    output = tmp_path / "out"
    defrag.pack(RECORDS[:40], output, validation="30%", **OPTIONS)

    def list_files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    before = list_files()
    assert defrag.estimate(RECORDS[:40], output, overwrite=True, validation="30%", **OPTIONS)
    assert defrag.estimate(RECORDS[:40], tmp_path / "new", **OPTIONS)
    assert list_files() == before
    assert "pass --overwrite" in compare_with_pack(RECORDS[:40], output)
    assert "lists as held out" in compare_with_pack(RECORDS[:40], output, overwrite=True)
    assert "is not a folder" in compare_with_pack(RECORDS[:40], output / "manifest.json")
    assert "--work has no effect" in compare_with_pack(RECORDS[:40], tmp_path / "new", work="w")


@pytest.fixture
def small_blocks(monkeypatch, tmp_path):
    """Make blocks so small that the dry run reads a fraction of `RECORDS`."""
    monkeypatch.setattr(json_files, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(sampling, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(sampling, "MIN_FILE_COST_BYTES", 1)
    monkeypatch.setattr(sources, "SMALL_FILE_BYTES", 4096)
    monkeypatch.chdir(tmp_path)


def count_tokens(records):
    return sum(len(record["text"]) + 1 for record in records)


@pytest.mark.parametrize(("file_count", "is_each_an_input"), [(1, False), (200, False), (40, True)])
def test_a_sample_is_scaled_to_the_whole_input(small_blocks, file_count, is_each_an_input):
    size = len(RECORDS) // file_count
    files = [
        write(Path(f"data/{start}.jsonl"), jsonl(RECORDS[start : start + size]))
        for start in range(0, len(RECORDS), size)
    ]
    estimated = defrag.estimate(files if is_each_an_input else "data", where="score > 0", **OPTIONS)
    passing = count_tokens(record for record in RECORDS if record["score"] > 0)
    assert estimated["tokens"] == pytest.approx(passing, rel=0.15)
    assert sum(one["records"] for one in estimated["inputs"]) == pytest.approx(2400, rel=0.1)
    assert all(one["sampled"] < 0.6 for one in estimated["inputs"])


def test_a_compressed_file_is_sampled_as_a_stream(small_blocks, monkeypatch):
    for module in (json_files, sampling):  # A block must be larger than the decoder's read-ahead.
        monkeypatch.setattr(module, "BLOCK_BYTES", 1 << 19)
    write(Path("a.jsonl.gz"), gzip.compress(jsonl(RECORDS).encode() * 20, compresslevel=0))
    estimated = defrag.estimate("a.jsonl.gz", **OPTIONS)
    assert estimated["inputs"][0]["sampled"] < 0.6
    assert estimated["tokens"] == pytest.approx(20 * count_tokens(RECORDS), rel=0.1)


def test_a_budget_and_a_limit_are_scaled_with_the_sample(small_blocks):
    write(Path("data/web/0.jsonl"), jsonl(RECORDS[60:]))
    write(Path("data/books/0.jsonl"), jsonl(RECORDS[:60]))
    mix = {"mix": "input", "share": {"web": 0.95, "books": 0.05}}
    for budget in (20, 150_000):
        estimated = defrag.estimate("data", budget=budget, **mix, **OPTIONS)
        assert estimated["tokens"] == budget and estimated["notes"] == []
        assert estimated["shares"]["books"] == count_tokens(RECORDS[:60])
        assert estimated["shares"]["web"] == pytest.approx(count_tokens(RECORDS[60:]), rel=0.1)
        (data,) = estimated["inputs"]
        assert data["tokens"] - data["left_out"]["not drawn"] == pytest.approx(budget, abs=3000)
    (data,) = defrag.estimate("data", limit=1200, **OPTIONS)["inputs"]
    assert data["sampled"] < 0.5 and data["records"] == pytest.approx(1200, rel=0.1)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"where": "rare = 1", "dedupe": "exact", "validation": "9%"}, "in the field 'rare'"),
        ({"mix": "lang", "share": {"a": 0.5, "rare": 0.5}}, "--share rare has no tokens"),
        ({"budget": "1M"}, "1,000,000 are needed"),
    ],
)
def test_what_a_sample_lacks_is_a_note(small_blocks, options, note):
    write(Path("a.jsonl"), jsonl([*RECORDS, {"text": "The last one.", "rare": 1, "lang": "rare"}]))
    assert note in defrag.estimate("a.jsonl", **OPTIONS, **options)["notes"][0]


def test_a_fault_that_no_further_record_could_mend_is_an_error_in_a_sample_too(small_blocks):
    splits = ["train", "test"] * 1200
    records = [record | {"split": split} for record, split in zip(RECORDS, splits, strict=True)]
    write(Path("a.jsonl"), jsonl(records))
    with pytest.raises(defrag.DefragError, match="could be packed with training data"):
        defrag.estimate("a.jsonl", **OPTIONS)
    with pytest.raises(defrag.DefragError, match="--share b names no input"):
        defrag.estimate("a.jsonl", mix="input", share="b=1", **OPTIONS)
