"""Plans follow the grouping constraints: links, sets, --order-by, --related-by and --within."""

import csv
import itertools
import json
import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    STRATEGIES,
    assert_holds,
    byte_ids,
    cli,
    jsonl,
    load,
    members,
    topical,
    unpack,
    write,
)

import defrag
from defrag.read import json_files as lines
from retrievers import BM25Retriever, Fragments, LinkRetriever

CONSTRAINT_OPTIONS = ["keep_together", "link_field", "order_by", "related_by", "within"]


def groups(packed):
    return members(packed.path, "chunk", "group")


def group_of(packed):
    return {doc: number for number, docs in enumerate(groups(packed)) for doc in docs}


def paired(count=600):
    """Return records of which a quarter link to another, whatever its topic, and those pairs."""
    records, pairs = topical(count), np.random.default_rng(0).permutation(count).reshape(-1, 2)
    for a, b in (pairs := pairs[: count // 4].tolist()):
        records[a]["links"] = [f"d{b}", f"d{a}", f"d{b}", "elsewhere"]
    return records, pairs


def in_sets(sizes, **options):
    records = topical(sum(sizes), **options)
    names = np.random.default_rng(1).permutation(np.repeat(np.arange(len(sizes)), sizes))
    return [record | {"set": f"s{n}"} for record, n in zip(records, names, strict=True)]


@pytest.fixture
def small_blocks(monkeypatch):
    """Make blocks so small that a small corpus is routed in several regions."""
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4096)


@pytest.mark.parametrize("how", [{"link_field": "links"}, {"retriever": LinkRetriever("links")}])
def test_links_outrank_text_and_a_document_follows_its_target(pack, how):
    records, pairs = paired()
    packed = pack(records, 4096, **how)
    assert packed.report()["links"] == {"kept": 150, "parted": 0, "dangling": 150}
    found, of = groups(packed), group_of(packed)
    for a, b in pairs:
        assert found[of[a]].index(b) < found[of[a]].index(a)
    assert_holds(packed.path, byte_ids(r["text"] for r in records))


@pytest.mark.parametrize("value", [7, 7.0, "7", [7], "7.0", "[7]", '["7"]', "['7']"], ids=repr)
def test_a_link_is_found_however_it_was_saved(pack, value):
    records = [{"n": 6, "text": "reply", "to": value}, {"n": 7, "text": "question"}]
    assert groups(pack(records, link_field="to", id_field="n", threshold=1)) == [[1, 0]]


def saved_as_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)
    return path


@pytest.fixture
def three_formats(tmp_path):
    """Write three files with the values 0 to 19, as integers, text and floats. Ids end in the value."""
    texts = (record["text"] for record in topical(60, words=(5, 9)))

    def rows(name, kind):
        return [{"id": f"{name}-{n}", "text": next(texts), "v": kind(n)} for n in range(20)]

    pq.write_table(pa.Table.from_pylist(rows("c", float)), tmp_path / "c.parquet")
    return [
        write(tmp_path / "a.jsonl", jsonl(rows("a", int))),
        saved_as_csv(tmp_path / "b.csv", rows("b", str)),
        tmp_path / "c.parquet",
    ]


def test_keep_together_and_within_match_equal_values_across_file_formats(pack, three_formats):
    expected = [[n, 20 + n, 40 + n] for n in range(20)]
    packed = pack(three_formats, 1024, keep_together="v", threshold=1)
    assert sorted(groups(packed)) == expected
    assert packed.report()["sets"] == {"whole": 20, "parted": 0}
    assert sorted(map(sorted, members(pack(three_formats, 1024, within="v").path))) == expected


def test_equal_values_land_in_the_same_split_whatever_their_file_format(pack, three_formats):
    packed = pack(three_formats, 1024, validation="50%", validation_by="v")
    splits = [[span["id"] for span in load(f"{packed.path}{end}")[1]] for end in ("", "-valid")]
    assert sum(map(len, splits)) == 60
    for ids in splits:
        held = {name.partition("-")[2] for name in ids}
        assert held and sorted(ids) == sorted(f"{name}-{n}" for name in "abc" for n in held)


