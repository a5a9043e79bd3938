"""Every chunk comes once, whatever the ranks and workers, and resuming changes nothing."""

import gc
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EOS, GPT2, byte_ids, jsonl, load, topical, write
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import defrag
from defrag.batches.order import Blend
from defrag.training import Collator, JsonlRecords, OnTheFlyStream, PackedDataset, PackedStream

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes)")


def real(samples):
    """Return each sample's tokens without padding."""
    return [tuple(s["input_ids"][: sum(s["fragment_lens"])].tolist()) for s in samples]


def batches(dataset, size, loader=DataLoader, **options):
    return loader(dataset, batch_size=size, collate_fn=real, **options)


def flat(found):
    return [row for batch in found for row in batch if row]


@pytest.fixture
def folder(pack):
    """Return a packed folder of eleven different chunks."""
    return pack([f"document {i:02d}" for i in range(11)], 16)


@pytest.mark.parametrize(("ranks", "workers", "size"), [(1, 0, 1), (2, 2, 2), (3, 0, 5), (4, 3, 1)])
def test_each_chunk_comes_once_and_ranks_take_equal_steps(folder, ranks, workers, size):
    streams = [
        PackedStream(folder, batch_size=size, rank=r, world_size=ranks, seed=1)
        for r in range(ranks)
    ]
    found = [list(batches(stream, size, num_workers=workers)) for stream in streams]
    assert sorted(row for rank in found for row in flat(rank)) == sorted(
        real(PackedDataset(folder))
    )
    assert (
        {len(rank) for rank in found}
        == {-(-11 // (ranks * size))}
        == {len(batches(streams[0], size))}
    )
    assert {len(batch) for rank in found for batch in rank} == {size}

    padded = PackedDataset(folder, pad_to=ranks * size)
    found = [
        flat(batches(padded, size, sampler=DistributedSampler(padded, ranks, r)))
        for r in range(ranks)
    ]
    assert sorted(row for rank in found for row in rank) == sorted(real(PackedDataset(folder)))


def test_a_dropped_remainder_is_reported(folder, caplog):
    assert len(flat(batches(PackedStream(folder, batch_size=4, drop_last=True), 4))) == 8
    assert "leaves 3 of 11" in caplog.text


@pytest.mark.parametrize("kind", [PackedDataset, lambda f: PackedStream(f, batch_size=1)])
def test_epochs_reshuffle_also_in_persistent_workers(folder, kind):
    loader = batches(dataset := kind(folder), 1, num_workers=2, persistent_workers=True)
    orders = []
    for epoch in (0, 1, 2, 1):
        dataset.set_epoch(epoch)
        orders.append(tuple(flat(loader)))
    assert (
        len(set(orders)) == 3
        and orders[1] == orders[3]
        and len({frozenset(o) for o in orders}) == 1
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["map", "stream", "on the fly"])
def test_resuming_at_any_step_gives_the_same_remaining_batches(folder, tmp_path, kind, workers):
    files = [
        write(tmp_path / f"{i}.jsonl", jsonl(topical(9, words=(2, 9), seed=i))) for i in range(3)
    ]

    def loader():
        if kind == "on the fly":
            dataset = OnTheFlyStream(
                files, tokenizer="bytes", chunk_size=96, batch_size=2, buffer_size=7
            )
        else:
            dataset = PackedDataset(folder) if kind == "map" else PackedStream(folder, batch_size=2)
        return batches(dataset, 2, StatefulDataLoader, num_workers=workers)

    first = loader()
    first.dataset.set_epoch(3)
    steps = [(batch, first.state_dict()) for batch in first]
    assert len(steps) >= 6
    for step, (_, state) in enumerate(steps, 1):
        (again := loader()).load_state_dict(state)
        assert list(again) == [batch for batch, _ in steps[step:]]
    again.dataset.set_epoch(3)
    assert list(again) == [batch for batch, _ in steps]


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_with_other_ranks_keeps_the_global_batches(packed, workers):
    def loaders(ranks, size):
        streams = [
            PackedStream(packed, batch_size=size, rank=r, world_size=ranks) for r in range(ranks)
        ]
        return [
            batches(stream, size, StatefulDataLoader, num_workers=workers) for stream in streams
        ]

    def global_batches(found):
        return [sorted(flat(step)) for step in zip(*found, strict=True)]

    old = loaders(2, 6)[1]
    state = next(old.state_dict() for step, _ in enumerate(old, 1) if step == 3)
    for loader in (new := loaders(3, 4)):
        loader.load_state_dict(state)
    assert global_batches(new) == global_batches(loaders(2, 6))[3:]
    with pytest.raises(defrag.DefragError, match="another global batch size"):
        PackedStream(packed, batch_size=5).load_state_dict(
            PackedStream(packed, batch_size=4).state_dict()
        )


def test_recutting_keeps_every_token_and_boundary(packed):
    (chunks, spans), dataset = load(packed.path), PackedDataset(packed, chunk_size=512)
    for row in (0, 7):
        parts = [dataset[row + part * len(packed)] for part in range(4)]
        assert np.array_equal(np.concatenate([part["input_ids"] for part in parts]), chunks[row])
        ends = np.cumsum([n for part in parts for n in part["fragment_lens"]])
        assert set(ends) - {512, 1024, 1536} == {
            s["offset"] + s["length"] for s in spans if s["chunk"] == row
        } - {512, 1024, 1536}
    with pytest.raises(defrag.DefragError, match="does not divide"):
        PackedDataset(packed, chunk_size=500)


def test_a_recut_sample_and_padding_carry_the_kept_fields(pack):
    records = [{"text": text, "tag": text[0]} for text in ("aaaa", "bbbb")]
    folder = pack(records, 16, strategy="best-fit", keep_field="tag")
    (a, b), tags = folder[0].spans["doc"].tolist(), folder[0].fields["tag"]
    samples = list(PackedDataset(folder, chunk_size=4, pad_to=5))
    assert [s["fragment_lens"] for s in samples] == [[4], [1, 3], [2], [], []]
    assert [s["fragment_groups"] for s in samples] == [[0], [0, 1], [0], [], []]
    assert [s["docs"] for s in samples] == [[a], [a, b], [b], [], []]
    assert [s["tag"] for s in samples] == [tags[:1], tags, tags[1:], [], []]
    assert [s["chunk"] for s in samples] == [0, 0, 0, 0, -1]
    assert samples[-1]["input_ids"].tolist() == [EOS] * 4


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), min_size=2, max_size=4),
    st.integers(0, 5),
    st.data(),
)
def test_blend_proportions_hold_in_every_range_of_positions(corpora, seed, data):
    sizes, weights = map(np.array, zip(*corpora, strict=True))
    for exhausted in ("stop", "repeat", "reweigh"):
        blend = Blend([[size] for size in sizes], weights, exhausted, seed)
        corpus, chunk = blend.chunks_at_positions(0, len(blend), 1)
        first, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(blend))] * 2)))
        assert all(
            map(
                np.array_equal,
                blend.chunks_at_positions(first, stop, 1),
                (corpus[first:stop], chunk[first:stop]),
            )
        )
        uses = [np.bincount(chunk[corpus == i], minlength=size) for i, size in enumerate(sizes)]
        assert all(len(u) == size and np.ptp(u) <= 1 for u, size in zip(uses, sizes, strict=True))
        assert any((u == 1).all() for u in uses)
        assert exhausted == "repeat" or max(u.max() for u in uses) == 1
        assert exhausted == "stop" or min(u.min() for u in uses) == 1
        if exhausted != "reweigh":
            counts = np.bincount(corpus[first:stop], minlength=len(sizes))
            assert abs(counts - (stop - first) * weights / weights.sum()).max() < len(sizes)


