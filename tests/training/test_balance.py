"""Balancing evens out each step's attention costs, serves the same chunks, and can be resumed."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from support import load
from torch.utils.data import DataLoader

import defrag
from defrag.training import PackedDataset, PackedStream


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def packed(count):
        lengths = np.random.default_rng(count).integers(3, 63, count)
        options = {"tokenizer": "bytes", "chunk_size": 64, "strategy": "random"}
        return defrag.pack(["x" * n for n in lengths], tmp_path_factory.mktemp("b"), **options)

    return [packed(2500), packed(1500)]


def waiting(costs, ranks=8):
    """Return the mean ratio of a step's highest cost to its average cost. At 1, no rank waits."""
    steps = np.reshape(costs[: (len(costs) - 1) // ranks * ranks], (-1, ranks))
    return (steps.max(axis=1) / steps.mean(axis=1)).mean()


def costs_of(samples):
    return [np.square(sample["fragment_lens"]).sum() + 1 for sample in samples]


def names(samples):
    return [(s["corpus_idx"], s["chunk"], s["docs"]) for s in samples]


@pytest.mark.parametrize("size", [64, 32])
def test_balanced_steps_are_even_and_each_stretch_keeps_its_chunks(folders, size):
    options = {"weights": [3, 1], "exhausted": "stop", "chunk_size": size, "batch_size": 8}
    plain, even = (list(PackedStream(folders, balance=b, **options)) for b in (False, True))
    assert waiting(costs_of(even)) < 1.05 and waiting(costs_of(plain)) > 1.25
    for first in range(0, len(plain), 512):
        assert sorted(names(even[first : first + 512])) == sorted(names(plain[first : first + 512]))
    steps = np.reshape(costs_of(even)[:1536], (-1, 8)).mean(axis=1)
    assert np.ptp(np.convolve(steps, np.ones(64) / 64, "valid")) < 0.06 * steps.mean()


def test_a_balanced_stream_resumes_at_another_number_of_ranks(folders):
    whole = PackedStream(folders, batch_size=8, balance=True)
    whole.set_epoch(2)
    samples = iter(whole)
    for _ in range(70 * 8):
        next(samples)
    state, ranks = whole.state_dict(), []
    for rank in range(4):
        stream = PackedStream(folders, batch_size=2, rank=rank, world_size=4, balance=True)
        stream.load_state_dict(state)
        ranks.append(names(stream))
    assert [name for step in zip(*ranks, strict=True) for name in step] == names(samples)
    with pytest.raises(defrag.DefragError, match="another digest of the data or settings"):
        PackedStream(folders, batch_size=8).load_state_dict(state)


def test_trainer_reads_a_balanced_dataset_in_order(folders, tmp_path, caplog):
    from support import tiny_model
    from transformers import Trainer, TrainingArguments

    dataset = PackedDataset(folders[0], pad_to=8, balance=True)
    arguments = TrainingArguments(tmp_path, 8, train_sampling_strategy="sequential", use_cpu=True)
    loader = Trainer(
        tiny_model(), arguments, lambda s: {"s": costs_of(s)}, dataset
    ).get_train_dataloader()
    assert (
        waiting([cost for batch in loader for cost in batch["s"]]) < 1.03
        and "in order" not in caplog.text
    )
    list(DataLoader(PackedDataset(folders[0], pad_to=8, balance=True), 8, True, collate_fn=list))
    assert caplog.text.count("unless samples are read in order") == 1


def megatron(folder, length, split="1,0,0", fast=False, config=None, **options):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

    from defrag.training import MegatronPackedDataset

    config = GPTDatasetConfig(
        random_seed=1, sequence_length=length, blend=([str(folder.path)], None), split=split,
        tokenizer=SimpleNamespace(vocab_size=260, eod=256, unique_identifiers={}),
        reset_position_ids=False, reset_attention_mask=False, eod_mask_loss=False, **config or {},
    )  # fmt: skip
    config.fast_cache_load = fast
    kind = type("Own", (MegatronPackedDataset,), options)
    return BlendedMegatronDatasetBuilder(kind, [None] * 3, lambda: True, config).build()


@pytest.mark.filterwarnings("ignore")
def test_the_megatron_dataset_serves_the_epochs_of_a_folder_in_order(pack, records):
    folder = pack(records[:100], 1024, epochs=3)
    chunks, spans = load(folder)
    passes = [span["repeat"] for span in spans if span["offset"] == 0]
    stored = list(zip(passes, map(tuple, chunks[:, :500].tolist()), strict=True))
    samples = megatron(folder, 1024)[0]
    served = list(
        zip(passes, (tuple(sample["tokens"][:500].tolist()) for sample in samples), strict=True)
    )
    assert served != stored and sorted(served) == sorted(stored)


@pytest.mark.filterwarnings("ignore")
def test_the_megatron_dataset_supports_balance_align_and_fast_cache_load(folders):
    def spans(dataset):
        return [tuple(sample["cu_seqlens"].diff().tolist()) for sample in dataset]

    folder = folders[0]
    plain, even = megatron(folder, 64)[0], megatron(folder, 64, balance=True, global_batch=8)[0]
    assert Counter(spans(plain)) == Counter(spans(even))
    assert waiting([np.square(own).sum() for own in spans(even)]) < 1.03
    assert spans(megatron(folder, 64, fast=True)[0]) == spans(plain)
    with pytest.raises(defrag.DefragError, match="would train on text that it holds out"):
        megatron(folder, 64, "8,1,1")
    for sample, aligned in zip(plain, megatron(folder, 96, align=4, max_spans=12)[0], strict=True):
        assert aligned["cu_seqlens"].shape == (13,) and not (aligned["cu_seqlens"] % 4).any()
        for key in ("tokens", "labels", "position_ids"):
            assert aligned[key][aligned["loss_mask"] > 0].equal(
                sample[key][sample["loss_mask"] > 0]
            )
    with pytest.raises(defrag.DefragError, match="multiple of 4, and at least"):
        megatron(folder, 64, align=4)
    with pytest.raises(defrag.DefragError, match="max_spans is 2"):
        megatron(folder, 64, max_spans=2)
