"""Damaged work files are made again, finished work survives an error, and downloads are retried."""

import ast
import gc
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import GPT2, assert_holds, byte_ids, cli, command, data_files, jsonl, topical, write

import defrag
from defrag import DefragError, pipeline
from defrag.folder import output
from defrag.folder.caching import FollowedFolder
from defrag.support import files, stores
from defrag.tokenize.blocks import BlockTokenizer
from retrievers import BM25Retriever

OPTIONS = {
    "tokenizer": "bytes",
    "chunk_size": 1024,
    "buffer_size": 30,
    "keep_together": "topic",
    "workers": 1,
}


@pytest.fixture
def here(tmp_path, monkeypatch):
    write(tmp_path / "a.jsonl", jsonl(topical(50)))
    monkeypatch.chdir(tmp_path)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "stop",
    [(pipeline, "check_work_is_intact"), (output.DiskTransfer, "put")],
    ids=["staged", "moving in"],
)
def test_a_run_recovers_from_any_changed_truncated_or_deleted_work_file(here, stop):
    expected, rng = (
        data_files(defrag.pack("a.jsonl", "whole", **OPTIONS).path),
        np.random.default_rng(0),
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*stop, interrupt)
        defrag.pack("a.jsonl", "stopped", **OPTIONS)
    files = [
        path.relative_to("stopped") for path in sorted(Path("stopped").rglob("*")) if path.is_file()
    ]
    assert len(files) > 20
    for name in files:
        for harm in ("change", "cut", "delete"):
            path = shutil.copytree("stopped", Path("out")) / name
            data = bytearray(path.read_bytes())
            data[place := rng.integers(len(data))] ^= 1
            path.unlink() if harm == "delete" else path.write_bytes(
                data[:place] if harm == "cut" else data
            )
            assert data_files(defrag.pack("a.jsonl", "out", **OPTIONS).path) == expected, (
                name,
                harm,
            )
            assert defrag.verify("out")
            shutil.rmtree("out")


class RetrieverWithHook(BM25Retriever):
    """A retriever that calls `hook` once, so that a test can change files while a run is planning."""

    hook = None

    def index(self, fragments):
        hook, RetrieverWithHook.hook = RetrieverWithHook.hook, None
        if hook:
            hook()
        return super().index(fragments)


def test_damage_during_a_run_is_never_published(here):
    def flip():
        (path,) = Path("out").rglob("*.arrow")
        np.memmap(path, np.uint8, "r+")[3000] ^= 1

    RetrieverWithHook.hook = flip
    with pytest.raises(DefragError, match="damaged during the run"):
        defrag.pack("a.jsonl", "out", retriever=RetrieverWithHook(), **OPTIONS)
    assert defrag.verify(
        defrag.pack("a.jsonl", "out", retriever=RetrieverWithHook(), **OPTIONS), "a.jsonl"
    )


def test_a_follower_learns_of_a_writer_that_failed_at_once(here):
    with pytest.raises(DefragError, match="line 1"):
        defrag.pack(write(Path("b.jsonl"), "{bad"), "out", **OPTIONS)
    with pytest.raises(DefragError, match="failed: b"):
        FollowedFolder(Path("out"), 600)


@pytest.mark.parametrize("named", ["a.jsonl", "local://{}/a.jsonl"])
def test_an_input_that_changes_during_a_run_is_never_published(here, named):
    RetrieverWithHook.hook = lambda: write(
        Path("a.jsonl"), Path("a.jsonl").read_text().replace("b", "c")
    )
    with pytest.raises(DefragError, match=r"a\.jsonl changed while"):
        defrag.pack(named.format(os.getcwd()), "out", retriever=RetrieverWithHook(), **OPTIONS)
    assert defrag.verify(
        defrag.pack("a.jsonl", "out", retriever=RetrieverWithHook(), **OPTIONS), "a.jsonl"
    )


@pytest.mark.parametrize("remedy", ["fix", "skip"])
def test_after_a_bad_record_only_its_own_file_is_tokenized_again(here, monkeypatch, remedy):
    inputs = [write(Path("a.txt"), "a text"), write(Path("b.jsonl"), '{"text": "b"}\nbroken\n')]
    options, read = {"tokenizer": "bytes", "chunk_size": 64, "workers": 1}, []
    with pytest.raises(DefragError, match="line 2"):
        defrag.pack(inputs, "out", **options)
    with pytest.raises(DefragError, match=r"failed: b\.jsonl, line 2"):
        FollowedFolder(Path("out"), 600)
    real = BlockTokenizer.tokenize_records
    monkeypatch.setattr(
        BlockTokenizer,
        "tokenize_records",
        lambda self, rows, faults: read.append(rows.files) or real(self, rows, faults),
    )
    if remedy == "fix":
        write(inputs[1], '{"text": "b"}\n')
    packed = defrag.pack(inputs, "out", on_error="skip" if remedy == "skip" else "stop", **options)
    assert read == ["b.jsonl"]
    assert_holds(packed.path, byte_ids(["a text", "b"]))


@pytest.mark.full
def test_a_model_is_loaded_before_anything_is_read(pack):
    with pytest.raises(DefragError, match="cannot be loaded"):
        pack("absent.jsonl", retriever="hybrid", link_field="links", embedding_model="./absent")


