"""Filters, deduplication and mixes select what was asked for, and account for all the rest."""

import csv
import json
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from multiprocessing import get_context

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, data_files, jsonl, load, members, topical, write

import defrag
from defrag.read import json_files as lines

ROWS = [
    r
    | {
        "lang": ["en", "de", "fr"][i % 3],
        "meta": {"score": i % 7 / 2},
        "ok": i % 2 == 0,
        "repo": i // 5,
    }
    for i, r in enumerate(topical(900, words=(5, 60)))
]
SIZES = {row["id"]: len(row["text"]) + 1 for row in ROWS}
MIX = {"mix": "lang", "share": {"en": 0.5, "de": 0.3, "fr": 0.2}}


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 40_000)
    return write(tmp_path / "a.jsonl", jsonl(ROWS))


def placed(folder):
    return Counter(span["id"] for span in load(folder)[1] if span["start"] == 0)


def gone(folder):
    return {row["id"]: row for row in pq.read_table(f"{folder.path}/left-out.parquet").to_pylist()}


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "packed"])
def test_a_filter_keeps_the_same_records_in_every_format(pack, tmp_path, corpus, form):
    path = tmp_path / f"a.{form}"
    if form == "csv":
        with path.open("w", newline="") as file:
            flat = [[r["id"], r["text"], r["lang"], r["meta"]["score"], r["ok"]] for r in ROWS]
            csv.writer(file).writerows([["id", "text", "lang", "meta.score", "ok"], *flat])
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), path)
    elif form == "packed":
        path = pack(corpus, keep_field=["lang", "meta", "ok"]).path
    folder = pack(
        path, where="LANG in ('en', 'de') AND meta.score >= 1.5 AND NOT ok", min_tokens=100
    )
    passing = [
        r["id"] for r in ROWS if r["lang"] != "fr" and r["meta"]["score"] >= 1.5 and not r["ok"]
    ]
    short = [name for name in passing if SIZES[name] < 100]
    assert placed(folder.path).keys() == {*passing} - {*short}
    ledger = folder.report()["ledger"]
    assert ledger["records_left_out"] == {
        "filtered out": 900 - len(passing),
        "too short": len(short),
    }
    assert ledger["tokens_left_out"] == {"too short": sum(map(SIZES.get, short))}
    assert ledger["empty_documents"] == 0 and defrag.verify(folder, path)


def test_a_missing_value_has_its_own_drop_reason_and_a_filtered_record_is_not_read(pack):
    rows = [
        {"id": 0, "text": "a", "n": 3},
        {"id": 1, "text": 5, "n": "2.6"},
        {"id": 2, "text": "c"},
    ]
    rows += [{"id": 3, "text": "d", "n": float("nan")}, {"id": 4, "text": "e", "n": "3.5"}]
    reasons = {name: row["reason"] for name, row in gone(pack(rows, where="n >= 3")).items()}
    assert reasons == {"1": "filtered out", **dict.fromkeys("23", "no value to filter by")}


