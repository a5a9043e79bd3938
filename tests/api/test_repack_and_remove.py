"""A packed corpus can change: it is repacked, loses documents, is split, and keeps its fields."""

import importlib
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import (
    FIXTURES,
    GPT2,
    assert_holds,
    byte_ids,
    cli,
    data_files,
    jsonl,
    load,
    unpack,
    write,
)

import defrag
from defrag import DefragError
from defrag.api.export import EXPORT_FORMATS
from defrag.folder import output


def ids_of(folder):
    return {span["id"] for span in load(folder)[1]}


def valid(packed):
    """Open the validation folder beside a packed folder."""
    return defrag.PackedFolder(f"{packed.path}-valid")


@pytest.fixture(scope="module")
def rich(records):
    """Records that include an empty one and a long one, and have fields of several types."""
    more = [
        r | {"source": f"s{i % 3}", "m": {"q": i / 2 if i % 5 else None}}
        for i, r in enumerate(records)
    ]
    return [*more[:7], {"id": "none", "text": ""}, *more[7:], {"id": "long", "text": "long " * 900}]


@pytest.mark.parametrize("strategy", ["related", "random"])
def test_repacking_gives_the_bytes_of_a_fresh_pack(pack, rich, tmp_path, small_parts, strategy):
    corpus, kept = write(tmp_path / "a.jsonl", jsonl(rich)), ["source", "m.q"]
    first = pack(corpus, 200, strategy=strategy, keep_field=kept)
    fresh = pack(corpus, 2048, keep_field=kept, related_by="source")
    corpus.unlink()
    again = pack(first, 2048, tokenizer=None, related_by="source")
    assert (load(again.path)[0] == load(fresh.path)[0]).all()
    assert again.trace(doc=range(8, 602)) == fresh.trace(doc=range(8, 602))
    assert again.trace(id="d8")[0]["fields"] == {"source": "s2", "m.q": 4.0}
    write(corpus, jsonl(rich))
    assert defrag.verify(again, corpus)["against_inputs"] and defrag.verify(again, first)


def test_packed_folders_and_new_files_are_packed_together(pack, records, tmp_path):
    old, other = pack(records[:50], keep_field="topic"), pack(records[50:90], 64)
    new = write(tmp_path / "new.jsonl", jsonl(records[90:120]))
    both = pack([old, new, other], 1024, tokenizer=None)
    assert_holds(
        both.path, byte_ids(r["text"] for r in records[:50] + records[90:120] + records[50:90])
    )
    (span,) = both.trace(id="d91")
    assert (span["file"], span["line"], span["fields"]) == (
        str(new),
        2,
        {"topic": records[91]["topic"]},
    )
    assert defrag.compare([old, new], chunk_size=512)["documents"] == 80


@pytest.mark.parametrize("name", ["format-1", "format-1-targets"])
def test_folders_of_the_first_release_are_repacked(pack, name):
    def targets(folder):
        pairs = ((c, s) for c in folder for s in c.spans if c.targets is not None)
        return {s["doc"]: c.targets[s["offset"] :][: s["length"]].tolist() for c, s in pairs}

    again = pack(FIXTURES / name, 301, tokenizer=None)
    assert unpack(again.path) == unpack(FIXTURES / name)
    assert targets(again) == targets(defrag.PackedFolder(FIXTURES / name))


def test_repacking_refuses_another_tokenizer_and_a_damaged_folder(
    pack, packed, wide_tokenizer, tmp_path
):
    for options in ({"tokenizer": wide_tokenizer}, {"eos": 0}, {"bos": True}):
        with pytest.raises(DefragError, match="is not tokenized again"):
            pack(packed, **options)
    with pytest.raises(DefragError, match="another tokenizer"):
        pack([packed, pack(["w5"], tokenizer=wide_tokenizer)], tokenizer=None)
    with pytest.raises(DefragError, match="name a --tokenizer"):
        pack(["a"], tokenizer=None)
    with pytest.raises(DefragError, match="only those of --keep-field"):
        pack(packed, within="topic")
    copy = shutil.copytree(packed.path, tmp_path / "copy")
    np.load(copy / "chunks-00000.npy", mmap_mode="r+")[0, 0] ^= 1
    with pytest.raises(DefragError, match="checksum differs"):
        pack(copy)


