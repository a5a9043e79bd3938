"""Real processes are killed at every step that changes the disk, and the same command resumes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import cli, command, data_files, jsonl, topical, write

import defrag
from defrag.folder import write as writing
from retrievers import BM25Retriever, DenseRetriever

TOKENIZE = "defrag.tokenize.blocks.BlockTokenizer.tokenize_records"
OPTIONS = {"tokenizer": "bytes", "chunk_size": 1024, "buffer_size": 30, "workers": 1}

# Forks one run after another. Run n is killed as it makes its n-th change, until one gets through.
KILLER = """
import itertools, os, shutil, signal, sys, defrag
from defrag.folder import write as writing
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


@pytest.mark.full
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
    # A shell's background job ignores Ctrl-C, and would pass that on.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command(*FLAGS), stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, before)
        try:
            while not (here / "planning").exists():
                assert process.poll() is None
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


@pytest.mark.full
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
    monkeypatch.setattr(TOKENIZE, None)  # nothing is tokenized again
    monkeypatch.syspath_prepend(here)
    defrag.pack("in", "out", tokenizer="bytes", chunk_size=1024, retriever="held:Held")
    assert data_files("out") == expected


@pytest.mark.full
def test_a_changed_input_or_option_is_named_and_never_mixed_with_saved_work(here, running, pack):
    running.kill()
    running.wait()
    os.remove("hold")
    assert "--bos was not set and is now True" in cli(*FLAGS, "--bos", ok=False).stderr
    write(here / "in/1.jsonl", jsonl(topical(30, seed=7)))
    assert "input in/1.jsonl changed" in cli(*FLAGS, ok=False).stderr
    cli(*FLAGS, "--overwrite")
    assert data_files("out") == data_files(pack("in", 1024).path)


@pytest.mark.parametrize("most_bytes", [9_000, 60_000])  # fails in the token store, or in a shard
@pytest.mark.full
def test_a_full_disk_is_an_error_after_which_the_run_resumes(here, pack, most_bytes):
    import resource

    expected, flags = (
        data_files(pack("in", 1024, strategy="pad").path),
        [*FLAGS[:-2], "--strategy", "pad"],
    )
    failed = cli(
        *flags,
        ok=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes,) * 2),
    )
    assert "File too large" in failed.stderr and not (here / "out/manifest.json").exists()
    assert "resuming" in cli(*flags).stderr
    assert data_files("out") == expected


def interrupted(inputs="in", **options):
    """Run `pack` until it begins to write shards, and return the work files that it leaves."""

    def stop(*arguments):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "gather_shard", stop)
        defrag.pack(inputs, "out", **OPTIONS | options)
    return stage_files()


def stage_files():
    found = Path("out/.defrag-work").glob("*-*/**/*.*")
    files = [path for path in found if path.stem not in ("index", "first-chunks")]
    return {(p.parts[2].split("-")[0], p.name, p.stat().st_mtime_ns) for p in files}


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"pad_id": 7}, {"tokens", "buffers", "plans"}),
        ({"threshold": 0.1}, {"tokens", "buffers"}),
        ({"retriever": BM25Retriever(k1=2)}, {"tokens", "buffers"}),
        ({"retriever": "rank-bm25"}, {"tokens"}),
        ({"seed": 1}, {"tokens"}),
        ({"memory": "1GB"}, {"tokens"}),
        ({"chunk_size": 512}, {"tokens"}),
        ({"related_by": "topic"}, set()),  # the blocks gain a field
    ],
)
def test_a_change_redoes_only_the_stages_that_depend_on_it(here, pack, monkeypatch, change, kept):
    expected, before = data_files(pack("in", **OPTIONS | change).path), interrupted()
    monkeypatch.setattr(TOKENIZE, None)
    assert {stage for stage, *_ in before & interrupted(**change)} == kept
    assert data_files(defrag.pack("in", "out", **OPTIONS | change).path) == expected


def test_a_wrong_option_after_an_interruption_keeps_the_saved_tokens(here, monkeypatch):
    interrupted()
    monkeypatch.setattr(TOKENIZE, None)
    with pytest.raises(defrag.DefragError, match="no record has a value in the field 'topik'"):
        defrag.pack("in", "out", within="topik", **OPTIONS)
    assert defrag.verify(defrag.pack("in", "out", within="topic", **OPTIONS))


def test_examples_are_not_left_truncated_to_an_interrupted_runs_chunk_size(here, pack):
    rows = [{"prompt": "a" * 10, "completion": "b" * 50}] * 3
    interrupted(rows, chunk_size=32, too_long="truncate")
    folder = defrag.pack(rows, "out", **OPTIONS, too_long="truncate")
    assert folder.report()["ledger"]["tokens_placed"] == 3 * 61


@pytest.mark.parametrize("name", ["a.npy", "b.npy"])
@pytest.mark.full
def test_a_saved_plan_is_not_reused_with_other_embeddings(here, pack, name):
    rng = np.random.default_rng(0)
    np.save("a.npy", rng.normal(size=(60, 8)))
    interrupted(retriever=DenseRetriever(embeddings=Path("a.npy")))
    np.save(name, rng.normal(size=(60, 8)))
    options = OPTIONS | {"retriever": DenseRetriever(embeddings=Path(name))}
    assert data_files(defrag.pack("in", "out", **options).path) == data_files(
        pack("in", **options).path
    )


def test_unfinished_work_of_another_version_is_not_resumed(here, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("defrag.pipeline.__version__", "0.1.0")
        interrupted()
    with pytest.raises(defrag.DefragError, match="the version of defrag changed"):
        defrag.pack("in", "out", **OPTIONS)
