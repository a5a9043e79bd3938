"""Folders in a real S3 server on the loopback, which can be told to fail."""

import io
import itertools
import logging
import os
import pickle
import subprocess
import sys
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from support import cli, data_files, jsonl, topical, write
from werkzeug.serving import make_server

import defrag
from defrag import DefragError, PackedFolder
from defrag.folder import caching
from defrag.folder import write as writing
from defrag.support import stores
from defrag.tokenize.blocks import BlockTokenizer

RECORDS = topical(120)
OPTIONS = {"tokenizer": "bytes", "chunk_size": 512, "workers": 1, "strategy": "best-fit"}


class Store:
    """An S3 server that logs its requests. If `fault(method, key)` returns a status, it answers that."""

    def __init__(self):
        self._app, self.requests, self.sent = DomainDispatcherApplication(create_backend_app), [], 0
        self.fault = lambda method, key: None

    def __call__(self, environ, respond):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"].split("/", 2)[-1]
        if status := self.fault(*request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(f"{status} No", [("Content-Length", "0")])
            return []
        self.requests.append(request)
        body = b"".join(self._app(environ, respond))
        self.sent += len(body)
        return [body]

    def counts(self, method):
        return Counter(key for verb, key in self.requests if verb == method)

    def files(self, path):
        self.system.invalidate_cache()
        root = f"{self.url}/{path}".removeprefix("s3://")
        return {key[len(root) + 1 :]: self.system.cat_file(key) for key in self.system.find(root)}


@pytest.fixture(scope="module")
def server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    running = make_server("127.0.0.1", 0, store := Store(), threaded=True)
    threading.Thread(target=running.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        settings = {
            "ENDPOINT_URL": f"http://127.0.0.1:{running.server_port}", "ACCESS_KEY_ID": "a",
            "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true",
            "MAX_ATTEMPTS": "1",
        }  # fmt: skip
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        for name in ("NO_PROXY", "no_proxy"):
            patch.setenv(name, "127.0.0.1")
        store.system = fsspec.filesystem("s3")
        yield store
    running.shutdown()


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_FIRST_WAIT", 0)
    monkeypatch.setattr(writing, "chunks_per_shard", lambda *_: 32)
    monkeypatch.setenv("DEFRAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", jsonl(RECORDS))
    server.fault, server.url = lambda *_: None, f"s3://{uuid.uuid4().hex}"
    server.system.mkdir(server.url)
    server.requests.clear()
    return server


def local_files(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*.*")}


def tokens_of(chunks):
    return [chunk.tokens.tolist() for chunk in chunks]


def cache_bytes():
    return sum(path.stat().st_size for path in Path("cache/folders").iterdir())


def refusing(number):
    """Return a fault that lets this many PUT and DELETE requests through, and refuses the rest."""
    changes = itertools.count()

    def fault(method, key):
        is_change = method in ("PUT", "DELETE") and not (number >= 0 and key.endswith("probe"))
        return is_change and next(changes) >= number and 403

    return fault


def test_a_folder_in_a_store_has_the_same_bytes_and_batches_as_a_local_one(s3):
    from torch.utils.data import DataLoader

    from defrag.training import Collator, PackedStream

    failures = itertools.cycle([None] * 6 + [500])
    s3.fault = lambda *_: next(failures)
    # With a relative path, the recipe would say how the input is found from each output.
    corpus = Path("a.jsonl").absolute()
    sent = defrag.pack(corpus, f"{s3.url}/p", validation="20%", **OPTIONS)
    here = defrag.pack(corpus, "p", validation="20%", **OPTIONS)
    s3.fault = lambda *_: None
    assert s3.files("p") == local_files("p") and s3.files("p-valid") == local_files("p-valid")
    assert [key for method, key in s3.requests if method == "PUT"][-1] == "p/manifest.json"
    assert sorted(os.listdir()) == ["a.jsonl", "cache", "p", "p-valid"] and not os.listdir(
        "cache/work"
    )
    assert sent.report() == here.report() and sent.explain(3) == here.explain(3)
    assert tokens_of(pickle.loads(pickle.dumps(sent))) == tokens_of(here)
    assert "tokens" in cli("verify", sent.path, "a.jsonl").stdout

    def batches(folder):
        stream = PackedStream(folder, batch_size=4, seed=1)
        return [
            b["input_ids"].tolist()
            for b in DataLoader(stream, 4, num_workers=2, collate_fn=Collator())
        ]

    assert batches(f"{s3.url}/p") == batches("p")
    with pytest.raises(DefragError, match="already holds a packing"):
        defrag.pack("a.jsonl", sent.path, validation="20%", **OPTIONS)


def test_an_upload_that_stops_anywhere_never_looks_finished_and_resumes(s3, monkeypatch):
    corpus = Path("a.jsonl").absolute()
    options, url = OPTIONS | {"overwrite": True, "limit": 20, "work": "work"}, f"{s3.url}/p"
    defrag.pack(corpus, "old", limit=60, **OPTIONS)
    defrag.pack(corpus, "new", **options | {"work": None})
    old, new = local_files("old"), local_files("new")
    for number in itertools.count():
        s3.system.pipe({f"{url}/{name}": data for name, data in old.items()})
        s3.requests.clear()
        s3.fault = refusing(number)
        try:
            defrag.pack(corpus, url, **options)
            break
        except DefragError as error:
            assert "cannot be" in str(error)
        s3.fault = lambda *_: None
        if "manifest.json" in (found := s3.files("p")):
            found.pop(".defrag-work", None)
            assert found in (old, new)
        else:
            with pytest.raises(DefragError, match="is unfinished"):
                PackedFolder(url)
        with monkeypatch.context() as patch:
            patch.setattr(BlockTokenizer, "tokenize_records", None)
            defrag.pack(corpus, url, **options)
        assert s3.files("p") == new and not os.listdir("work")
        assert {
            n
            for key, n in s3.counts("PUT").items()
            if ".defrag" not in key and "manifest" not in key
        } == {1}
    assert number > len(new)


def test_a_killed_upload_resumes_without_sending_a_file_twice(s3):
    arguments = (
        "pack",
        "a.jsonl",
        "-o",
        f"{s3.url}/p",
        "--tokenizer",
        "bytes",
        "--chunk-size",
        "512",
    )
    arguments += "--strategy", "pad", "--workers", "1"
    with subprocess.Popen([sys.executable, "-m", "defrag", *arguments]) as run:
        s3.fault = lambda method, key: (
            (method, key) == ("PUT", "p/index-00000.bin") and (run.kill() or 500)
        )
    s3.fault = lambda *_: None
    assert run.returncode == -9 and "unfinished" in cli("report", f"{s3.url}/p", ok=False).stderr
    with pytest.raises(DefragError, match="holds an unfinished upload"):
        defrag.pack("a.jsonl", f"{s3.url}/p", work="elsewhere", **OPTIONS)
    cli(*arguments)
    assert s3.counts("PUT")["p/chunks-00000.npy"] == 1 and defrag.verify(f"{s3.url}/p", "a.jsonl")


def test_a_run_that_finished_meanwhile_is_not_overwritten(s3, monkeypatch):
    real = writing.gather_shard

    def overtaken(*task):
        if writing.gather_shard is not real:
            monkeypatch.setattr(writing, "gather_shard", real)
            defrag.pack(["another"], f"{s3.url}/p", work="elsewhere", **OPTIONS)
        return real(*task)

    monkeypatch.setattr(writing, "gather_shard", overtaken)
    with pytest.raises(DefragError, match="another run has written"):
        defrag.pack("a.jsonl", f"{s3.url}/p", **OPTIONS)
    assert defrag.verify(f"{s3.url}/p", ["another"])


def test_shuffle_remove_and_export_read_from_and_write_to_a_store(s3):
    for root in (s3.url, "here"):
        defrag.pack("a.jsonl", f"{root}/p", **OPTIONS)
        defrag.shuffle(f"{root}/p", f"{root}/s", seed=2, shard_chunks=50)
        defrag.remove(f"{root}/s", f"{root}/s", ids="d3", overwrite=True)
        for form in ("megatron", "sorted"):
            defrag.export(f"{root}/s", f"{root}/x/{form}", format=form, budget="50chunks")
        with pytest.raises(DefragError, match="listed as removed there"):
            defrag.shuffle(f"{root}/p", f"{root}/s", overwrite=True)
        with pytest.raises(DefragError, match=r"megatron\.bin exists"):
            defrag.export(f"{root}/s", f"{root}/x/megatron", format="megatron")
    assert data_files("here/s").items() <= s3.files("s").items() and s3.files("x") == local_files(
        "here/x"
    )


def test_an_interrupted_export_has_no_index_file_and_resumes(s3):
    here = defrag.pack("a.jsonl", "p", **OPTIONS)
    defrag.export(here, "x/a", format="megatron")
    s3.fault = refusing(2)
    with pytest.raises(DefragError, match="cannot be written"):
        defrag.export(here, f"{s3.url}/x/a", format="megatron")
    s3.fault = lambda *_: None
    assert sorted(s3.files("x")) == ["a.bin", "a.unfinished"]
    defrag.export(here, f"{s3.url}/x/a", format="megatron")
    assert s3.files("x") == local_files("x") and s3.counts("PUT")["x/a.bin"] == 1


def test_an_export_replaces_only_its_own_files_and_stops_if_another_run_takes_over(s3):
    here, stem = defrag.pack("a.jsonl", "p", **OPTIONS), f"{s3.url}/x/a"
    s3.system.pipe_file(f"{stem}.bin", b"the user's")
    s3.fault = refusing(1)
    with pytest.raises(DefragError, match="cannot be written"):
        defrag.export(here, stem, format="parquet")
    s3.fault = lambda *_: None
    with pytest.raises(DefragError, match=r"a\.bin exists"):
        defrag.export(here, stem, format="bin")

    def overtake(*request):
        if request == ("PUT", "x/a.mask.bin"):
            s3.system.pipe_file(f"{stem}.unfinished", b'{"owner": "another"}')

    s3.fault = overtake
    with pytest.raises(DefragError, match="has taken over"):
        defrag.export(here, stem, format="bin", overwrite=True)
    assert "a.bin" not in s3.files("x")


def test_an_export_to_a_store_never_pairs_splits_of_different_runs(s3):
    for name, share in (("old", "50%"), ("new", "20%")):
        folder = defrag.pack("a.jsonl", f"{s3.url}/{name}", validation=share, **OPTIONS)
        defrag.export(folder, f"{name}/a", format="megatron")
    old = local_files("old")
    new = local_files("new")
    assert sorted(new) == ["a-valid.bin", "a-valid.idx", "a.bin", "a.idx"]

    for number in itertools.count():
        s3.system.pipe({f"{s3.url}/x/{name}": data for name, data in old.items()})
        s3.fault = refusing(number)
        try:
            defrag.export(folder, f"{s3.url}/x/a", format="megatron", overwrite=True)
            break
        except DefragError as error:
            assert "cannot be" in str(error)
        s3.fault = lambda *_: None
        files = s3.files("x")
        files.pop("a.unfinished", None)
        assert "a.idx" not in files or files in (old, new)
        defrag.export(folder, f"{s3.url}/x/a", format="megatron", overwrite=True)
        assert s3.files("x") == new
    assert number > len(new)

    s3.fault = lambda *_: None
    unsplit = defrag.pack("a.jsonl", "unsplit", **OPTIONS)
    with pytest.raises(DefragError, match=r"a-valid\.bin may be from an earlier split"):
        defrag.export(unsplit, f"{s3.url}/x/a", format="megatron", overwrite=True)
    assert s3.files("x") == new


def test_a_failed_upload_of_a_single_file_keeps_the_old_file(s3):
    folder = defrag.pack("a.jsonl", "p", **OPTIONS)
    s3.system.pipe_file(f"{s3.url}/x/a.parquet", b"old")
    s3.fault = lambda method, key: (method, key) == ("PUT", "x/a.parquet") and 403
    with pytest.raises(DefragError, match="cannot be written"):
        defrag.export(folder, f"{s3.url}/x/a", format="parquet", overwrite=True)
    assert s3.files("x")["a.parquet"] == b"old"


def test_an_interrupted_upload_keeps_the_record_of_removed_documents(s3):
    defrag.remove(defrag.pack("a.jsonl", "p", limit=20, **OPTIONS), url := f"{s3.url}/p", ids="d5")
    s3.fault = refusing(3)
    with pytest.raises(DefragError, match="cannot be"):
        defrag.shuffle(url, url, seed=1, overwrite=True)
    s3.fault = lambda *_: None
    with pytest.raises(DefragError, match="knew of removed"):
        defrag.pack("a.jsonl", url, overwrite=True, work="elsewhere", **OPTIONS)


def test_many_readers_share_a_tiny_cache(s3, monkeypatch):
    expected = tokens_of(defrag.pack("a.jsonl", "p", **OPTIONS))
    monkeypatch.setenv("DEFRAG_CACHE_SIZE", "70000")
    url = f"local://{Path.cwd()}/p"
    with ThreadPoolExecutor(4) as threads:
        found = [threads.submit(lambda: tokens_of(PackedFolder(url))) for _ in range(3)]
        assert defrag.verify(url, workers=4) and all(own.result() == expected for own in found)


def test_the_cache_is_bounded_and_a_shuffled_epoch_does_not_thrash_it(s3, monkeypatch):
    here = defrag.pack("a.jsonl", "p", **OPTIONS)
    s3.system.put("p", f"{s3.url}/p", recursive=True)
    size, limit = sum(map(len, local_files("p").values())), 40_000
    monkeypatch.setenv("DEFRAG_CACHE_SIZE", str(limit))
    there = PackedFolder(f"{s3.url}/p")
    for order in (range(len(here)), np.random.default_rng(0).permutation(len(here))):
        s3.sent = 0
        for number in order:
            assert there[number].tokens.tolist() == here[number].tokens.tolist()
            assert cache_bytes() <= limit < size
        assert s3.sent < 1.3 * size
    assert defrag.verify(there) and cache_bytes() <= limit


def test_a_damaged_file_is_fetched_again_if_cached_and_reported_if_in_the_store(s3, monkeypatch):
    there = defrag.pack("a.jsonl", url := f"{s3.url}/p", **OPTIONS)
    expected = tokens_of(there)
    s3.requests.clear()
    assert tokens_of(PackedFolder(url)) == expected and "p/chunks-00000.npy" not in s3.counts("GET")
    for path in Path("cache/folders").iterdir():
        path.write_bytes(path.read_bytes()[::-1])
    assert tokens_of(there) == expected
    s3.system.pipe_file(name := f"{url}/chunks-00001.npy", s3.system.cat_file(name)[::-1])
    with pytest.raises(DefragError, match=r"chunks-00001\.npy is damaged"):
        defrag.verify(url)
    assert defrag.verify(defrag.pack("a.jsonl", url, overwrite=True, **OPTIONS))
    monkeypatch.setattr(caching, "_MANIFEST_RECHECK_SECONDS", 0)
    defrag.remove(defrag.pack("a.jsonl", "p", **OPTIONS), url, ids="d0", overwrite=True)
    with pytest.raises(DefragError, match="was replaced"):
        there[0]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.jsonl.zst"])
def test_an_input_is_fetched_about_once(s3, name):
    rng = np.random.default_rng(0)
    rows = [{"text": "a", "html": rng.bytes(2000).hex(), "id": str(i)} for i in range(5000)]
    pq.write_table(pa.Table.from_pylist(rows), table := io.BytesIO(), 500)
    text = jsonl(rows).encode()
    data = {"parquet": table.getvalue(), "jsonl": text, "zst": pa.compress(text, "zstd", True)}
    s3.system.pipe_file(f"{s3.url}/{name}", data := data[name.rpartition(".")[2]])
    s3.sent = 0
    assert (
        defrag.pack(f"{s3.url}/{name}", "p", **OPTIONS | {"workers": 3}).report()["ledger"][
            "records"
        ]
        == 5000
    )
    assert s3.sent < 1.3 * len(data)


def test_new_input_files_are_listed_and_requests_grow_linearly_with_them(s3):
    calls = []
    for count in (8, 32):
        other = fsspec.filesystem("s3", skip_instance_cache=True)
        other.pipe(
            {f"{s3.url}/in/{n}.jsonl": jsonl(RECORDS[n : n + 1]).encode() for n in range(count)}
        )
        s3.requests.clear()
        assert (
            defrag.pack(f"{s3.url}/in", f"p{count}", **OPTIONS).report()["ledger"]["records"]
            == count
        )
        calls.append(len(s3.requests))
    assert calls[1] <= 4 * calls[0] and s3.counts("GET")["in/31.jsonl"] == 1


def test_an_unwritable_store_is_reported_before_any_input_is_read(s3):
    with pytest.raises(DefragError, match="no such folder"):
        PackedFolder(f"{s3.url}/absent")
    with pytest.raises(DefragError, match="two slashes"):
        defrag.pack("a.jsonl", Path(f"{s3.url}/p"), **OPTIONS)
    for url, fault in (("s3://no-such-bucket/p", s3.fault), (f"{s3.url}/p", refusing(-1))):
        s3.fault = fault
        with pytest.raises(DefragError, match="cannot be written"):
            defrag.pack("absent.jsonl", url, **OPTIONS)