def test_repacking_sets_partial_documents_aside_and_can_take_repeated_ones_once(
    pack, records, tmp_path
):
    texts = [record["text"] for record in records[:60]]
    cut, other = pack(texts, 300, strategy="random", drop_last=True), pack(["short"] * 9, 300)
    blend = defrag.shuffle([cut, other], tmp_path / "blend", weights=[1, 1], exhausted="repeat")
    with pytest.raises(DefragError, match=r"only a part of it is there\. .* pass --on-error skip"):
        pack(blend, 1024)
    again = pack(blend, 1024, on_error="skip", max_repeats=1)
    gone = {doc for doc, _, _ in cut.report()["ledger"]["spans_left_out"]}
    assert_holds(
        again.path, byte_ids(["" if i in gone else t for i, t in enumerate(texts)] + ["short"] * 9)
    )
    assert again.report()["ledger"]["records_set_aside"] == {"held only in part": 1}
    assert defrag.verify(again, blend)["against_inputs"]


@pytest.fixture
def thinned(pack, rich, tmp_path):
    """A folder of many shards, its copy without three documents, and the result of `remove`."""
    first = pack(
        [*rich, {"id": "broken", "text": ["secret"]}], 1024, keep_field="source", on_error="skip"
    )
    before = defrag.shuffle(first, tmp_path / "before", shard_chunks=2)
    listed = write(tmp_path / "ids.txt", "\ufeffd3 \r\n\r\nlong\r\nbroken\r\nnobody\r\n")
    done = cli(
        "remove", before.path, "--ids", listed, "--id", "d4", "-o", tmp_path / "after", "--json"
    )
    return before, defrag.PackedFolder(tmp_path / "after"), json.loads(done.stdout)


def test_removing_leaves_everything_else_in_place(thinned, rich):
    (before, after, result), gone = thinned, {"d3", "d4", "long"}
    assert (result["documents"], result["unmatched"]) == (3, ["nobody"]) and result[
        "chunks_emptied"
    ] >= 4
    for old, new in zip(before, after, strict=True):
        parts = [
            old.tokens[s["offset"] :][: s["length"]]
            for s, i in zip(old.spans, old.ids, strict=True)
            if i not in gone
        ]
        rest = [token for part in parts for token in part.tolist()]
        assert new.tokens.tolist() == rest + [256] * (1024 - len(rest))
        assert new.ids == [name for name in old.ids if name not in gone]
    old, new = data_files(before.path), data_files(after.path)
    assert sum(old[name] != new[name] for name in old) == 2 * result["shards_rewritten"] <= 14
    everything = b"".join(path.read_bytes() for path in after.path.iterdir())
    assert b"secret" not in everything and b"broken" not in everything
    ledger = after.report()["ledger"]
    assert ledger["tokens_left_out"] == {
        "removed": 3 + sum(len(r["text"]) for r in rich if r["id"] in gone)
    }
    assert after.report()["packed"]["fill"] == ledger["tokens_placed"] / len(after) / 1024
    assert defrag.verify(after, [*rich, {"text": []}])["against_inputs"]


@pytest.mark.full
def test_every_reader_can_read_a_folder_with_emptied_chunks(thinned, pack, tmp_path):
    from defrag.training import Collator, PackedStream

    before, after, _ = thinned
    placed, empty = after.report()["ledger"]["tokens_placed"], before.trace(id="long")[0]["chunk"]
    for name in EXPORT_FORMATS.keys() - {"minillm", "nanotron", "pt-batches"}:  # those that mask
        options = {"mask_token": 259} if name == "masked" else {}
        if name == "longalign":
            options["longalign_length"] = after.chunk_size
        assert (
            defrag.export(after, tmp_path / name, format=name, **options)["outputs"][0]["tokens"]
            == placed
        )
    assert min(map(len, pq.read_table(tmp_path / "parquet.parquet")["input_ids"])) > 0
    assert "only padding" in cli("show", after.path, empty).stdout
    for again in (defrag.shuffle(after, tmp_path / "again", seed=1), pack(after)):
        assert defrag.verify(again)["tokens"] == placed
    samples = iter(stream := PackedStream(before, batch_size=1, seed=3))
    next(samples)
    (resumed := PackedStream(after, batch_size=1, seed=3)).load_state_dict(stream.state_dict())
    rest = list(resumed)
    assert [s["chunk"] for s in rest] == [s["chunk"] for s in samples]
    assert (Collator()([s for s in rest if s["chunk"] == empty])["labels"] == -100).all()