def test_a_filter_hides_no_unreadable_line(pack, tmp_path):
    with pytest.raises(defrag.DefragError, match="line 2"):
        pack(write(tmp_path / "a.jsonl", '{"text": "a", "n": 1}\n{"text\n'), where="n = 1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"where": "langauge = 'en'"},
            r"field 'langauge'\. .* found are: id, topic, text, lang, meta.score",
        ),
        ({"where": "user = 'en' OR ok"}, "field 'user'"),
        ({"where": "lang = 'xx'"}, "no document passes --where"),
        ({"where": "lang > 3"}, "line 1: --where needs a number in the field 'lang', not 'en'"),
        ({"where": "length(lang)"}, "true or false"),
        ({"where": "ok; select 1"}, "--where cannot be parsed .*syntax error"),
        ({"where": "ok AND random() < 0.5"}, "cannot use random"),
        ({"where": "repo > avg(repo)"}, "cannot use avg"),
        ({"where": "lang IN (FROM 'a.csv')"}, "cannot use subquery"),
        ({"min_tokens": "1.5"}, "a count such as"),
        ({"min_tokens": "1M"}, r"no document is left\. .* reasons: 900 too short"),
        ({"mix": "lang"}, "needs a --share"),
        ({"share": "en=1"}, "needs --mix"),
        ({"mix": "lang", "share": ["en=0.5", "de=0.3"]}, "add up to 0.8"),
        (
            {"mix": "lang", "share": ["en=50%", "xx=50%"]},
            r"xx has no tokens\. The field lang has values such as de, en, fr",
        ),
        ({"mix": "lamg", "share": "en=1"}, "no record has a value in the field 'lamg'"),
        (
            {**MIX, "budget": "200k"},
            r"en has 6\d,\d+ tokens, but 100,000 are needed.*--max-repeats 2",
        ),
        ({"max_repeats": 2}, "needs --budget"),
    ],
)
def test_invalid_selection_options_are_refused(pack, corpus, options, message):
    with pytest.raises(defrag.DefragError, match=message):
        pack(corpus, **options)


def by_language(folder):
    found = Counter()
    for name, times in placed(folder.path).items():
        found[ROWS[int(name[1:])]["lang"]] += times * SIZES[name]
    return found


def test_a_mix_is_by_tokens_and_a_larger_budget_keeps_a_smaller_ones_documents(pack, corpus):
    small, large, most = (
        pack(corpus, 2048, budget=budget, **MIX) for budget in ("40k", 80_000, None)
    )
    for folder, budget in ((small, 40_000), (large, 80_000), (most, 2 * by_language(most)["en"])):
        wanted = {value: share * budget for value, share in MIX["share"].items()}
        assert by_language(folder) == pytest.approx(wanted, abs=max(SIZES.values()) / 2 + 1)
        assert {s["value"]: s["tokens"] for s in folder.report()["mix"]} == by_language(folder)
        assert defrag.verify(folder, corpus) and len(placed(folder.path)) + len(gone(folder)) == 900
    assert placed(small.path).keys() < placed(large.path).keys() < placed(most.path).keys()
    assert not any(ROWS[int(name[1:])]["lang"] == "en" for name in gone(most))
    assert placed(pack(corpus, budget="40k", seed=1, **MIX).path) != placed(small.path)


@pytest.mark.parametrize(
    "options", [{}, {"strategy": "random"}, {"exact": True, "drop_last": True}], ids=str
)
def test_repeats_never_share_a_chunk_and_a_repack_can_take_each_document_once(
    pack, tmp_path, corpus, options
):
    folder = pack(corpus, 512, budget="300k", max_repeats=3, **MIX, **options)
    assert by_language(folder)["en"] == pytest.approx(150_000, abs=1500)
    assert max(placed(folder.path).values()) == 3 and defrag.verify(folder, corpus)
    assert all(len(docs) == len(set(docs)) for docs in members(folder.path))
    again = pack(folder.path, on_error="skip", max_repeats=1)
    assert set(placed(again.path).values()) == {1} and len(placed(again.path)) > 890
    thrice = placed(folder.path).most_common(1)[0][0]
    assert (
        defrag.remove(folder, less := tmp_path / "less", ids=thrice)["tokens"] == 3 * SIZES[thrice]
    )
    assert defrag.verify(less, corpus) and defrag.verify(
        defrag.shuffle([less], tmp_path / "s"), corpus
    )


def test_a_keep_together_set_is_sampled_and_measured_as_a_whole(pack, corpus):
    folder = pack(corpus, 4096, keep_together="repo", budget="60k", share=["*@1k=0.6", "*=0.4"])
    sets = Counter(ROWS[int(name[1:])]["repo"] for name in placed(folder.path))
    lengths = [sum(SIZES[f"d{5 * repo + i}"] for i in range(5)) for repo in sets]
    assert set(sets.values()) == {5}
    assert sum(n for n in lengths if n >= 1000) == pytest.approx(36_000, abs=800)


