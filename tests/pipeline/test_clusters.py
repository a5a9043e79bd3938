"""Commands give the same bytes on real local Ray and Dask clusters as they do without one."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import cli, data_files, jsonl, topical, write

import defrag

pytestmark = pytest.mark.full

HOW = {"tokenizer": "bytes", "chunk_size": 512, "buffer_size": 100, "validation": "10%"}
# The first task to plan a buffer kills its worker.
FATAL = """
import os, signal
from retrievers import BM25Retriever
class Fatal(BM25Retriever):
    def index(self, fragments):
        try:
            os.mkdir(os.path.join(os.path.dirname(__file__), "killed"))
        except FileExistsError:
            return super().index(fragments)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def ray_cluster():
    """Start a Ray cluster that keeps to the loopback address. Yield its address and its folder."""
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        # Without the first, Ray takes 127.0.0.1 to mean this machine's public address.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RES_OPTIONS", "attempts:0")  # No name is looked up in the DNS.
        # Even with usage reports off, the head asks the clouds' metadata servers where it runs,
        # unless its home folder has this file.
        write(Path(scratch, "ray_bootstrap_config.yaml"), "provider: {type: local}\n")
        write(Path(scratch, "fatal.py"), FATAL)
        search_path = os.pathsep.join([scratch, os.environ.get("PYTHONPATH", "")])
        patch.syspath_prepend(scratch)
        port = find_free_port()
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += ["--node-ip-address=127.0.0.1", f"--port={port}", f"--temp-dir={scratch}/ray"]
        command += ["--include-dashboard=false", "--disable-usage-stats", "--num-cpus=2"]
        command += ["--num-gpus=0", "--object-store-memory=80000000"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]  # It would probe ports otherwise.
        environment = os.environ | {"HOME": scratch, "PYTHONPATH": search_path}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as head:
            try:
                deadline = time.monotonic() + 120
                while not Path(scratch, "ray/ray_current_cluster").exists():
                    assert head.poll() is None and time.monotonic() < deadline
                    time.sleep(0.1)
                yield f"127.0.0.1:{port}", Path(scratch)
            finally:
                head.terminate()


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(Path("corpus.jsonl"), jsonl(topical(300)))


def test_ray_gives_the_same_bytes_and_the_same_errors(ray_cluster, corpus):
    import ray

    address, scratch = ray_cluster
    defrag.pack(corpus, "local", **HOW)
    defrag.shuffle("local", "local-shuffled", seed=3)
    defrag.export("local", "local-export/data", format="megatron")

    flags = ["--tokenizer", "bytes", "--chunk-size", 512, "--buffer-size", 100]
    cli("pack", corpus, "-o", "ray", *flags, "--validation", "10%", "--scheduler", address)
    # A program that has joined the cluster itself stays connected.
    with ray.init(address, log_to_driver=False):
        defrag.shuffle("ray", "ray-shuffled", seed=3, scheduler="auto")
        defrag.export("ray", "ray-export/data", format="megatron", scheduler=address)
        defrag.pack(corpus, "survivor", **HOW, retriever="fatal:Fatal", scheduler="auto")
        with pytest.raises(
            defrag.DefragError, match=r"^bad.jsonl, line 1: The record is not valid JSON"
        ):
            defrag.pack(write(Path("bad.jsonl"), '{"text'), "bad", **HOW, scheduler="auto")
        with pytest.raises(defrag.DefragError, match="joined a Ray cluster already"):
            defrag.verify("ray", scheduler="ray://127.0.0.1:1")
        assert ray.is_initialized()

    assert (scratch / "killed").exists()
    assert data_files("survivor") == data_files("local")
    for suffix in ("", "-valid", "-shuffled"):
        assert data_files(f"ray{suffix}") == data_files(f"local{suffix}")
    exports = [
        {path.name: path.read_bytes() for path in Path(folder).glob("*.[bi][id][nx]")}
        for folder in ("ray-export", "local-export")
    ]
    assert len(exports[0]) == 4 and exports[0] == exports[1]


def test_a_dask_cluster_that_scales_up_from_no_workers_runs_the_tasks(corpus):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with LocalCluster(n_workers=0, processes=False, threads_per_worker=1, **local) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        # Without a scheme, the server itself shows that it is Dask's.
        address = cluster.scheduler_address.removeprefix("tcp://")
        defrag.pack(corpus, "dask", **HOW, scheduler=address)
    assert data_files("dask") == data_files(defrag.pack(corpus, "local", **HOW).path)