def test_removing_may_empty_a_whole_shard(pack, tmp_path):
    one_each = defrag.shuffle(
        pack([{"id": i, "text": i * 200} for i in "abc"]), tmp_path / "a", shard_chunks=1
    )
    defrag.remove(one_each, tmp_path / "b", ids="a")
    assert sorted(chunk.ids for chunk in defrag.PackedFolder(tmp_path / "b")) == [[], ["b"], ["c"]]


def test_a_blend_of_two_packings_of_one_file_keeps_both_when_it_is_repacked(
    pack, corpus, packed, tmp_path
):
    blend = defrag.shuffle([packed, pack(packed, 2048, seed=1)], tmp_path / "blend")
    assert sorted(unpack(pack(blend).path).values()) == sorted(2 * [*unpack(packed.path).values()])
    assert unpack(pack([packed, corpus]).path) == unpack(packed.path)


def test_removing_in_place_works_twice_in_a_row(pack, records):
    packed = pack(records[:40], 512)
    for name in ("d1", "d2"):
        defrag.remove(packed.path, packed.path, ids=name, overwrite=True)
    assert len(ids_of(packed.path)) == 38 and defrag.verify(packed.path, records[:40])


def test_trace_takes_several_ids(packed):
    done = cli("trace", packed.path, "--id", "d1", "--id", "nobody", "--id", "d2", "--json")
    assert [span["id"] for span in json.loads(done.stdout)] == [
        "d1",
        "d2",
    ] and "nobody" in done.stderr


def test_a_documents_split_depends_only_on_its_id(pack, rich, tmp_path, small_parts):
    corpus = write(tmp_path / "a.jsonl", jsonl(rich))
    first, whole = pack(corpus, validation="10%", buffer_size=100), pack(corpus).report()["ledger"]
    held = ids_of(valid(first).path)
    assert (
        sorted(held)[:4] == ["d148", "d150", "d152", "d167"]
        and 40 < len(held) < 80
        and not held & ids_of(first.path)
    )
    for key in ("records", "empty_documents", "tokens_in", "tokens_placed"):
        assert first.report()["ledger"][key] + valid(first).report()["ledger"][key] == whole[key]
    assert defrag.verify(first, corpus) and defrag.verify(valid(first), corpus)
    fewer = [record for i, record in enumerate(rich) if i % 10][::-1]
    assert ids_of(valid(pack(fewer, 512, validation=0.1, seed=5)).path) == held & {
        r["id"] for r in fewer
    }
    assert ids_of(valid(pack([valid(first), first], validation="10%")).path) == held
    assert unpack(pack(valid(first), 99).path) == unpack(valid(first).path)


@pytest.mark.full
def test_without_ids_the_split_depends_on_the_text_and_not_on_the_tokenizer(pack, records):
    texts = [record["text"] for record in records]
    splits = [
        set(unpack(valid(pack(texts, tokenizer=t, validation="10%")).path)) for t in ("bytes", GPT2)
    ]
    assert splits[0] == splits[1] and 40 < len(splits[0]) < 80


@pytest.mark.parametrize("option", ["validation_by", "keep_together"])
def test_documents_with_the_same_field_value_share_a_split(pack, records, option):
    packed = pack(records, validation="30%", **{option: "topic"})
    topics = [{records[doc]["topic"] for doc in unpack(f.path)} for f in (packed, valid(packed))]
    assert len(topics[0]) + len(topics[1]) == 12 and defrag.verify(valid(packed), records)


@pytest.mark.parametrize("fails_at", range(8))
def test_training_and_validation_folders_are_published_together(
    records, tmp_path, monkeypatch, fails_at
):
    def run(share):
        options = {"tokenizer": "bytes", "chunk_size": 256, "overwrite": True}
        return defrag.pack(records[:60], tmp_path / "out", validation=share, **options)

    def move(*paths, real=shutil.move, calls=iter(range(99))):  # noqa: B008
        if next(calls) == fails_at:
            raise KeyboardInterrupt
        real(*paths)

    run("10%")
    monkeypatch.setattr(output.shutil, "move", move)
    with pytest.raises(KeyboardInterrupt):
        run("50%")
    if (tmp_path / "out/manifest.json").exists():
        assert not ids_of(tmp_path / "out") & ids_of(tmp_path / "out-valid")
    packed = run("50%")
    assert defrag.verify(packed, records[:60]) and defrag.verify(valid(packed), records[:60])