def test_a_folder_that_is_replaced_is_not_mixed_with_its_successor(pack, tmp_path):
    first = pack([f"doc {i}" for i in range(60)], strategy="pad")
    chunks = iter(defrag.shuffle(first, tmp_path / "s", shard_chunks=10))
    next(chunks)
    defrag.shuffle(first, tmp_path / "s", shard_chunks=10, seed=1, overwrite=True)
    with pytest.raises(DefragError, match="was replaced"):
        list(chunks)


def test_an_export_deletes_the_staged_files_of_a_killed_export(packed, tmp_path):
    script = "import defrag, os; from defrag.exports.staging import ExportStaging; "
    script += "ExportStaging.publish = lambda *_: os._exit(9); "
    script += f"defrag.export({str(packed.path)!r}, 'a', format='bin')"
    assert subprocess.run(
        [command()[0], "-c", script], cwd=tmp_path
    ).returncode == 9 and os.listdir(tmp_path)
    defrag.export(packed, tmp_path / "a", format="bin")
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "a.mask.bin"]


@pytest.mark.parametrize("arguments", [["shuffle"], ["export", "--format", "bin"]], ids=str)
def test_a_full_disk_is_reported_with_its_file(packed, tmp_path, arguments):
    import resource

    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2)}
    said = cli(*arguments, packed.path, "-o", tmp_path / "out", ok=False, **limit).stderr
    assert "File too large" in said and str(tmp_path / "out") in said


@pytest.fixture
def server():
    """Yield a local server's URL, and a dict for each file's answers, of which the last is repeated."""
    answers = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            waiting = answers.get(self.path.rpartition("/")[2], [404])
            if (answer := waiting.pop(0) if len(waiting) > 1 else waiting[0]) is None:
                return  # the connection just ends
            body, status = (answer, 200) if isinstance(answer, bytes) else (b"", answer)
            self.send_response(status)
            codes = {404: "EntryNotFound", 403: "GatedRepo"}
            headers = {
                "Content-Length": len(body),
                "ETag": hash(body),
                "X-Repo-Commit": "0" * 40,
                "Retry-After": 0,
            }
            for name, value in (
                headers | ({"X-Error-Code": codes[status]} if status in codes else {})
            ).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", answers
        running.shutdown()


def test_a_download_is_retried_only_after_a_transient_error(pack, server, monkeypatch, caplog):
    monkeypatch.setattr(stores, "_FIRST_WAIT", 0)
    url, answers = server
    answers |= {"a.jsonl": [None, 503, 429, b'{"text": "a"}'], "b.jsonl": [None]}
    assert_holds(pack(f"{url}/a.jsonl").path, byte_ids("a"))
    for name in ("b.jsonl", "absent.jsonl"):
        with pytest.raises(DefragError, match=f"{name} cannot be read"):
            pack(f"{url}/{name}")
    assert caplog.text.count("trying again") == 6


def test_a_remote_read_resumes_where_it_failed(pack, monkeypatch):
    import fsspec
    from fsspec.implementations.memory import MemoryFile

    def read(self, size, failures=iter([False, True, True]), real=MemoryFile.read):  # noqa: B008
        if next(failures, False):
            raise fsspec.FSTimeoutError
        return real(self, size)

    fsspec.filesystem("memory").pipe("flaky.jsonl", b'{"text": "a"}\n')
    monkeypatch.setattr(stores, "_FIRST_WAIT", 0)
    monkeypatch.setattr(MemoryFile, "read", read)
    assert_holds(pack("memory://flaky.jsonl").path, byte_ids("a"))


@pytest.mark.full
@pytest.mark.parametrize(
    ("status", "said"), [(429, "HTTP 429"), (403, "log in"), (404, '"eos_id": 7')]
)
def test_a_hub_that_does_not_answer_is_not_taken_for_a_missing_file(server, tmp_path, status, said):
    from huggingface_hub import hf_hub_download

    url, answers = server
    answers |= {"tokenizer_config.json": [status], "config.json": [b'{"eos_token_id": 7}']}
    answers["tokenizer.json"] = [Path(hf_hub_download(GPT2, "tokenizer.json")).read_bytes()]
    script = (
        "import time, defrag; time.sleep = lambda _: None; "
        "defrag.pack(['a'], 'out', tokenizer='some/model', chunk_size=8, strategy='pad'); "
        "print(open('out/manifest.json').read())"
    )
    environment = os.environ | {
        "HF_ENDPOINT": url,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "NO_PROXY": "127.0.0.1",
    }
    done = subprocess.run(
        [command()[0], "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert said in done.stdout + done.stderr and bool(done.returncode) == (status != 404)


def test_an_array_loads_while_another_thread_parses_python(tmp_path):
    """The collector lets other code run in the middle of a parse, as it lets another thread."""
    files.save_array(path := tmp_path / "a.npy", np.arange(3))
    interrupted, threshold = [], gc.get_threshold()

    def interrupt(*_):
        if (frame := sys._getframe(1)).f_code is ast.parse.__code__ and interrupted in (
            [],
            [frame],
        ):
            interrupted[:] = [frame]  # only the first parse
            ast.literal_eval("[[1]]")

    gc.callbacks.append(interrupt)
    gc.set_threshold(1)
    try:
        assert files.load_array(path).tolist() == [0, 1, 2]
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(interrupt)
