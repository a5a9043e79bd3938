"""Each export is read back by its trainer's own reader, where one installs."""

import json
import os
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from support import EOS, byte_ids, cli, data_files, load, members, topical, unpack, write

import defrag
from defrag import DefragError

pytestmark = pytest.mark.filterwarnings("ignore")


def real_rows(folder):
    chunks, spans = load(folder.path)
    counts = np.bincount([s["chunk"] for s in spans], [s["length"] for s in spans]).astype(int)
    return [row[:n].tolist() for row, n in zip(chunks, counts, strict=True)]


def group_lengths(folder):
    rows = [Counter() for _ in range(len(folder))]
    for span in load(folder.path)[1]:
        rows[span["chunk"]][span["group"]] += span["length"]
    return [list(row.values()) for row in rows]


@pytest.mark.parametrize("pad_id", [None, 258])
def test_megatron_keeps_chunks_whole_and_padding_out_of_the_loss(pack, corpus, tmp_path, pad_id):
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    folder, prefix = pack(corpus, 1024, pad_id=pad_id, fill=0.9), str(tmp_path / "data")
    assert (
        "--eod-mask-loss" in cli("export", folder.path, "--format", "megatron", "-o", prefix).stdout
    )
    indexed, rows = IndexedDataset(prefix), real_rows(folder)
    assert np.array_equal(np.stack(indexed[:]), load(folder.path)[0])

    tokenizer = SimpleNamespace(
        vocab_size=260, eod=EOS, unique_identifiers={}, **({"pad": pad_id} if pad_id else {})
    )
    config = GPTDatasetConfig(
        random_seed=1, sequence_length=1024, blend=([prefix], None), split="1,0,0", tokenizer=tokenizer,
        reset_position_ids=False, reset_attention_mask=False, eod_mask_loss=True, create_attention_mask=False,
    )  # fmt: skip
    samples = GPTDataset(
        indexed, prefix, np.arange(len(indexed), dtype=np.int32), None, Split.train, config
    )
    unseen = {tuple(row[:60]): row for row in rows}
    for number in range(len(samples)):
        sample = samples[number]
        row = unseen.pop(tuple(sample["tokens"][:60].tolist()))
        assert sample["tokens"][: len(row)].tolist() == row
        expected = [token != EOS for token in row] + [0] * (1024 - len(row))
        expected[-1] = expected[-1] or (bool(pad_id) and len(row) < 1024)  # as the export warns
        assert sample["loss_mask"].tolist() == expected
    assert len(unseen) == 1
    with pytest.raises(DefragError, match="index of an earlier export"):
        defrag.export(folder, prefix, format="megatron", overwrite=True)


@pytest.mark.parametrize(
    ("format_name", "name", "code"), [("megatron", "a", 4), ("minillm", "a/train_0", 9)]
)
def test_ids_beyond_uint16_do_not_wrap(pack, wide_tokenizer, tmp_path, format_name, name, code):
    defrag.export(
        pack([[69_999, 65_536, 5]], 4, wide_tokenizer), tmp_path / "a", format=format_name
    )
    assert (tmp_path / f"{name}.idx").read_bytes()[17] == code
    assert np.fromfile(tmp_path / f"{name}.bin", "<u4").tolist() == [69_999, 65_536, 5, 0]
    assert unpack(pack(tmp_path / name, 4, wide_tokenizer).path) == {0: [69_999, 65_536, 5, 0]}


def test_a_parquet_export_opens_in_hugging_face_datasets(packed, tmp_path):
    import datasets

    defrag.export(packed, tmp_path / "a.parquet", format="parquet")
    rows = datasets.load_dataset(
        "parquet", data_files=str(tmp_path / "a.parquet"), split="train", cache_dir=tmp_path
    )[:]
    assert rows["input_ids"] == real_rows(packed) and rows["seq_lengths"] == group_lengths(packed)
    for ids, labels, lengths in zip(
        rows["input_ids"], rows["labels"], rows["seq_lengths"], strict=True
    ):
        assert labels == [
            -100 if i in np.cumsum([0, *lengths]) else token for i, token in enumerate(ids)
        ]