def test_shares_can_name_inputs_folders_and_partitions(pack, tmp_path):
    for name, part in (
        ("web/lang=de", ROWS[:300]),
        ("web/lang=en", ROWS[300:600]),
        ("books", ROWS[600:]),
    ):
        (tmp_path / name).mkdir(parents=True)
        write(tmp_path / name / "0.jsonl", jsonl({"id": r["id"], "text": r["text"]} for r in part))
    web, books = tmp_path / "web", pack(tmp_path / "books").path

    def thirds(inputs, **options):
        names = placed(pack(inputs, budget="30k", **options).path)
        return [
            sum(SIZES[n] for n in names if int(n[1:]) // 300 == part) / 30_000 for part in range(3)
        ]

    assert thirds([web, books], mix="input", share={"web": 0.2, str(books): 0.8})[
        2
    ] == pytest.approx(0.8, abs=0.01)
    assert thirds(web, mix="lang", share={"de": 0.9, "*": 0.1}) == pytest.approx(
        [0.9, 0.1, 0], abs=0.01
    )
    assert thirds([web, tmp_path / "books"], mix="folder", share="books=1") == pytest.approx(
        [0, 0, 1], abs=0.01
    )
    assert thirds(web, where="lang = 'en'") == pytest.approx([0, 1, 0], abs=0.01)


def test_the_budget_counts_only_training_tokens(pack, corpus):
    folder = pack(corpus, budget="50k", validation="20%", **MIX)
    assert folder.report()["ledger"]["tokens_placed"] == pytest.approx(50_000, abs=600)
    assert folder.report()["validation"]["tokens"] == pytest.approx(12_500, rel=0.3)
    assert defrag.verify(folder, corpus) and defrag.verify(f"{folder.path}-valid", corpus)


def jaccard(a, b):
    a, b = ({tuple(text[i : i + 5]) for i in range(len(text) - 4)} for text in (a, b))
    return len(a & b) / len(a | b)


def test_a_duplicate_is_dropped_only_for_a_kept_document_that_it_matches(pack, tmp_path, corpus):
    rng, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")
    line = "".join(rng.choice(letters, 2000))
    chain = [
        line[start : start + 1000] for start in range(0, 1000, 80)
    ]  # 0.85 to the next, 0.72 beyond
    crowd = [f"{line[::-1][:600]} {number}" for number in range(300)]
    texts = [*chain, *(row["text"] for row in ROWS), *crowd, chain[1], "a", "a"]
    path = write(
        tmp_path / "b.jsonl", jsonl({"id": i, "text": text} for i, text in enumerate(texts))
    )
    folder = pack(path, dedupe="near", buffer_size=200)
    found = {row["doc"]: row["matched_doc"] for row in gone(folder).values()}
    first = len(chain) + 900
    assert found == {
        **{doc: doc - 1 for doc in range(1, len(chain), 2)},
        **dict.fromkeys(range(first + 1, first + 300), first),
        first + 300: 0,
        first + 302: first + 301,
    }
    assert jaccard(chain[0], chain[1]) > 0.8 > jaccard(chain[0], chain[2]) and defrag.verify(
        folder, path
    )
    assert [row["doc"] for row in gone(pack(path, dedupe="exact")).values()] == [
        first + 300,
        first + 302,
    ]
    assert "left out: duplicate of doc 0" in cli("trace", folder.path, "--id", 1).stdout


def test_dedupe_prefers_the_packed_copy_and_ignores_filtered_documents(pack, tmp_path):
    old = pack(ROWS[:50])
    new = write(
        tmp_path / "new.jsonl", jsonl(row | {"id": f"new {row['id']}"} for row in ROWS[40:60])
    )
    assert {*gone(pack([old.path, new], dedupe="near"))} == {f"new d{i}" for i in range(40, 50)}
    duplicates = [{"id": i, "text": "the same", "ok": i > 0} for i in range(3)]
    assert placed(pack(duplicates, where="ok", dedupe="exact").path) == {"1": 1}


@pytest.mark.full
def test_all_rules_give_the_same_bytes_in_other_processes(pack, tmp_path):
    parts = [write(tmp_path / f"{n}.jsonl", jsonl(ROWS[n::2] + ROWS[:9])) for n in range(2)]
    items = write(tmp_path / "items.txt", ROWS[4]["text"])
    options = {
        **MIX,
        "budget": "150k",
        "max_repeats": 2,
        "where": "meta.score > 0",
        "dedupe": "near",
    }
    options |= {"decontaminate": items, "max_tokens": 340, "buffer_size": 300}
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        one, two = (
            pack(parts, workers=1, **options),
            pack(parts, executor=pool, workers=3, **options),
        )
    assert data_files(one.path) == data_files(two.path) and gone(one) == gone(two)
    assert len(one.report()["ledger"]["records_left_out"]) == 5


def test_verify_checks_what_was_left_out_against_the_input(pack, corpus):
    folder = pack(corpus, where="ok", min_tokens=100)
    short = next(name for name, row in gone(folder).items() if row["reason"] == "too short")
    for change in (
        {"id": short, "text": "longer" * 99},
        {"id": "d1", "ok": True},
        {"id": "d0", "ok": False},
    ):
        write(corpus, jsonl(row | change if row["id"] == change["id"] else row for row in ROWS))
        with pytest.raises(defrag.DefragError, match="has other tokens"):
            defrag.verify(folder, corpus)
    manifest = json.loads((folder.path / "manifest.json").read_text())
    manifest["ledger"]["records_left_out"]["too short"] += 1
    manifest["ledger"]["records_left_out"]["filtered out"] -= 1
    write(folder.path / "manifest.json", json.dumps(manifest))
    with pytest.raises(defrag.DefragError, match="does not agree with the ledger"):
        defrag.verify(folder.path)


def test_a_removed_record_that_was_not_drawn_stays_out_of_a_larger_budget(pack, corpus):
    folder = pack(corpus, budget="20k")
    name = next(iter(gone(folder)))
    assert defrag.remove(folder, folder.path, ids=name, overwrite=True)["unmatched"] == []
    assert name not in gone(folder)
    defrag.pack(corpus, folder.path, tokenizer="bytes", chunk_size=256, overwrite=True)
    assert placed(folder.path).keys() == SIZES.keys() - {name}


def test_a_recipe_gives_the_same_bytes_from_anywhere(tmp_path, corpus):
    (tmp_path / "else").mkdir()
    write(tmp_path / "items.txt", ROWS[4]["text"])
    recipe = """inputs = "*.jsonl"\noutput = "a"\ntokenizer = "bytes"\nchunk-size = 512\nbudget = "9k"
    where = "repo <> 3"\ndecontaminate = ["items.txt"]\nmix = "lang"\n[share]\nen = 0.7\n"*" = 0.3"""
    write(tmp_path / "r.toml", "\ufeff" + recipe.replace("\n", "\r\n"))
    cli("pack", "--config", "../r.toml", "--budget", "30k", cwd=tmp_path / "else")
    write(tmp_path / "else/again.toml", cli("report", "a", "--recipe", cwd=tmp_path).stdout)
    defrag.pack(output=tmp_path / "b", **defrag.read_recipe(tmp_path / "else/again.toml"))
    assert data_files(tmp_path / "a") == data_files(tmp_path / "b")
    assert by_language(defrag.PackedFolder(tmp_path / "b"))["en"] == pytest.approx(21_000, abs=200)
    defrag.remove(tmp_path / "b", tmp_path / "c", ids=list(placed(tmp_path / "b"))[:1])
    with pytest.raises(defrag.DefragError, match="no recipe"):
        defrag.PackedFolder(tmp_path / "c").recipe()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dedup = 'near'", "r.toml: There is no option 'dedup'; did you mean 'dedupe'"),
        ("chunk_size = 1.5", "chunk_size must be of type int"),
        ("exact = 'no'", "--exact must be of type bool"),
        ("budget = 10B", "r.toml: .*line 1"),
    ],
)
def test_an_invalid_recipe_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(defrag.DefragError, match=message):
        defrag.read_recipe(write(tmp_path / "r.toml", text))