@pytest.mark.parametrize("links", [["1", "2"], [1, 2], [1.0, 2.0]], ids=repr)
def test_links_are_read_as_numpy_prints_them(pack, tmp_path, links):
    records = [{"id": n, "text": "abcd"[n] * 9, "to": "[]"} for n in range(4)]
    records[0]["to"] = str(np.array(links))
    packed = pack(saved_as_csv(tmp_path / "a.csv", records), link_field="to", order_by="id")
    assert sorted(groups(packed)) == [[1, 2, 0], [3]]
    assert packed.report()["links"] == {"kept": 2, "parted": 0, "dangling": 0}


def test_links_that_numpy_has_shortened_are_refused(pack):
    records = [{"id": 0, "text": "a", "to": str(np.arange(2000).astype(str))}]
    records += [{"id": 1, "text": "b", "to": "2"}, {"id": 2, "text": "c"}]
    with pytest.raises(defrag.DefragError, match=r"'to' is a list that was saved with '\.\.\.'"):
        pack(records, link_field="to")
    assert groups(pack(records, link_field="to", on_error="skip")) == [[2, 1]]


@pytest.mark.parametrize("option", CONSTRAINT_OPTIONS)
def test_a_deeply_nested_value_gives_a_result_or_an_error(pack, tmp_path, option):
    outcomes = set()
    for depth in (50, 400, *range(880, 1000, 8), 100_000):
        nested = "[" * depth + "1" + "]" * depth
        for value in (nested, json.dumps(nested)):
            path = write(tmp_path / "deep.jsonl", f'{{"text": "a", "v": {value}}}\n' * 2)
            try:
                assert_holds(pack(path, **{option: "v"}).path, byte_ids("aa"))
                outcomes.add("packed")
            except defrag.DefragError:
                outcomes.add("refused")
    assert outcomes == {"packed", "refused"}


@pytest.mark.parametrize("option", CONSTRAINT_OPTIONS)
def test_a_very_long_value_is_used_up_to_the_limit(pack, option):
    for value in ("x" * 1_000_000, "[" + "1" * 9000 + "]", "[" + "'a' " * 50_000):
        packed = pack([{"text": "a", "v": value}] * 2, **{option: "v"})
        assert_holds(packed.path, byte_ids("aa"))
    with pytest.raises(defrag.DefragError, match="'v' is over the limit of 4,096 KB"):
        pack([{"text": "a", "v": "x" * (5 << 20)}], **{option: "v"})


def test_order_by_sorts_long_digit_strings_as_numbers_unless_they_hold_a_letter(pack):
    digits = "1" * 300_000
    values = ["a", digits + "x", digits + "2", digits + "1", 7]
    records = [{"set": 1, "n": value, "text": "x"} for value in values]
    assert groups(pack(records, keep_together="set", order_by="n")) == [[4, 3, 2, 1, 0]]


@pytest.mark.parametrize("buffer_size", [None, 100])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"exact": True},
        {"exact": True, "drop_last": True},
        {"exact": True, "drop_last": True, "within": "topic"},
        {"strategy": "path", "drop_last": True},
    ],
    ids=str,
)
def test_the_links_reported_as_kept_are_those_in_one_group(pack, how, buffer_size):
    records, rng = topical(400, topics=4), np.random.default_rng(0)
    links = [(a, b) for a in range(400) for b in {*rng.integers(400, size=2).tolist()} - {a}]
    for a, b in links:
        records[a].setdefault("links", []).append(f"d{b}")
    packed = pack(records, 2048, link_field="links", buffer_size=buffer_size, **how)
    together = {pair for docs in groups(packed) for pair in itertools.permutations(docs, 2)}
    kept, report = len(together & {*links}), packed.report()
    assert kept > 10 and (report["buffers"] > 1) == bool(buffer_size)
    assert report["links"] == {"kept": kept, "parted": len(links) - kept, "dangling": 0}


