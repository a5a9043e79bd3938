"""Real processes are killed at every step that changes the disk, and the same command resumes."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support import cli, command, data_files, jsonl, topical, write

import defrag
from defrag._run import writing

OPTIONS = {"tokenizer": "bytes", "chunk_size": 1024, "buffer_size": 30, "workers": 1}

# Forks one run after another. Run n is killed as it makes its n-th change, until one gets through.
KILLER = """
import itertools, os, shutil, signal, sys, defrag
from defrag._run import writing
writing.chunks_per_shard = lambda *_: 12
options = {options}
defrag.pack("in", "undisturbed", **options)
defrag.pack(["the old result"], "old", **options)
for n in itertools.count():
    shutil.copytree("old", f"killed-{{n}}")
    if not os.fork():
        changes = itertools.count()
        def hook(event, arguments):
            changing = event in ("os.rename", "os.rmdir")
            changing |= event == "os.remove" and "partial" not in str(arguments[0])
            if changing and next(changes) == n:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        defrag.pack("in", f"killed-{{n}}", overwrite=True, **options)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    for i in range(2):
        write(tmp_path / f"in/{i}.jsonl", jsonl(topical(30, seed=i)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_kill_9_at_any_point_resumes_to_the_same_bytes(here, monkeypatch):
    monkeypatch.setattr(writing, "chunks_per_shard", lambda *_: 12)
    subprocess.run([sys.executable, "-c", KILLER.format(options=OPTIONS)], check=True, timeout=300)
    old, new, folders = data_files("old"), data_files("undisturbed"), list(here.glob("killed-*"))
    assert len(folders) > 40
    reused = 0
    for folder in folders:
        if (folder / "manifest.json").exists():  # what looks finished is whole
            assert data_files(folder) in (old, new) and defrag.verify(folder)
        finished = {m.stem[-1] for m in folder.glob(".defrag-work/*/shard-*.json")}
        written = {
            p.name: p.stat().st_mtime_ns
            for p in folder.glob(".defrag-work/*/staged/chunks-*")
            if p.stem[-1] in finished
        }
        defrag.pack("in", folder, overwrite=True, **OPTIONS)
        assert data_files(folder) == new and sorted(os.listdir(folder)) == sorted(
            os.listdir("undisturbed")
        )
        assert all((folder / name).stat().st_mtime_ns == then for name, then in written.items())
        reused += len(written)
    assert reused > 4


# Waits in the planning stage while the file `hold` exists.
HELD = """
import os, time
from retrievers import BM25Retriever
class Held(BM25Retriever):
    def index(self, fragments):
        open("planning", "w").close()
        while os.path.exists("hold"):
            time.sleep(0.02)
        return super().index(fragments)
"""
FLAGS = [
    "pack",
    "in",
    "-o",
    "out",
    "--tokenizer",
    "bytes",
    "--chunk-size",
    1024,
    "--retriever",
    "held:Held",
]


@pytest.fixture
def running(here):
    write(here / "held.py", HELD)
    write(here / "hold", "")
    with subprocess.Popen(command(*FLAGS), stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (here / "planning").exists():
                assert process.poll() is None
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def test_a_second_run_is_refused_and_ctrl_c_keeps_the_work(here, running, pack, monkeypatch):
    with pytest.raises(defrag.DefragError, match="another run is writing"):
        defrag.pack("in", "out", overwrite=True, **OPTIONS)
    running.send_signal(signal.SIGINT)
    time.sleep(0.7)
    os.remove("hold")
    assert running.wait(60) == 130 and "will resume" in running.stderr.read()
    with pytest.raises(defrag.DefragError, match="unfinished"):
        defrag.PackedFolder("out")
    expected = data_files(pack("in", 1024).path)
    monkeypatch.setattr("defrag._run.tokenizing.tokenize_rows", None)  # nothing is tokenized again
    monkeypatch.syspath_prepend(here)
    defrag.pack("in", "out", tokenizer="bytes", chunk_size=1024, retriever="held:Held")
    assert data_files("out") == expected


def test_changes_are_named_and_never_mixed_in(here, running, pack):
    running.kill()
    running.wait()
    os.remove("hold")
    assert "--seed was 0, is 1" in cli(*FLAGS, "--seed", 1, ok=False).stderr
    write(here / "in/1.jsonl", jsonl(topical(30, seed=7)))
    assert "input in/1.jsonl changed" in cli(*FLAGS, ok=False).stderr
    cli(*FLAGS, "--overwrite")
    assert data_files("out") == data_files(pack("in", 1024).path)


@pytest.mark.parametrize("most_bytes", [9_000, 35_000])  # fails in the token store, or in a shard
def test_a_disk_that_takes_no_more_is_an_error_that_resumes(here, pack, most_bytes):
    import resource

    expected, flags = data_files(pack("in", 1024).path), FLAGS[:-2]
    failed = cli(
        *flags,
        ok=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes,) * 2),
    )
    assert "File too large" in failed.stderr and not (here / "out/manifest.json").exists()
    assert "resuming" in cli(*flags).stderr and data_files("out") == expected