def test_a_dataset_card_has_the_figures_and_no_paths_or_markup(pack, tmp_path):
    paths = [
        write(tmp_path / name, jsonl(ROWS[n::2]))
        for n, name in enumerate(["<b>|a.jsonl", "c.jsonl"])
    ]
    folder = pack(paths, min_tokens=50)
    text, short = folder.card(), [size for size in SIZES.values() if size < 50]
    own = sum(size for row in ROWS[::2] if (size := SIZES[row["id"]]) >= 50)
    assert rf"| \<b\>\|a.jsonl | {own:,} |" in text and str(tmp_path) not in text
    assert f"shorter than --min-tokens) | {len(short)} | {sum(short):,} |" in text
    assert text.startswith("---\n")


def test_a_dry_run_predicts_the_run_and_writes_nothing(pack, tmp_path):
    corpus = write(tmp_path / "a.jsonl", jsonl(ROWS))
    options = {"where": "ok", "max_tokens": 300, **MIX}
    found = defrag.estimate(corpus, tokenizer="bytes", chunk_size=256, **options)
    report = pack(corpus, **options).report()
    assert found["shares"] == {share["value"]: share["available"] for share in report["mix"]}
    assert found["tokens"] == pytest.approx(report["ledger"]["tokens_placed"], rel=0.02)
    assert found["inputs"][0]["left_out"]["filtered out"] == sum(SIZES[r["id"]] for r in ROWS[1::2])
    flags = ["--tokenizer", "bytes", "--chunk-size", 256, "--budget", "1B", "-o", tmp_path / "out"]
    said = " ".join(cli("pack", corpus, "--dry-run", *flags, ok=False).stderr.split())
    assert re.search("The input has .* 1,000,000,000 are needed", said)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("at >= '2022-01-01 12:00:00'", "12"), ("at > '2022-01-01'", "12"), ("hour(at) = 12", "1"),
        ("day < DATE '2022-01-02'", "0"), ("single >= 0.7", "12"), ("n > m::INT", "1"), ("abs(n) > 9", "1"),
        ("n IS NULL OR n < 10", "02"), ("coalesce(n, 0) < 5", "2"), ("length(m) = 1", "1"),
        ("counts['k'] > 1", "2"), ("'a' IN tags", "0"), ("n::INT = 9", "0"), ("", "012"),
    ],
)  # fmt: skip
def test_where_conditions_select_the_expected_records(pack, tmp_path, condition, kept):
    columns = {
        "id": list("012"),
        "text": list("abc"),
        "at": pa.array([datetime(2022, 1, 1, hour) for hour in (0, 12, 23)]),
        "day": ["2022-01-01", "2022-01-02T05:00:00Z", None],
        "single": pa.array([0.1, 0.7, 0.9], pa.float32()),
        "n": ["9", "10", ""],
        "m": ["10", "9", "30"],
        "counts": pa.array([[("k", n)] for n in range(3)], pa.map_(pa.string(), pa.int64())),
        "tags": [["a"], ["b"], []],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    assert sorted(placed(pack(path, where=condition.replace("at", '"at"')).path)) == list(kept)


def test_two_selections_from_one_file_are_merged_without_doubling_a_record(pack, corpus):
    parts = [
        pack(corpus, where=condition).path for condition in ("repo < 20", "repo BETWEEN 10 AND 29")
    ]
    assert placed(pack(parts).path) == Counter(f"d{i}" for i in range(150))