@pytest.fixture(scope="module")
def exact(corpus, tmp_path_factory):
    output = tmp_path_factory.mktemp("exact") / "out"
    return defrag.pack(corpus, output, tokenizer="bytes", chunk_size=2048, exact=True)


@pytest.mark.parametrize("format_name", ["minillm", "nanotron", "pt-batches"])
def test_padding_that_cannot_be_masked_is_refused(packed, tmp_path, format_name):
    with pytest.raises(DefragError, match=r"train on the padding.*--exact --drop-last"):
        defrag.export(packed, tmp_path / "x", format=format_name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("chunk_size", [256, 257])
def test_the_advice_for_nanotron_has_a_chunk_size_of_one_token_more(pack, tmp_path, chunk_size):
    with pytest.raises(DefragError, match="-o NEW --chunk-size 257 --exact --drop-last"):
        defrag.export(pack(["a" * 200] * 3, chunk_size), tmp_path / "x", format="nanotron")


def test_an_exact_folder_with_several_last_chunks_is_told_to_drop_them(pack, tmp_path):
    folder = pack([{"text": "a", "lang": lang} for lang in "xy"], 8, within="lang", exact=True)
    with pytest.raises(DefragError, match=r"run the command .* again, with .*--drop-last"):
        defrag.export(folder, tmp_path / "x", format="minillm")


@pytest.mark.parametrize("attention", ["document", "group", "chunk"])
@pytest.mark.parametrize("has_prompts", [False, True])
def test_megatron_bridge_rows_train_on_the_collators_labels(pack, tmp_path, attention, has_prompts):
    import pyarrow.parquet as pq

    from defrag.training import Collator, PackedDataset

    records = topical(70, topics=3, words=(8, 20))
    if has_prompts:
        records = [{"prompt": row["text"][:20], "completion": row["text"][20:]} for row in records]
    folder = pack(records, 512)
    path = tmp_path / "x.idx.parquet"
    defrag.export(folder, path, format="megatron-bridge", attention=attention)
    table = pq.read_table(path)
    assert [str(field.type.value_type) for field in table.schema] == ["int32", "int8", "int32"]
    assert table["input_ids"].to_pylist() == real_rows(folder)

    expected_rows = {}
    for sample in PackedDataset(folder):
        batch = Collator(attention=attention)([sample])
        expected_rows[tuple(batch["input_ids"][0, :60].tolist())] = batch
    for row in table.to_pylist():
        ids = np.array(row["input_ids"])
        batch = expected_rows.pop(tuple(ids[:60].tolist()))
        positions = batch["position_ids"][0, : len(ids)]
        assert row["seq_start_id"] == np.flatnonzero(positions == 0).tolist()
        # The reader pairs each position's mask with the next token as its label.
        labels = np.where(row["loss_mask"][:-1], ids[1:], -100)
        assert labels.tolist() == batch["labels"][0, 1 : len(ids)].tolist()
        assert row["loss_mask"][-1] == 0
    assert not expected_rows


def test_chunks_that_async_dataset_would_skip_are_refused(pack, tmp_path):
    with pytest.raises(DefragError, match="would skip"):
        defrag.export(pack([[2] * 66], 67), tmp_path / "x", format="pt-batches")


def test_a_nanotron_export_opens_in_datatrove(exact, tmp_path):
    from datatrove.utils.dataset import DatatroveFolderDataset

    defrag.export(exact, tmp_path / "ds", format="nanotron")
    dataset = DatatroveFolderDataset(str(tmp_path / "ds"), 2047, return_positions=True)
    chunks = load(exact.path)[0]
    assert len(dataset) == len(chunks)
    for number, lengths in enumerate(group_lengths(exact)):
        assert np.array_equal(dataset[number]["input_ids"], chunks[number])
        expected = [place for n in lengths for place in range(n)][:2047]
        assert dataset[number]["positions"][: len(expected)].tolist() == expected
    assert (tmp_path / "ds/00000.ds.metadata").read_text().splitlines()[:2] == [
        "bytes|2",
        str(chunks.size),
    ]


def test_a_bin_export_has_a_loss_mask_and_is_not_overwritten_by_default(packed, tmp_path):
    defrag.export(packed, tmp_path / "a.bin", format="bin")
    assert np.array_equal(
        np.fromfile(tmp_path / "a.bin", "<u2").reshape(-1, 2048), load(packed.path)[0]
    )
    mask = np.fromfile(tmp_path / "a.mask.bin", bool).reshape(-1, 2048)
    assert mask.sum(axis=1).tolist() == [len(row) - 1 for row in real_rows(packed)]
    with pytest.raises(DefragError, match="--overwrite"):
        defrag.export(packed, tmp_path / "a", format="bin")
    with pytest.raises(DefragError, match="cannot carry attention"):
        defrag.export(packed, tmp_path / "b", format="minillm", attention="group")
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "a.mask.bin"]


