"""Ranks, workers, epochs and resuming work together, in a plain loop and under accelerate."""

import copy
import json
import multiprocessing
import os
import pickle
import random
import sys
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from support import jsonl, write
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import defrag
from defrag import DefragError
from defrag.training import (
    Collator,
    LengthSortedSampler,
    OnTheFlyStream,
    PackedDataset,
    PackedStream,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|fork)")

TEXTS = [f"{i:03d}" for i in range(23)]
ALL = list(range(len(TEXTS)))
ONE_A_CHUNK = {"tokenizer": "bytes", "chunk_size": 4, "strategy": "pad"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("ranks")
    defrag.pack(TEXTS, home / "packed", **ONE_A_CHUNK)
    (home / "files").mkdir()
    for i in range(3):
        write(home / f"files/{i}.jsonl", jsonl({"text": text} for text in TEXTS[i::3]))
    multiprocessing.set_forkserver_preload(["defrag.training", "torchdata.stateful_dataloader"])
    return home


def opened(home, kind, batch_size=2, **options):
    if kind == "packed":
        return PackedStream(home / "packed", batch_size=batch_size, **options)
    inputs = home / "files" if kind == "files" else TEXTS
    return OnTheFlyStream(inputs, batch_size=batch_size, buffer_size=5, **ONE_A_CHUNK, **options)


def numbers(batches):
    samples = (sample for batch in batches for sample in batch)
    return [int(bytes(s["input_ids"][:3].tolist())) for s in samples if s["fragment_lens"]]


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", 12))))
def test_each_chunk_is_served_once_per_epoch(home, seed):
    draw = random.Random(seed)
    kind, ranks, size = draw.choice(["packed", "files", "list"]), *draw.choices([1, 2, 3], k=2)
    workers, first_epoch, stop = draw.randrange(3), draw.randrange(3), draw.randrange(8)
    # A spawned worker takes seconds to import torch, so the test of two ranks has those.
    methods = ["fork", "forkserver", *(["spawn"] if seed >= 12 else [])]
    options = {"multiprocessing_context": draw.choice(methods), "num_workers": workers}
    options = options | {"persistent_workers": draw.random() < 0.5} if workers else {}

    def loader(rank):
        stream = opened(home, kind, size, rank=rank, world_size=ranks)
        return StatefulDataLoader(stream, size, collate_fn=list, **options)

    epochs, steps = ([], []), set()
    for rank in range(ranks):
        (before := loader(rank)).dataset.set_epoch(first_epoch)
        batches = list(islice(before, min(stop, len(TEXTS) // (ranks * size))))
        (after := loader(rank)).load_state_dict(before.state_dict())
        batches += after
        after.dataset.set_epoch(first_epoch + 1)
        for epoch, own in enumerate([batches, list(after)]):
            assert {sample["epoch"] for batch in own for sample in batch} == {first_epoch + epoch}
            epochs[epoch].extend(numbers(own))
            steps.add((epoch, len(own)))
    assert sorted(epochs[0]) == sorted(epochs[1]) == ALL
    assert epochs[0] != epochs[1] and len(steps) == 2


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("by", ["step", "state"])
def test_resuming_shortens_only_the_next_pass(home, by, workers):
    whole = numbers(DataLoader(stream := opened(home, "packed"), 2, collate_fn=list))
    list(islice(stream, 10))
    state, stream = stream.state_dict(), opened(home, "packed")
    stream.set_epoch(0, 5) if by == "step" else stream.load_state_dict(state)
    stream.set_epoch(0)  # as accelerate does
    loader = DataLoader(stream, 2, collate_fn=list, num_workers=workers)
    assert [numbers(loader), numbers(loader)] == [whole[10:], whole]


@pytest.mark.parametrize("kind", ["packed", "files"])
def test_a_state_under_a_plain_dataloader_with_workers_is_exact_or_refused(home, kind):
    stream = opened(home, kind)
    loader = DataLoader(stream, 2, collate_fn=list, num_workers=2, persistent_workers=True)
    list(loader)
    with pytest.raises(DefragError, match="StatefulDataLoader"):
        stream.state_dict()
    stream.set_epoch(1)
    state, wanted = stream.state_dict(), numbers(loader)
    (other := opened(home, kind)).load_state_dict(state)
    assert numbers(DataLoader(other, 2, collate_fn=list, num_workers=2)) == wanted
    stream.load_state_dict(state)
    stream.set_epoch(0)
    assert numbers(loader) == wanted


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_copied_dataset_has_its_own_epoch_which_reaches_its_workers(home, copied):
    dataset = copied(original := PackedDataset(home / "packed"))
    loader = DataLoader(dataset, collate_fn=list, num_workers=1, persistent_workers=True)
    assert [dataset.set_epoch(n) or next(iter(loader))[0]["epoch"] for n in (1, 2)] == [1, 2]
    assert original[0]["epoch"] == 0


class Unshared(IterableDataset):
    def __init__(self, texts):
        self.texts = texts

    def __iter__(self):
        return iter(self.texts)


def test_an_iterable_input_gets_the_epoch_and_is_neither_split_twice_nor_repeated():
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    source = Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(4)
    shuffled = source.shuffle(seed=1)
    stream = OnTheFlyStream(shuffled, batch_size=1, buffer_size=1, **ONE_A_CHUNK)
    stream.set_epoch(3)
    found = numbers([stream])
    assert shuffled.epoch == 3 and found == [int(row["text"]) for row in shuffled]
    stream = OnTheFlyStream(source, batch_size=1, **ONE_A_CHUNK)
    stream.set_epoch(3)
    assert sorted(numbers(DataLoader(stream, collate_fn=list, num_workers=2))) == ALL

    half = split_dataset_by_node(source, 0, 2)
    with pytest.raises(DefragError, match="do not split it by rank"):
        OnTheFlyStream(half, batch_size=1, rank=0, world_size=2, **ONE_A_CHUNK)
    assert len(list(OnTheFlyStream(half, batch_size=1, rank=0, world_size=1, **ONE_A_CHUNK))) == 12
    stream = OnTheFlyStream(Unshared(TEXTS), batch_size=1, **ONE_A_CHUNK)
    with pytest.raises(DefragError, match="each worker the same items"):
        list(DataLoader(stream, collate_fn=list, num_workers=2))


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, input_ids, epoch, **others):
        rows = zip(epoch.tolist(), input_ids[:, :3].tolist(), strict=True)
        self.seen += [[own, int(bytes(row))] for own, row in rows if row[0] < 256]
        return {"loss": self.weight.sum()}


def plain(samples):
    epochs = torch.tensor([sample["epoch"] for sample in samples])
    return {"input_ids": Collator()(samples)["input_ids"], "epoch": epochs}


def one_of_two_ranks(home, rank, made_before_forking):
    from accelerate.data_loader import prepare_data_loader
    from transformers import Trainer, TrainingArguments

    torch.set_num_threads(1)
    early, sampler = opened(home, "files"), LengthSortedSampler(ALL, 2)
    split = OnTheFlyStream(TEXTS[rank::2], batch_size=1, seed=9, **ONE_A_CHUNK)
    begun = iter(opened(home, "packed"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", (home / "meet").as_uri(), rank=rank, world_size=2)
    with pytest.raises(DefragError, match="start it first"):
        next(begun)
    found = {"sampler": [index for batch in sampler for index in batch]}
    for method in ("fork", "spawn"):
        options = {"num_workers": 1, "multiprocessing_context": method}
        found[method] = numbers(DataLoader(early, 2, collate_fn=list, **options))
    made_before_forking.set_epoch(0, 0)
    found["inherited"] = numbers([made_before_forking])

    dist.barrier()
    for turn in range(2):
        if turn == rank == 0:
            OnTheFlyStream(Unshared(TEXTS[::2]), batch_size=1, **ONE_A_CHUNK)
            list(DataLoader(split, collate_fn=len, num_workers=1))
        elif turn == rank:
            with pytest.raises(DefragError, match="do not split it by rank"):
                list(DataLoader(split, collate_fn=len, num_workers=1))
            with pytest.raises(DefragError, match="do not split it by rank"):
                OnTheFlyStream(Unshared(TEXTS[1::2]), batch_size=1, **ONE_A_CHUNK)
        dist.barrier()

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    sharded = {"accelerator_config": {"dispatch_batches": False}}
    for name, dataset, options in [
        ("map", PackedDataset(home / "packed", pad_to=4), workers),
        ("dispatched", opened(home, "packed"), workers),
        ("sharded", opened(home, "packed"), sharded | workers),
        ("dispatched on the fly", opened(home, "list"), {}),
    ]:
        options = options | {"max_steps": 12, "save_strategy": "no", "disable_tqdm": True}
        arguments = TrainingArguments(home / "run", 2, use_cpu=True, ddp_backend="gloo", **options)
        Trainer(model := Recorder(), arguments, plain, dataset).train()
        for epoch in range(2):
            found[f"{name}, epoch {epoch}"] = [row for own, row in model.seen if own == epoch]
    loader = DataLoader(ALL, batch_sampler=LengthSortedSampler(ALL, 2))
    loader = prepare_data_loader(loader, even_batches=False)
    found["sharded sampler"] = [index for batch in loader for index in batch.tolist()]
    (home / f"{rank}.json").write_text(json.dumps(found))


def test_two_ranks_share_each_epoch_with_and_without_trainer(home):
    from transformers import Trainer  # noqa: F401 - once for both

    stream, forked = opened(home, "packed"), multiprocessing.get_context("fork")
    ranks = [forked.Process(target=one_of_two_ranks, args=(home, n, stream)) for n in range(2)]
    try:
        for rank in ranks:
            rank.start()
        assert [rank.join(240) or rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((home / f"{rank}.json").read_text()) for rank in range(2))
    assert {name: sorted(first[name] + second[name]) for name in first} == dict.fromkeys(first, ALL)
