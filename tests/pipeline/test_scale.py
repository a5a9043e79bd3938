"""Packing stays correct with many buffers, many workers, and numbers that exceed 32 bits."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

import numpy as np
import psutil
import pyarrow as pa
import pytest
from support import (
    STRATEGIES,
    assert_holds,
    byte_ids,
    command,
    data_files,
    jsonl,
    members,
    packer,
    planned,
    topic_purity,
    topical,
    write,
)

import defrag
from defrag.documents.buffer import Buffer
from defrag.documents.table import Block
from defrag.folder import write as writing
from defrag.plan import routing
from defrag.read.sources import SMALL_FILE_BYTES
from defrag.support import workers
from defrag.support.arrays import lists_to_arrow, permute_positions


@pytest.fixture(scope="module")
def many_topics():
    return topical(2400, topics=120, words=(20, 60))


@pytest.fixture
def files(tmp_path, records):
    """Each is too large to be bundled, and so is a block and a task of its own."""
    for i in range(6):
        write(
            tmp_path / f"in/{i}.jsonl",
            jsonl(records[100 * i : 100 * i + 100]) + " " * SMALL_FILE_BYTES,
        )
    return tmp_path / "in"


@pytest.fixture
def routed_regions(monkeypatch):
    """Regions of 250 documents, and the list that each one's first buffer is added to."""
    seen, route_region = [], routing.route_region
    monkeypatch.setattr(routing, "_DOCUMENTS_PER_REGION", 250)
    monkeypatch.setattr(
        routing, "route_region", lambda *task: seen.append(task[2]) or route_region(*task)
    )
    return seen