@pytest.mark.parametrize("sets", [None, "id"])
def test_a_link_relates_its_documents_at_the_highest_threshold(pack, sets):
    records, pairs = paired(80)
    packed = pack(records, 65_536, link_field="links", keep_together=sets, threshold=1)
    assert sorted(docs for docs in groups(packed) if len(docs) > 1) == sorted(
        p[::-1] for p in pairs
    )


def test_a_cycle_of_links_is_sorted_by_rank_after_the_documents_that_it_links_to(pack):
    links = {"a": ["b"], "b": ["c"], "c": ["a", "e"], "d": ["a"], "e": []}
    records = [{"id": name, "text": name * 9, "links": to} for name, to in links.items()]
    assert pack(records, link_field="links", order_by="id")[0].ids == list("eabcd")


def test_a_document_that_all_link_to_still_shares_its_chunk_with_its_topic(pack):
    records = [record | {"links": ["d0"]} for record in topical(600, words=(20, 40))]
    packed = pack(records, 4096, link_field="links")
    (company,) = (docs for docs in members(packed.path) if 0 in docs)
    assert np.mean([records[doc]["topic"] == records[0]["topic"] for doc in company]) > 0.5


def test_the_link_retriever_ranks_links_above_similar_text():
    texts, links = ["ice melts", "ice melts fast", "a parser"], {"to": [["z"], [], None]}
    fragments = Fragments.from_texts(texts, metadata=links, ids=list("xyz"))
    search = LinkRetriever("to").index(fragments)
    assert search(np.arange(3), 2, None)[0].tolist() == [[2, 1], [0, -1], [0, -1]]
    assert search(np.array([0]), 1, np.array([True, True, False]))[0].tolist() == [[1]]


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(0, 6), st.integers(1, 150), st.integers(0, 40)),
        min_size=2,
        max_size=40,
    ),
    st.booleans(),
    st.booleans(),
)
def test_every_set_that_fits_is_one_group_in_order(tmp_path_factory, rows, linked, within):
    records = [
        {"id": i, "set": s or None, "text": "ab "[i % 3] * size, "n": n, "to": n, "part": s % 2}
        for i, (s, size, n) in enumerate([*rows, (1, 1, 0)])
    ]
    options = {"link_field": "to" if linked else None, "within": "part" if within else None}
    packed = defrag.pack(
        records, tmp_path_factory.mktemp("sets") / "out", tokenizer="bytes", chunk_size=128,
        keep_together="set", order_by="n", **options,
    )  # fmt: skip
    assert_holds(packed.path, byte_ids(r["text"] for r in records))
    assert packed.report()["packed"]["needless_cuts"] == 0
    for name in range(1, 7):
        own = [r["id"] for r in sorted(records, key=lambda r: r["n"]) if r["set"] == name]
        if own and sum(len(records[doc]["text"]) + 1 for doc in own) <= 128:
            (group,) = (docs for docs in groups(packed) if own[0] in docs)
            run = group[min(map(group.index, own)) :][: len(own)]
            assert sorted(run) == sorted(own) if linked else run == own


def test_a_keep_together_set_overrides_duplicate_separation_and_the_group_size_limit(pack):
    records = [{"set": 1, "text": "the same words again"}] * 200
    assert groups(pack(records, 8192, keep_together="set")) == [list(range(200))]


def test_two_sets_with_the_same_documents_share_no_group(pack):
    records = [r | {"set": fork} for fork in "ab" for r in topical(5, words=(10, 20))]
    assert sorted(groups(pack(records, 8192, keep_together="set"))) == [
        [*range(5)],
        [*range(5, 10)],
    ]


def test_a_large_set_is_split_between_its_topics(pack):
    records = [r | {"set": 1} for r in topical(90, topics=3, words=(40, 50))]
    packed = pack(records, 12_000, keep_together="set")
    assert [len({records[doc]["topic"] for doc in docs}) for docs in groups(packed)] == [1, 1, 1]
    assert packed.report()["sets"] == {"whole": 0, "parted": 1}