def test_exported_pt_batches_can_be_packed_again(exact, pack, tmp_path):
    defrag.export(exact, tmp_path / "pt", format="pt-batches", batch_size=3)
    defrag.export(exact, tmp_path / "pt", format="pt-batches", batch_size=50, overwrite=True)
    files = sorted((tmp_path / "pt/1/00000").iterdir())
    assert [file.name for file in files] == [f"0000000{n}.pt" for n in range(3)]
    assert [row["input_ids"] for file in files for row in torch.load(file)] == load(exact.path)[
        0
    ].tolist()
    assert list(unpack(pack(tmp_path / "pt", 2048, strategy="pad").path).values()) == real_rows(
        exact
    )
    torch.save([{"input_ids": SimpleNamespace()}], files[1])
    with pytest.raises(DefragError, match=r"00000001\.pt: The file is not a plain list"):
        pack(tmp_path / "pt", 2048)


def test_a_masked_export_keeps_row_ids_and_masks_at_the_given_rates(pack, tmp_path):
    rows = np.random.default_rng(0).integers(250, 258, (400, 3 + 64)).astype("u2")
    folder = pack(write(tmp_path / "0.npy", rows.tobytes()), 64, format="id-rows", strategy="pad")
    options = {
        "format": "masked",
        "mask_token": "<mask>",
        "mask_p": 0.3,
        "random_p": 0.1,
        "keep_p": 0.1,
    }
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        defrag.export(folder, tmp_path / name, seed=seed, **options)
    a, b, c = (np.fromfile(tmp_path / name / "0.npy", "u2").reshape(400, -1) for name in "abc")
    assert np.array_equal(a, b) and not np.array_equal(a, c)
    ids, inputs, targets, chosen = np.hsplit(a, [3, 67, 131])
    assert sorted(np.hstack([ids, targets]).tolist()) == sorted(rows.tolist())
    ordinary, chosen = targets < 256, chosen.astype(bool)
    assert not chosen[~ordinary].any() and (inputs == targets)[~chosen].all()
    shares = [
        (part & chosen)[ordinary].mean()
        for part in (inputs == 259, (inputs < 256) & (inputs != targets), inputs == targets)
    ]
    assert shares == pytest.approx([0.3, 0.1, 0.1], abs=0.012)


def exported_ids(path):
    import pyarrow.parquet as pq

    return [row["doc_ids"] for row in pq.read_table(f"{path}.parquet").to_pylist()]


def test_a_budget_is_filled_to_within_one_chunk(pack, corpus, tmp_path):
    folder = pack(corpus, 256)
    result = defrag.export(folder, tmp_path / "a", format="bin", budget="50k tokens")
    (output,) = result["outputs"]
    assert 50_000 - 256 < output["tokens"] <= 50_000
    assert (tmp_path / "a.bin").stat().st_size == output["chunks"] * 512
    assert output["chunks"] + result["left_out"]["chunks"] == len(folder)
    with pytest.raises(DefragError, match="but the folder has only"):
        defrag.export(folder, tmp_path / "b", format="bin", budget="1Btokens")