def test_a_blend_marks_and_reports_its_corpora(pack):
    folders = [pack([letter * 15] * count, 16) for letter, count in (("a", 30), ("b", 30))]
    with pytest.raises(defrag.DefragError, match="20 of 60 chunks would go unused"):
        PackedStream(folders, weights=[3, 1], batch_size=1)
    assert len(PackedDataset(folders, weights=[1, 1])) == 60
    dataset = PackedDataset(folders, weights=[3, 1], exhausted="stop")
    seen = Counter((sample["corpus_idx"], chr(sample["input_ids"][0])) for sample in dataset)
    assert seen == {(0, "a"): 30, (1, "b"): dataset.shares()[1]["chunks"]}
    assert dataset.shares()[1]["actual"] == pytest.approx(0.25, abs=0.02)
    with pytest.raises(defrag.DefragError, match="has a different tokenizer"):
        PackedDataset([folders[0], pack(["a"], 16, GPT2)])


@pytest.mark.parametrize("strategy", ["related", "random", "pad"])
@pytest.mark.parametrize("source", ["files", "list"])
def test_on_the_fly_loses_nothing_in_workers_and_ranks(records, tmp_path, strategy, source):
    texts = [*(record["text"] for record in records), "x", "", "long " * 900]
    files = [
        write(tmp_path / f"{i}.jsonl", jsonl({"text": t} for t in texts[i::3])) for i in range(3)
    ]
    options = {
        "tokenizer": "bytes",
        "chunk_size": 2048,
        "batch_size": 3,
        "buffer_size": 250,
        "world_size": 2,
    }
    streams = [
        OnTheFlyStream(files if source == "files" else texts, strategy=strategy, rank=r, **options)
        for r in (0, 1)
    ]
    found = [list(batches(stream, 3, num_workers=2)) for stream in streams]
    rows = flat(found[0]) + flat(found[1])
    assert len(found[0]) == len(found[1])
    assert Counter(t for row in rows for t in row) == Counter(
        t for ids in byte_ids(texts) for t in ids
    )
    if strategy == "related":
        topic_of = {record["text"].encode(): record["topic"] for record in records}
        topics = [
            [topic_of.get(part) for part in bytes(t % EOS for t in row).split(b"\0")[:-1]]
            for row in rows
        ]
        assert np.mean([a == b for row in topics for a, b in pairwise(row)]) > 0.7