def test_a_large_set_takes_fewer_chunks_than_best_fit_would(pack):
    records = [{"set": 1, "text": "x" * (n - 1)} for n in (276, 218, 446, 212, 489, 335)]
    assert {len(pack(records, 1000, keep_together="set", seed=seed)) for seed in range(4)} == {2}


@pytest.mark.parametrize("how", [{"buffer_size": 4}, {"within": "odd"}], ids=str)
def test_a_set_in_several_parts_is_counted_once(pack, how):
    records = [{"set": 1, "odd": i % 2, "text": "x"} for i in range(6)]
    assert pack(records, keep_together="set", **how).report()["sets"] == {"whole": 0, "parted": 1}


def test_large_sets_are_split_so_that_chunks_stay_full(pack):
    records = in_sets([26] * 40, words=(25, 35))
    packed, chunks = pack(records, 4096, keep_together="set"), {}
    for span in load(packed.path)[1]:
        chunks.setdefault(records[span["doc"]]["set"], set()).add(span["chunk"])
    assert {len(own) for own in chunks.values()} == {2}
    assert packed.report()["packed"]["fill"] > 0.9


def test_related_sets_are_grouped_and_unrelated_ones_stay_apart(pack):
    records = topical(600, topics=30, words=(30, 50))
    records = [r | {"set": [r["topic"] * 2 + i % 2]} for i, r in enumerate(records)]
    found = groups(pack(records, 8192, keep_together="set"))
    assert np.mean([len({records[doc]["topic"] for doc in docs}) for docs in found]) < 1.1
    assert len(found) < 40


def test_order_by_sorts_by_value_and_puts_missing_values_last(pack):
    values = [None, "b", "10", 9.5, "a", 2, "-3"]
    records = [{"set": 1, "n": value, "text": "x"} for value in values]
    assert groups(pack(records, keep_together="set", order_by="n")) == [[6, 5, 3, 2, 4, 1, 0]]


@pytest.mark.parametrize("how", [{}, {"exact": True}, {"strategy": "path"}], ids=str)
def test_order_by_keeps_the_groups_and_a_cut_piece_stays_last_in_its_group(pack, records, how):
    plain, ordered = pack(records, 2048, **how), pack(records, 2048, order_by="id", **how)
    assert list(map(sorted, groups(plain))) == list(map(sorted, groups(ordered)))
    for _, own in itertools.groupby(load(ordered.path)[1], lambda s: (s["chunk"], s["group"])):
        *spans, _ = own
        assert all(span["start"] + span["length"] == span["doc_length"] for span in spans)
        assert [span["id"] for span in spans] == sorted(span["id"] for span in spans)
    assert unpack(ordered.path) == unpack(plain.path)


def test_many_buffers_and_regions_keep_sets_and_links(pack, tmp_path, small_blocks):
    records, _ = paired(2400)
    corpus = write(tmp_path / "linked.jsonl", jsonl(records))
    report = pack(corpus, 4096, link_field="links", buffer_size=32).report()
    assert report["buffers"] > 64 and report["links"] == {"kept": 600, "parted": 0, "dangling": 600}
    corpus = write(tmp_path / "sets.jsonl", jsonl(records := in_sets([3, 7, 100] * 20)))
    packed = pack(corpus, 4096, keep_together="set", buffer_size=32)
    assert packed.report()["buffers"] > 64 and packed.report()["sets"] == {
        "whole": 40,
        "parted": 20,
    }
    assert_holds(packed.path, byte_ids(r["text"] for r in records))
    of = group_of(packed)
    for name in (f"s{n}" for n in range(60) if n % 3 < 2):
        assert len({of[doc] for doc, r in enumerate(records) if r["set"] == name}) == 1


@pytest.mark.parametrize("how", [*({"strategy": s} for s in STRATEGIES), {"exact": True}], ids=str)
def test_different_values_of_within_never_share_a_chunk(pack, how):
    records = in_sets([1, 2, 9, 70] * 8)
    packed = pack(records, 1024, within="set", **how)
    assert_holds(packed.path, byte_ids(r["text"] for r in records))
    assert all(len({records[doc]["set"] for doc in docs}) == 1 for docs in members(packed.path))
    if how.get("strategy") not in ("pad", "related", "best-fit"):
        partial = [chunk for chunk in packed if chunk.spans["length"].sum() < 1024]
        assert len(partial) <= 32