@pytest.mark.parametrize("killed", ["shuffle", "remove"])
def test_a_shuffle_in_place_is_applied_once_after_an_interrupted_command(
    pack, records, tmp_path, killed
):
    def shuffle(path):
        return defrag.shuffle(path, path, seed=3, shard_chunks=50, overwrite=True)

    def remove(path):
        defrag.remove(path, path, ids=records[0]["id"], overwrite=True)

    def interrupt(*paths):
        raise KeyboardInterrupt

    path = shuffle(pack(records[:60], 256).path).path
    calm = shutil.copytree(path, tmp_path / "calm")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output.shutil, "move", interrupt)
        (shuffle if killed == "shuffle" else remove)(path)
    if killed == "remove":
        remove(calm)
    assert [chunk.ids for chunk in shuffle(path)] == [chunk.ids for chunk in shuffle(calm)]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"validation": "5"}, "such as 1%"),
        ({"validation": "0.0001%"}, "holds out none"),
        ({"validation_by": "topic"}, "needs --validation"),
        ({"keep_field": "labels"}, "samples use that name"),
        ({"keep_field": "topik"}, "'topik'"),
    ],
)
def test_invalid_validation_and_keep_field_options_are_refused(pack, records, options, said):
    with pytest.raises(DefragError, match=said):
        pack(records, **options)


@pytest.mark.full
def test_kept_fields_reach_exports_and_samples_but_not_the_models_batch(pack, rich, tmp_path):
    from datasets import Dataset

    from defrag.training import Collator, OnTheFlyStream, PackedDataset

    kept, by_id = ["source", "m.q", "m", "id"], {record["id"]: record for record in rich}
    packed = pack(rich, 1024, keep_field=kept)
    defrag.export(packed, tmp_path / "rows", format="parquet")
    options = {"tokenizer": "bytes", "chunk_size": 1024, "keep_field": kept}
    both = defrag.pack_dataset(Dataset.from_list(rich), validation="10%", **options)
    samples = list(PackedDataset(packed, chunk_size=512, seed=1))
    table = pq.read_table(tmp_path / "rows.parquet").to_pylist()
    for row in (
        *table,
        *both["validation"],
        *samples,
        *OnTheFlyStream(packed, chunk_size=999, batch_size=1),
    ):
        assert row["source"] == [by_id[name].get("source") for name in row["id"]]
        assert row["m.q"] == [by_id[name].get("m", {}).get("q") for name in row["id"]]
    for sample in samples:
        assert [rich[doc]["id"] for doc in sample["docs"]] == sample["id"]
        assert set(sample["id"]) <= set(packed[sample["chunk"]].ids)
    assert not set(Collator()(samples[:2])) & {*kept, "chunk", "docs"}
    assert Collator(extras=["source"])(samples[:2])["source"] == [s["source"] for s in samples[:2]]
    assert "source s1" in cli("show", packed.path, packed.trace(id="d1")[0]["chunk"]).stdout


@pytest.mark.full
def test_a_stored_blend_records_its_sources(pack, records, tmp_path):
    from defrag.training import PackedDataset

    folders = [pack(records[:50], keep_field="topic"), pack(["other"] * 500, keep_field="text")]
    blend = defrag.shuffle(folders, tmp_path / "blend", seed=1)
    stored, live = PackedDataset(blend, pad_to=1000), PackedDataset(folders, seed=1, pad_to=1000)
    for key in ("corpus_idx", "topic", "text"):
        assert [sample[key] for sample in stored] == [sample[key] for sample in live]
    outputs = defrag.export(blend, tmp_path / "x", format="bin", per_source=True)["outputs"]
    assert [o["path"][-10:] for o in outputs] == ["x-packed_0", "x-packed_1"]
    assert "from packed-1" in cli("show", blend.path, "--random", len(blend)).stdout


def test_an_unknown_id_is_normalized_once_however_many_shards_there_are(
    pack, tmp_path, monkeypatch
):
    module, seen = importlib.import_module("defrag.select.takedown"), []
    packed = pack([{"id": i, "text": f"{i:060}"} for i in range(20)], chunk_size=64)
    defrag.shuffle(packed, tmp_path / "many", shard_chunks=1)
    plain = module._normalize_id
    monkeypatch.setattr(module, "_normalize_id", lambda name: seen.append(name) or plain(name))
    removed = defrag.remove(tmp_path / "many", tmp_path / "less", ids=[3, "absent"])
    assert removed["unmatched"] == ["absent"]
    assert seen.count("absent") == 1