@pytest.mark.parametrize("seed", range(3))
def test_a_budget_skips_chunks_that_remove_has_emptied(pack, tmp_path, seed):
    whole = pack([{"id": name, "text": name * 7} for name in "abcdefghij"], 8)
    thinned = tmp_path / "thinned"
    defrag.remove(whole, thinned, ids=list("abcdefg"))
    result = defrag.export(thinned, tmp_path / "x", format="parquet", budget="3chunks", seed=seed)
    assert sorted(exported_ids(tmp_path / "x")) == [["h"], ["i"], ["j"]]
    assert result["left_out"] == {"chunks": 7, "tokens": 0}
    with pytest.raises(DefragError, match=r"but the folder has only 3\."):
        defrag.export(thinned, tmp_path / "y", format="parquet", budget="4chunks")


def test_an_export_does_not_need_the_content_hash_files(pack, tmp_path):
    folder = pack(topical(20))
    defrag.export(folder, tmp_path / "before", format="parquet", budget="5chunks")
    (hashes_file,) = folder.path.glob("hashes-*")
    hashes_file.unlink()
    defrag.export(folder.path, tmp_path / "after", format="parquet", budget="5chunks")
    assert (tmp_path / "after.parquet").read_bytes() == (tmp_path / "before.parquet").read_bytes()


def test_per_source_writes_one_output_for_each_value_of_within(pack, tmp_path):
    rows = [{**record, "lang": ["en", "../de"][i % 3 == 0]} for i, record in enumerate(topical(90))]
    result = defrag.export(
        pack(rows, 1024, within="lang"), tmp_path / "x/a", format="parquet", per_source=True
    )
    for part in result["outputs"]:
        of_source = [row for row in rows if row["lang"] == part["source"]]
        assert sorted(i for ids in exported_ids(part["path"]) for i in ids) == sorted(
            row["id"] for row in of_source
        )
        assert part["tokens"] == sum(len(row["text"]) + 1 for row in of_source)
    assert sorted(os.listdir(tmp_path / "x")) == ["a-_de.parquet", "a-en.parquet"]