def test_a_fork_after_tokenizing_does_not_hang(records):
    stream = OnTheFlyStream(records, tokenizer=GPT2, chunk_size=512, batch_size=4)
    tokens = [
        Counter(t for row in flat(batches(stream, 4, num_workers=n, timeout=60 * n)) for t in row)
        for n in (0, 2)
    ]
    assert tokens[0] == tokens[1] and tokens[0][50256] == len(records)


def test_jsonl_random_access_notices_a_change(tmp_path):
    files = [
        write(tmp_path / "a.jsonl", '\ufeff{"n": 0}\n\n{"n": 1}'),
        write(tmp_path / "b.jsonl", jsonl([{"n": 2}])),
    ]
    lines = JsonlRecords(files, cache=tmp_path / "cache")
    assert [lines[i]["n"] for i in (2, 0, -2)] == [2, 0, 1]
    saved = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}
    assert len(JsonlRecords(files, cache=tmp_path / "cache")) == 3
    assert saved == {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}
    write(files[0], jsonl([{"n": 77}]))
    with pytest.raises(defrag.DefragError, match="has changed"):
        lines[0]
    assert list(JsonlRecords(files, cache=tmp_path / "cache")) == [{"n": 77}, {"n": 2}]


# A real run with small shards, which waits before its third until the file `go` exists.
SLOW_WRITER = """
import os, sys, time, defrag
from defrag.folder import write as writing
gather, writing.chunks_per_shard = writing.gather_shard, lambda *_: 10
def held(place, layout, shard, *tokens):
    while shard == 2 and not os.path.exists("go"):
        time.sleep(0.05)
    return gather(place, layout, shard, *tokens)
writing.gather_shard = held
defrag.pack(sys.argv[1], "out", tokenizer="bytes", chunk_size=2048, workers=1)
"""