@pytest.mark.parametrize(("base", "arguments"), [(BM25Retriever, ()), (LinkRetriever, ["links"])])
def test_values_of_within_that_have_few_documents_share_an_index(pack, base, arguments):
    class Counting(base):
        def index(self, fragments):
            sizes.append(len(fragments))
            return super().index(fragments)

    sizes, records = [], [r | {"links": []} for r in in_sets([2] * 500)]
    pack(records, 1024, within="set", retriever=Counting(*arguments), workers=1)
    assert len(sizes) == 2


@pytest.mark.parametrize(
    ("option", "field", "said"),
    [
        ("keep_together", "id", "no two documents share"),
        ("related_by", "id", "no two documents share"),
        ("within", "id", "no two documents share"),
        ("related_by", "links", "use --link-field"),
        ("link_field", "topic", "no link names"),
    ],
)
def test_a_field_that_relates_nothing_is_reported(pack, caplog, option, field, said):
    records = paired(40)[0]
    with caplog.at_level(logging.WARNING):
        assert said in pack(records, **{option: field}).report()["notes"][0]
        defrag.compare(records, tokenizer="bytes", chunk_size=256, **{option: field})
    assert caplog.text.count(said) == 2


@pytest.mark.parametrize("option", ["link_field", "keep_together", "order_by"])
def test_absent_fields_and_strategies_without_groups_are_refused(pack, records, option):
    with pytest.raises(defrag.DefragError, match="'topik'"):
        pack(records, **{option: "topik"})
    with pytest.raises(defrag.DefragError, match="no effect on the best-fit"):
        pack(records, strategy="best-fit", **{option: "topic"})


def test_compare_marks_the_configuration_that_was_given_the_links_and_it_cannot_win():
    options = {"tokenizer": "bytes", "chunk_size": 4096, "link_field": "links"}
    result = defrag.compare(paired()[0], with_links=True, **options)
    *_, plain, linked = result["packings"]
    assert (plain["given_the_links"], linked["given_the_links"]) == (False, True)
    assert plain["attention"]["chunk"]["link_mates"]["mean"] < 0.1
    assert linked["attention"]["chunk"]["link_mates"]["mean"] == 1
    assert result["winner"] == plain["name"] and "--link-field" not in result["verdict"][-1]
    assert any("packed by the links that it is scored on" in line for line in result["verdict"])


@pytest.mark.parametrize("named", ["repos", "repos//**/*.py"])
def test_the_command_line_packs_a_tree_of_repositories(tmp_path, named):
    for path in ("b/z.py", "a/src/m.py", "b/lib/k.py", "a/e.py", "top.py"):
        write(tmp_path / "repos" / path, f"{path[0] * 9} <eos>")
    cli(
        "pack", named, "-o", "out", "--tokenizer", "bytes", "--chunk-size", 128, "--keep-together",
        "root", "--order-by", "path", "--text-template", r"<pad>{root}|{folder}|{path}\n{text}",
        cwd=tmp_path,
    )  # fmt: skip
    assert sorted(members(tmp_path / "out", "chunk", "group")) == [[0, 1], [2, 3], [4]]
    found = unpack(tmp_path / "out")
    assert found[1] == [258, *b"a|a/src|a/src/m.py\naaaaaaaaa <eos>", 256]
    assert found[4] == [258, *b"|.|top.py\nttttttttt <eos>", 256]
    assert json.loads(cli("verify", "out", named, "--json", cwd=tmp_path).stdout)["against_inputs"]


def test_a_flag_given_twice_is_an_error(corpus, tmp_path):
    flags = "--tokenizer", "bytes", "--chunk-size", 64, "--within", "a", "--within=b"
    said = cli("pack", corpus, "-o", tmp_path / "out", *flags, ok=False).stderr
    assert "--within takes one value, but is given 2 times" in said
