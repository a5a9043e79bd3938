"""With --attention group, trainers that cut attention at each EOS see the collator's groups."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from support import EOS, GPT2, load, topical

import defrag
from defrag import DefragError
from defrag.training import Collator, PackedDataset

pytestmark = pytest.mark.filterwarnings("ignore")

NEWLINE = 10
GROUPS = {"attention": "group", "separator": "\n"}
#: Short documents on three topics, and two that are longer than a chunk.
RECORDS = topical(90, topics=3, words=(8, 20)) + topical(2, words=(120, 150), seed=1)


def read_chunks(path, chunk_size):
    return np.fromfile(path, "<u2").reshape(-1, chunk_size)


def collate_each_chunk(folder):
    """Return the collator's batch of each chunk under group attention, in the folder's order."""
    dataset = PackedDataset(folder)
    collator = Collator(attention="group")
    return [collator([dataset[number]]) for number in range(len(dataset))]


@pytest.mark.parametrize(
    "options", [{}, {"pad_id": 258, "bos": True}, {"exact": True}, {"strategy": "path"}], ids=str
)
def test_megatrons_own_masks_are_those_of_the_collator(pack, tmp_path, options):
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    folder = pack(RECORDS, 512, threshold=0.15, **options)
    assert folder.report()["packed"]["related_context"] > 0.2
    prefix = str(tmp_path / "data")
    notes = defrag.export(folder, prefix, format="megatron", **GROUPS)["notes"]
    assert "--reset-position-ids --reset-attention-mask --eod-mask-loss" in " ".join(notes)

    indexed = IndexedDataset(prefix)
    config = GPTDatasetConfig(
        random_seed=1, sequence_length=512, blend=([prefix], None), split="1,0,0",
        tokenizer=SimpleNamespace(vocab_size=260, eod=EOS, unique_identifiers={}),
        reset_position_ids=True, reset_attention_mask=True, eod_mask_loss=True,
    )  # fmt: skip
    indices = np.arange(len(indexed), dtype=np.int32)
    samples = GPTDataset(indexed, prefix, indices, None, Split.train, config)
    assert len(samples) == len(folder) - 1

    number_of_row = {tuple(row.tolist()): number for number, row in enumerate(indexed[:])}
    batches = collate_each_chunk(folder)
    for index in range(len(samples)):
        sample = samples[index]
        number = number_of_row[tuple(sample["tokens"].tolist())]
        length = folder[number].spans["length"].sum()
        positions = batches[number]["position_ids"][0, :length].numpy()
        span_numbers = np.cumsum(positions == 0)
        may_see = np.tril(span_numbers[:, None] == span_numbers)
        assert np.array_equal(~sample["attention_mask"][0, :length, :length], may_see)
        assert np.array_equal(sample["position_ids"][:length], positions)
        has_label = batches[number]["labels"][0, 1:length] != -100
        assert np.array_equal(sample["loss_mask"][: length - 1], has_label)


def test_nanotrons_reader_restarts_positions_at_each_group(pack, tmp_path, caplog):
    from datatrove.utils.dataset import DatatroveFolderDataset

    folder = pack(RECORDS, 513, threshold=0.15, exact=True, drop_last=True)
    defrag.export(folder, tmp_path / "ds", format="nanotron", **GROUPS)
    rows = DatatroveFolderDataset(
        str(tmp_path / "ds"), 512, return_positions=True, positions_from_eos_token_id=EOS
    )
    for number, batch in enumerate(collate_each_chunk(folder)):
        assert rows[number]["positions"].tolist() == batch["position_ids"][0].tolist()
    assert "cannot give group attention" not in caplog.text


def test_both_splits_of_a_blend_say_what_was_replaced_and_change_nothing_else(pack, tmp_path):
    folders = [pack(RECORDS[half::2], 512, validation="40%", threshold=0.1) for half in (0, 1)]
    defrag.shuffle(folders, tmp_path / "mix", shard_chunks=3)
    defrag.shuffle([f"{folder.path}-valid" for folder in folders], tmp_path / "mix-valid")
    result = defrag.export(tmp_path / "mix", tmp_path / "x", format="bin", **GROUPS)

    for ending in ("", "-valid"):
        chunks, spans = load(tmp_path / f"mix{ending}")
        exported = read_chunks(tmp_path / f"x{ending}.bin", 512)
        is_changed = exported != chunks
        count = len(spans) - len({(span["chunk"], span["group"]) for span in spans})
        assert is_changed.sum() == count > 0
        assert set(chunks[is_changed]) == {EOS} and set(exported[is_changed]) == {NEWLINE}
        note = (
            f"In the output 'x{ending}', {count} EOS tokens (id 256) inside groups were "
            "replaced by '\\n' (id 10)."
        )
        assert note in result["notes"]

        mask = np.fromfile(tmp_path / f"x{ending}.mask.bin", bool).reshape(-1, 512)
        batches = collate_each_chunk(tmp_path / f"mix{ending}")
        assert mask.tolist() == [(batch["labels"][0] != -100).tolist() for batch in batches]


def test_the_default_separator_is_a_blank_line(pack, tmp_path):
    texts = ["Glaciers carve valleys.", "Melting glaciers carve more valleys."]
    folder = pack(texts, 32, GPT2, threshold=0.01)
    for name, separator, expected_id in (("a", None, 628), ("b", "\n", 198), ("c", "13", 13)):
        defrag.export(folder, tmp_path / name, format="bin", attention="group", separator=separator)
        (row,) = read_chunks(tmp_path / f"{name}.bin", 32)
        assert row[row != folder[0].tokens].tolist() == [expected_id]


def test_an_eos_in_the_middle_of_a_document_is_replaced_with_a_warning(pack, tmp_path, caplog):
    defrag.export(pack([[1, EOS, 2]], 6), tmp_path / "x", format="bin", **GROUPS)
    assert read_chunks(tmp_path / "x.bin", 6).tolist() == [[1, NEWLINE, 2, EOS, EOS, EOS]]
    assert "1 of the replaced EOS tokens stood in the middle of a document" in caplog.text


@pytest.mark.parametrize(
    ("records", "pack_options", "export_options", "message"),
    [
        (["a"], {}, {"attention": "group"}, "such as --separator 10 for a newline"),
        (["a"], {}, {"separator": NEWLINE}, "--separator needs --attention group"),
        (["a"], {}, GROUPS | {"format": "parquet"}, "--separator needs --attention group"),
        (["a"], {}, GROUPS | {"separator": "two tokens"}, "give a single token"),
        (["a"], {}, GROUPS | {"separator": EOS}, "the EOS or the padding"),
        (["a"], {"pad_id": 258}, GROUPS | {"separator": 258}, "the EOS or the padding"),
        (["a"], {"bos": True, "eos": "257"}, GROUPS, "as their BOS"),
        ([{"prompt": "a", "completion": "b"}], {}, GROUPS, "to end turns and answers"),
        (["a"], {}, {"attention": "document"}, "Leave --attention out"),
    ],
)
def test_what_cannot_be_given_is_refused(
    pack, tmp_path, records, pack_options, export_options, message
):
    folder = pack(records, 8, **pack_options)
    with pytest.raises(DefragError, match=message):
        defrag.export(folder, tmp_path / "x", **{"format": "bin"} | export_options)
    assert os.listdir(tmp_path) == [folder.path.name]


def test_a_group_without_an_eos_before_another_group_is_refused(pack, tmp_path):
    rows = np.array([[0, 0, 0, 1, 2, 3], [0, 0, 1, 4, 5, 6]], "u2")  # ready chunks get no EOS
    rows.tofile(tmp_path / "0.npy")
    ready_chunks = pack(tmp_path / "0.npy", 3, format="id-rows", strategy="pad")
    folder = pack(ready_chunks, 8, strategy="best-fit")
    with pytest.raises(DefragError, match=r"In chunk 0 .* does not end in an EOS"):
        defrag.export(folder, tmp_path / "x", format="megatron", **GROUPS)
    assert not list(tmp_path.glob("x*"))