def test_routing_keeps_neighbours_in_one_buffer_and_batches_mixed(pack, many_topics):
    one, routed, random = (
        pack(many_topics, 1024, **o)
        for o in ({}, {"buffer_size": 300}, {"buffer_size": 300, "routing": "random"})
    )
    best, ours, worst = (topic_purity(folder.path, many_topics) for folder in (one, routed, random))
    assert routed.report()["buffers"] == 8 and worst < best - 0.1 and ours > (best + worst) / 2

    topics = np.array([many_topics[docs[0]]["topic"] for docs in members(routed.path)])
    rng = np.random.default_rng(0)

    def variety(order):
        return np.mean(
            [len(set(batch)) for batch in order[: len(order) // 32 * 32].reshape(-1, 32)]
        )

    uniform = [variety(rng.permutation(topics)) for _ in range(300)]
    assert abs(variety(topics) - np.mean(uniform)) < 3.5 * np.std(uniform)


@pytest.mark.parametrize(
    "mode", [*({"strategy": name} for name in STRATEGIES), {"exact": True}], ids=str
)
def test_no_token_is_lost_across_regions_buffers_and_shards(
    pack, files, records, monkeypatch, routed_regions, mode
):
    monkeypatch.setattr(writing, "chunks_per_shard", lambda *_: 50)
    one, three = (pack(files, 400, buffer_size=70, workers=n, **mode) for n in (1, 3))
    assert len(set(routed_regions)) == 3
    assert_holds(one.path, byte_ids(record["text"] for record in records))
    assert data_files(one.path) == data_files(three.path) and defrag.verify(one, files)
    if packer(400, **mode).cuts:
        assert one.report()["packed"]["padding"] < 400


def test_keep_together_sets_and_the_validation_split_hold_across_regions(
    pack, files, records, routed_regions
):
    folder = pack(files, 1 << 15, keep_together="topic", validation="20%", buffer_size=120)
    assert len(set(routed_regions)) > 1 and folder.report()["sets"]["parted"] == 0
    training, held = (
        members(path, "chunk", "group") for path in (folder.path, f"{folder.path}-valid")
    )
    assert sorted(doc for docs in training + held for doc in docs) == list(range(len(records)))
    assert not {records[docs[0]]["topic"] for docs in training} & {
        records[docs[0]]["topic"] for docs in held
    }


# In every process that starts with this on its path, a block of tokens leaves its maker's id behind.
WITNESS = """
import os, sys, time
def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".arrow"):
        open(os.path.join(os.environ["WITNESSES"], str(os.getpid())), "w").close()
        deadline = time.monotonic() + 60
        while len(os.listdir(os.environ["WITNESSES"])) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
sys.addaudithook(watch)
"""


@pytest.mark.full
@pytest.mark.parametrize("kind", ["own processes", "executor", "dask"])
def test_several_processes_tokenize_to_the_same_bytes(pack, files, tmp_path, monkeypatch, kind):
    how = {
        "tokenizer": "openai-community/gpt2",
        "buffer_size": 200,
        "validation": "10%",
        "keep_field": "topic",
    }
    expected = pack(files, 2048, workers=1, **how).path
    (witnesses := tmp_path / "witnesses").mkdir()
    monkeypatch.setenv("WITNESSES", str(witnesses))
    monkeypatch.setenv(
        "PYTHONPATH", str(write(tmp_path / "site/sitecustomize.py", WITNESS).parent), os.pathsep
    )
    monkeypatch.setattr(workers, "_MAX_THREADS", 1)
    monkeypatch.setattr(workers, "_BYTES_WORTH_PROCESSES", 0)
    with ExitStack() as stack:
        if kind == "executor":
            how["executor"] = stack.enter_context(ProcessPoolExecutor(2, get_context("spawn")))
        elif kind == "dask":
            from distributed import LocalCluster

            cluster = LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
            )
            how["scheduler"] = stack.enter_context(cluster).scheduler_address
        found = pack(files, 2048, workers=2, **how).path
    assert len({int(path.name) for path in witnesses.iterdir()} - {os.getpid()}) == 2
    assert data_files(found) == data_files(expected)
    assert data_files(f"{found}-valid") == data_files(f"{expected}-valid")


# The first worker to plan a buffer says who it is, and waits to be killed.
DOOMED = """
import os, time
from retrievers import BM25Retriever
class Doomed(BM25Retriever):
    def index(self, fragments):
        try:
            os.mkdir("claimed")
        except FileExistsError:
            return super().index(fragments)
        open(f"claimed/{os.getpid()}", "w").close()
        time.sleep(600)
"""


@pytest.mark.full
def test_a_dask_cluster_survives_a_killed_worker(pack, files, tmp_path):
    write(tmp_path / "doomed.py", DOOMED)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:

        def start(*arguments):
            process = stack.enter_context(subprocess.Popen(arguments, cwd=tmp_path))
            stack.callback(process.kill)
            return process

        start(sys.executable, "-m", "dask", "scheduler", "--port", str(port), *local)
        pair = [
            start(
                sys.executable,
                "-m",
                "dask",
                "worker",
                address,
                "--nthreads",
                "1",
                "--no-nanny",
                *local,
            )
            for _ in range(2)
        ]
        flags = [
            "--tokenizer",
            "bytes",
            "--chunk-size",
            2048,
            "--buffer-size",
            100,
            "--retriever",
            "doomed:Doomed",
        ]
        driver = start(*command("pack", files, "-o", "out", "--scheduler", address, *flags))
        deadline = time.monotonic() + 120
        while not (claimed := list(tmp_path.glob("claimed/*"))):
            assert driver.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        next(worker for worker in pair if worker.pid == int(claimed[0].name)).kill()
        assert driver.wait(180) == 0
    assert data_files(tmp_path / "out") == data_files(
        pack(files, 2048, buffer_size=100, workers=1).path
    )


@pytest.mark.parametrize("strategy", ["random", "best-fit"])
def test_plans_are_right_when_token_counts_exceed_32_bits(strategy):
    lengths, docs = np.array([2**32 + 5, 7, 2**31 + 1]), np.arange(3)
    buffer = Buffer([], 0 * docs, lengths.cumsum() - lengths, lengths, docs, None)
    plan = planned(buffer, 2**17, np.random.default_rng(0), strategy=strategy)
    for doc, length in enumerate(lengths):
        own = np.sort(plan[plan["doc"] == doc], order="start")
        assert np.array_equal(
            np.append(own["start"], length), np.append(0, own["length"].cumsum(dtype=np.int64))
        )
    far = permute_positions(np.arange(2**33, 2**33 + 1000), 2**34, 0)
    assert len(set(far)) == 1000 and 2**33 < far.max() < 2**34 and far.min() >= 0


def test_tokens_are_gathered_from_offsets_that_exceed_32_bits(tmp_path):
    tokens = np.memmap(tmp_path / "sparse", np.uint16, "w+", shape=2**32 + 100)
    tokens[2**32 + 10 :][:3] = 1, 2, 3
    one = np.array([0])
    assert Buffer([tokens], one, one + 2**32, one + 100, one, None).gather(
        one, one + 10, one + 3
    ).tolist() == [1, 2, 3]


def test_buffers_respect_both_the_size_limit_and_the_memory_limit():
    router = packer(
        8192, memory="512MB", buffer_size=10_000, within="kind", routing="random"
    ).router
    lengths, docs = np.repeat([4000, 10], [15_000, 45_000]), np.arange(60_000)
    region = Buffer([], 0 * docs, 0 * docs, lengths, docs, None, {"kind": lengths.tolist()})
    count = router.count_buffers(router.estimate_costs(lengths).sum(), len(docs))
    for rows in router.divide_region(region, count, 0, 1):
        assert len(rows) <= 10_000
        assert packer(8192).router.estimate_costs(lengths[rows]).sum() < 70e6


@pytest.mark.skipif(sys.platform != "linux", reason="it empties and watches Linux's page cache")
def test_the_lengths_of_a_block_are_read_without_its_tokens(tmp_path):
    size, path = 4 << 20, tmp_path / "block"
    tokens = lists_to_arrow(np.ones(size, np.uint8), np.array([0, 5, size]))
    Block(pa.table({"tokens": tokens}), {}).save(path)

    def bytes_from_disk(read):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = psutil.Process().io_counters().read_bytes
        read()
        return psutil.Process().io_counters().read_bytes - before

    if not 0 < bytes_from_disk(lambda: np.memmap(path, mode="r")[[0, -1]]) < size / 3:
        pytest.skip("this file system does not count what it reads, or reads far ahead by itself")
    assert bytes_from_disk(lambda: Block.open(path).offsets.tolist()) < size / 2