@pytest.mark.parametrize("outcome", ["finishes", "dies", "stalls"])
def test_training_follows_a_folder_that_is_being_written(tmp_path, corpus, packed, outcome):
    with subprocess.Popen([sys.executable, "-c", SLOW_WRITER, corpus], cwd=tmp_path) as writer:
        try:
            samples = iter(PackedStream(tmp_path / "out", batch_size=1, follow=120))
            early = [next(samples) for _ in range(20)]
            assert not (tmp_path / "out/manifest.json").exists()
            if outcome == "finishes":
                (tmp_path / "go").touch()
                assert real([*early, *samples]) == real(PackedDataset(packed))
                assert writer.wait() == 0
            elif outcome == "dies":
                writer.kill()
                with pytest.raises(defrag.DefragError, match="died"):
                    next(samples)
            else:
                with pytest.raises(defrag.DefragError, match="waited 1 s for shard 2"):
                    PackedDataset(tmp_path / "out", follow=1)[20]
        finally:
            writer.kill()


def test_on_the_fly_refuses_a_dict_and_a_generator_shared_by_workers():
    options = {"tokenizer": "bytes", "chunk_size": 16, "batch_size": 1}
    with pytest.raises(defrag.DefragError, match="not dict"):
        OnTheFlyStream({"train": ["a text"]}, **options)
    stream = OnTheFlyStream((text for text in ["a text"]), **options)
    with pytest.raises(defrag.DefragError, match="cannot be shared"):
        list(DataLoader(stream, num_workers=2))


@pytest.mark.parametrize("source", ["file", "list", "generator"])
def test_on_the_fly_refuses_a_misspelled_field_but_accepts_one_that_appears_late(
    records, tmp_path, source
):
    rows = [*records[:40], {"text": "late", "shelf": 1}]

    def samples(field):
        given = {"file": write(tmp_path / "a.jsonl", jsonl(rows)), "list": rows}.get(
            source, iter(rows)
        )
        options = {"chunk_size": 512, "batch_size": 1, "buffer_size": 10, "within": field}
        return list(OnTheFlyStream(given, tokenizer="bytes", **options))

    assert samples("shelf")
    with pytest.raises(defrag.DefragError, match="no record has a value in the field 'shelv'"):
        samples("shelv")