def test_shuffle_reshards_a_folder_and_keeps_each_chunks_spans(packed, tmp_path):
    cli("shuffle", packed.path, "-o", tmp_path / "a", "--shard-chunks", 7, "--seed", 3)
    again = defrag.shuffle(tmp_path / "a", tmp_path / "b", shard_chunks=40)
    assert len(data_files(tmp_path / "a")) == 2 * -(-len(packed) // 7)
    assert unpack(tmp_path / "a") == unpack(again.path) == unpack(packed.path)
    assert members(again.path) != members(packed.path)
    assert sorted(members(again.path, "chunk", "group")) == sorted(
        members(packed.path, "chunk", "group")
    )
    assert again.report() == packed.report()
    assert data_files(
        defrag.shuffle(packed, tmp_path / "c", shard_chunks=7, seed=3).path
    ) == data_files(tmp_path / "a")


def test_shuffles_are_uniform(pack, tmp_path):
    from defrag.support.arrays import permute_positions

    orders = Counter(tuple(permute_positions(np.arange(4), 4, seed)) for seed in range(720))
    assert len(orders) == 24 and stats.chisquare(list(orders.values())).pvalue > 0.001
    folder = pack([[i % 250, i // 250] for i in range(4000)], 3)
    old = {docs[0]: row for row, docs in enumerate(members(folder.path))}
    came_from = np.array(
        [
            old[docs[0]]
            for docs in members(defrag.shuffle(folder, tmp_path / "a", shard_chunks=500).path)
        ]
    )
    for a, b in ((np.arange(4000), came_from), (came_from[:-1], came_from[1:])):
        assert stats.chi2_contingency(np.histogram2d(a, b, 8)[0]).pvalue > 0.001


def test_a_blend_follows_its_weights_and_counts_repeats_in_its_ledger(pack, tmp_path):
    texts = [[f"{letter}{i:02d}" for i in range(count)] for letter, count in (("a", 60), ("b", 10))]
    folders = [pack(part, 4) for part in texts]
    done = cli(
        "shuffle",
        *(f.path for f in folders),
        "-o",
        tmp_path / "mix",
        "--weights",
        "2,1",
        "--exhausted",
        "repeat",
        "--json",
    )
    (chunks, spans), ledger = load(tmp_path / "mix"), json.loads(done.stdout)["ledger"]
    assert all(chunks[s["chunk"]].tolist() == byte_ids(texts[s["source"]])[s["doc"]] for s in spans)
    counts = Counter(span["source"] for span in spans)
    assert counts[0] == 60 and abs(counts[1] - 30) <= 1
    assert (ledger["tokens_in"], ledger["tokens_repeated"]) == (280, 4 * (counts[1] - 10))
    outputs = defrag.export(
        tmp_path / "mix", tmp_path / "each", format="megatron", per_source=True
    )["outputs"]
    assert [part["chunks"] for part in outputs] == [counts[0], counts[1]]
    assert "source 1" in cli("report", tmp_path / "mix").stdout
    with pytest.raises(DefragError, match="a different chunk size"):
        defrag.shuffle([folders[0], pack(["a"], 8)], tmp_path / "bad")


@pytest.mark.parametrize(("kept", "column"), [([], "source"), (["source"], "source_name")])
def test_rows_of_a_blend_name_their_source(pack, tmp_path, kept, column):
    import pyarrow.parquet as pq

    folders = [
        pack([{"text": letter * 3, "source": "web"}] * 5, 8, keep_field=kept) for letter in "ab"
    ]
    defrag.export(defrag.shuffle(folders, tmp_path / "mix"), tmp_path / "x", format="parquet")
    rows = pq.read_table(tmp_path / "x.parquet").to_pylist()
    assert len(rows) == 6
    for row in rows:
        number, count = b"ab".index(row["input_ids"][0]), len(row["doc_ids"])
        assert (row["corpus_idx"], row[column]) == (number, f"packed-{number}")
        assert not kept or row["source"] == ["web"] * count


def test_shuffle_and_export_refuse_a_shard_with_a_wrong_checksum(pack, tmp_path):
    folder = pack(["some words"] * 20, 32)
    data = bytearray((path := folder.path / "chunks-00000.npy").read_bytes())
    data[-64] ^= 1
    path.write_bytes(data)
    with pytest.raises(DefragError, match="checksum"):
        defrag.shuffle(folder, tmp_path / "a")
    with pytest.raises(DefragError, match="checksum"):
        defrag.export(folder, tmp_path / "b", format="bin")


@pytest.mark.parametrize("attention", ["document", None])
def test_a_nanotron_export_gives_document_attention_and_warns_unless_that_was_asked_for(
    pack, corpus, tmp_path, caplog, attention
):
    from datatrove.utils.dataset import DatatroveFolderDataset

    folder = pack(corpus, 1024, exact=True, drop_last=True)
    defrag.export(folder, tmp_path / "ds", format="nanotron", attention=attention)
    how = {"return_positions": True, "positions_from_eos_token_id": EOS}  # as run_train.py has it
    rows = DatatroveFolderDataset(str(tmp_path / "ds"), 1023, **how)
    for number, chunk in enumerate(folder):
        assert (
            np.flatnonzero(rows[number]["positions"] == 0).tolist()
            == chunk.spans["offset"].tolist()
        )
    assert ("cannot give group attention" in caplog.text) == (attention is None)
    assert "tokenizer's name, 'bytes', is what nanotron will try to load" in caplog.text


def test_an_export_refuses_rows_that_longalign_would_truncate(pack, tmp_path):
    def exported(name, *examples):
        folder = pack([{"input_ids": ids, "labels": ids} for ids in examples], 16)
        defrag.export(folder, tmp_path / name, format="sorted")
        return (np.load(tmp_path / name / f"{n}_sort.npy") for n in ("inputs", "labels"))

    for ids, labels in zip(*exported("valid", [9, 3, 8, 7], [5, 4]), strict=True):
        assert (labels[ids.argmin() :] < 0).all()
    with pytest.raises(DefragError, match="targets would be lost"):
        exported("zeros", [9, 0, 8, 7])

    defrag.export(pack(["a"], 32_768), tmp_path / "stock", format="longalign")
    short = pack(["a"], 64)
    with pytest.raises(DefragError, match="--longalign-length 64"):
        defrag.export(short, tmp_path / "short", format="longalign")
    assert not (tmp_path / "short").exists()
    defrag.export(short, tmp_path / "short", format="longalign", longalign_length=64)