@pytest.mark.parametrize("workers", [0, 2])
def test_the_stream_keeps_adjacent_sets_whole_across_buffers_and_workers(workers):
    records = [{"set": i // 7, "n": -i, "text": f"{i:03d}"} for i in range(700)]
    options = {"keep_together": "set", "order_by": "n", "buffer_size": 256}
    stream = OnTheFlyStream(records, tokenizer="bytes", chunk_size=64, batch_size=1, **options)
    found = []
    for sample in DataLoader(stream, None, num_workers=workers):
        texts = sample["input_ids"][: sum(sample["fragment_lens"])].reshape(-1, 7, 4)[:, :, :3]
        found += [[int(bytes(text)) for text in own] for own in texts.tolist()]
    assert sorted(found) == [list(range(i + 6, i - 1, -1)) for i in range(0, 700, 7)]


def test_the_stream_warns_once_when_it_splits_a_keep_together_set(caplog):
    records = [{"set": i % 60 // 3, "text": "a"} for i in range(120)]
    options = {"keep_together": "set", "buffer_size": 12}
    list(OnTheFlyStream(records, tokenizer="bytes", chunk_size=64, batch_size=1, **options))
    assert caplog.text.count("lies in several buffers") == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("on_the_fly", [False, True])
def test_a_state_saved_at_the_end_of_an_epoch_does_not_shorten_the_next_epoch(
    pack, workers, on_the_fly
):
    def opened():
        options = {"tokenizer": "bytes", "chunk_size": 8, "strategy": "pad"}
        stream = (
            OnTheFlyStream(texts, batch_size=2, **options)
            if on_the_fly
            else PackedStream(folder, batch_size=2)
        )
        return stream, StatefulDataLoader(stream, 2, num_workers=workers, collate_fn=list)

    folder = pack(texts := list("abcdef"), strategy="pad")
    _, loader = opened()
    state = [loader.state_dict() for _ in loader][-1]
    stream, loader = opened()
    loader.load_state_dict(state)
    stream.set_epoch(1)
    assert [sample["epoch"] for batch in loader for sample in batch] == [1] * 6


def test_a_rank_whose_last_batch_is_padding_collates_a_kept_field():
    records = [{"text": letter * 7, "tag": letter} for letter in "abc"]
    options = {"tokenizer": "bytes", "chunk_size": 8, "keep_field": "tag", "world_size": 2}
    found = []
    for rank in (0, 1):
        stream = OnTheFlyStream(records, batch_size=1, rank=rank, **options)
        found += DataLoader(stream, collate_fn=Collator(extras=["tag"]))
    *filled, padding = found
    assert padding["tag"] == [[]] and padding["labels"].tolist() == [[-100] * 8]
    assert sorted((batch["tag"], batch["input_ids"][0, 0].item()) for batch in filled) == [
        ([[letter]], ord(letter)) for letter in "abc"
    ]


def test_a_stream_over_a_packed_folder_inherits_its_keep_together_sets(pack):
    records = [{"set": i % 20, "text": f"{i:03d}"} for i in range(100)]
    folder = pack(records, 64, keep_together="set")

    def groups(**options):
        found = []
        for sample in OnTheFlyStream(folder, chunk_size=48, batch_size=1, **options):
            texts = sample["input_ids"][: sum(sample["fragment_lens"])].reshape(-1, 4)[:, :3]
            numbers = np.array([int(bytes(text)) for text in texts.tolist()])
            of_text = np.array(sample["fragment_groups"])
            found += [sorted(numbers[of_text == group]) for group in np.unique(of_text)]
        return sorted(found)

    sets = [list(range(first, 100, 20)) for first in range(20)]
    assert groups() == sets != groups(keep_together="")


@pytest.mark.parametrize("kind", ["dataset", "followed", "stream", "on the fly", "with a file"])
def test_a_validation_folder_is_refused_beside_training_data(pack, corpus, kind):
    training = pack(corpus, 2048, validation="10%").path
    held_out = training.with_name(f"{training.name}-valid")

    def opened(*folders):
        if kind == "dataset":
            return PackedDataset(folders)
        if kind == "followed":
            return PackedDataset(folders, follow=1)
        if kind == "stream":
            return PackedStream(folders, batch_size=1)
        return OnTheFlyStream(list(folders), chunk_size=2048, batch_size=1)

    other = corpus if kind == "with a file" else training
    for folders in ((other, held_out), (held_out, other)):
        with pytest.raises(defrag.DefragError, match="-valid is held out"):
            opened(*folders)
    for alone in (training, held_out):
        tokens = sum(span["length"] for span in load(alone)[1])
        assert sum(map(len, real(opened(alone)))) == tokens


def test_a_stream_keeps_its_scratch_folder_through_workers_and_then_removes_it(
    corpus, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        stream = OnTheFlyStream(corpus, tokenizer="bytes", chunk_size=2048, batch_size=1, limit=20)
    assert flat(batches(stream, 1, num_workers=2))
    (scratch,) = tmp_path.glob("defrag-*")
    del stream
    gc.collect()
    assert not scratch.exists()


def test_following_a_finished_blend_gives_its_sources(pack, tmp_path):
    defrag.shuffle([pack([letter * 15] * 3, 16) for letter in "ab"], tmp_path / "blend")
    samples = PackedDataset(tmp_path / "blend", follow=1)
    seen = Counter((sample["corpus_idx"], chr(sample["input_ids"][0])) for sample in samples)
    assert seen == {(0, "a"): 3, (1, "b"): 3}
