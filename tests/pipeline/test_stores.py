"""Folders in a real S3 server on the loopback, which can be told to fail."""

import io
import itertools
import json
import logging
import os
import pickle
import random
import shutil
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
    with pytest.raises(DefragError, match="already holds packed data"):
        defrag.pack("a.jsonl", sent.path, validation="20%", **OPTIONS)


SPLIT = {"validation": "60%", "limit": 12}
REPACK = {"chunk_size": 1024, "workers": 1, "strategy": "best-fit", "overwrite": True}
IN_PLACE = {"workers": 1, "overwrite": True}
#: For each way of replacing a folder, the options of the old folder and the command.
REPLACEMENTS = {
    "remove": ({"limit": 12}, lambda url: defrag.remove(url, url, ids="d3", **IN_PLACE)),
    "remove from a pair": (SPLIT, lambda url: defrag.remove(url, url, ids="d3", **IN_PLACE)),
    "shuffle": ({"limit": 12}, lambda url: defrag.shuffle(url, url, seed=1, **IN_PLACE)),
    "repack a pair": (SPLIT, lambda url: defrag.pack(url, url, **REPACK)),
    "delete the validation folder": (
        SPLIT,
        lambda url: defrag.pack(url, url, validation="none", **REPACK),
    ),
    "pack fewer shards": (
        {"limit": 60},
        lambda url: defrag.pack("a.jsonl", url, limit=12, **OPTIONS, overwrite=True),
    ),
    "add a validation folder": (
        {"limit": 12},
        lambda url: defrag.pack("a.jsonl", url, **SPLIT, **OPTIONS, overwrite=True),
    ),
}


def put_files(s3, path, files):
    s3.system.pipe({f"{s3.url}/{path}/{name}": data for name, data in files.items()})


def visible_files(files, folder=""):
    return {n: data for n, data in files.items() if n.startswith(folder) and ".defrag" not in n}


def count_changes(s3):
    changes = [key for method, key in s3.requests if method in ("PUT", "DELETE")]
    return sum(not key.endswith("probe") for key in changes)


def interrupt(s3, refused_key, command):
    """Run a command that stops at its first PUT of this key, and move to a fresh machine."""
    s3.fault = lambda method, key: method == "PUT" and key.endswith(refused_key) and 403
    with pytest.raises(DefragError, match="cannot be written"):
        command()
    s3.fault = lambda *_: None
    shutil.rmtree("cache", ignore_errors=True)


TRIES_ALL_FAILURES = bool(os.environ.get("ALL_FAILURES"))


@pytest.mark.parametrize("name", REPLACEMENTS if TRIES_ALL_FAILURES else ["shuffle"])
def test_a_replacement_that_stops_anywhere_is_finished_from_the_store_alone(s3, name):
    """One command stops at one request. ALL_FAILURES=1 stops every command at each in turn."""
    old_options, command = REPLACEMENTS[name]
    url = f"{s3.url}/x/p"
    defrag.pack("a.jsonl", "x/p", **old_options, **OPTIONS)
    old = local_files("x")
    put_files(s3, "x", old)
    s3.requests.clear()
    command(url)
    numbers = range(count_changes(s3))
    new = s3.files("x")
    assert new == visible_files(new) != old
    if not TRIES_ALL_FAILURES:
        numbers = random.Random(name).sample(numbers, 1)

    for number in numbers:
        s3.system.rm(f"{s3.url}/x", recursive=True)
        put_files(s3, "x", old)
        s3.fault = refusing(number)
        with pytest.raises(DefragError, match="cannot be"):
            command(url)
        s3.fault = lambda *_: None
        shutil.rmtree("cache")

        files = s3.files("x")
        if "p/manifest.json" in files:
            assert visible_files(files) in (old, new)
        else:
            with pytest.raises(DefragError, match=r"is unfinished.*on any machine"):
                PackedFolder(url)
        if "p-valid/manifest.json" in files:
            whole_folders = [visible_files(whole, "p-valid/") for whole in (old, new)]
            assert visible_files(files, "p-valid/") in whole_folders
        command(url)
        assert s3.files("x") == new


def test_a_replacement_sends_each_changed_file_once_and_no_other(s3):
    corpus = Path("a.jsonl").absolute()
    defrag.pack(corpus, "p", limit=60, **OPTIONS)
    old = local_files("p")
    put_files(s3, "p", old)
    defrag.remove("p", "p", ids="d3", **IN_PLACE)
    new = local_files("p")
    changed = {name for name in new if new[name] != old.get(name)}
    url = f"{s3.url}/p"
    s3.requests.clear()

    interrupt(s3, "manifest.json", lambda: defrag.remove(url, url, ids="d3", **IN_PLACE))
    assert visible_files(s3.files("p")) == old
    with pytest.raises(DefragError, match="no files to read"):
        defrag.pack(f"{s3.url}/**/excluded.parquet", "out", **OPTIONS)
    defrag.remove(url, url, ids="d3", **IN_PLACE)

    staged = [key for key in s3.counts("PUT").elements() if ".defrag-staged" in key]
    assert sorted(key.rpartition("/")[2] for key in staged) == sorted(changed) != sorted(new)
    assert s3.files("p") == new and not os.listdir("cache/work")


def test_an_interrupted_overwrite_resumes_from_its_work_folder(s3, monkeypatch):
    defrag.pack(["the old text"], "p", **OPTIONS)
    put_files(s3, "p", local_files("p"))
    url = f"{s3.url}/p"
    options = OPTIONS | {"overwrite": True, "work": "work"}
    interrupt(s3, "chunks-00000.npy", lambda: defrag.pack(["the new text"], url, **options))
    monkeypatch.setattr(BlockTokenizer, "tokenize_records", None)
    assert bytes(defrag.pack(["the new text"], url, **options)[0].tokens[:7].tolist()) == b"the new"
    assert not os.listdir("work")


def test_an_unfinished_replacement_is_not_read_or_written_around(s3):
    defrag.pack("a.jsonl", "x/p", **SPLIT, **OPTIONS)
    put_files(s3, "x", local_files("x"))
    url = f"{s3.url}/x/p"
    valid = f"{url}-valid"
    interrupt(s3, "p/manifest.json", lambda: defrag.remove(url, url, ids="d3", **IN_PLACE))
    with pytest.raises(DefragError, match="is unfinished"):
        defrag.pack(url, "out", **REPACK)
    with pytest.raises(DefragError, match="is being replaced"):
        defrag.shuffle(valid, valid, **IN_PLACE)

    # Any other command finishes the removal first, and so learns of it.
    packed = defrag.pack("a.jsonl", url, **SPLIT, **OPTIONS, overwrite=True)
    assert packed.report()["ledger"]["tokens_left_out"]["removed"] > 0

    interrupt(s3, "p-valid/manifest.json", lambda: defrag.shuffle(valid, valid, **IN_PLACE))
    with pytest.raises(DefragError, match="p-valid is unfinished"):
        defrag.remove(url, "out", ids="d4")


def test_a_replacement_whose_staged_files_were_deleted_needs_its_work_folder(s3):
    defrag.pack("a.jsonl", "p", limit=12, **OPTIONS)
    put_files(s3, "p", local_files("p"))
    defrag.remove("p", "p", ids="d3", **IN_PLACE)
    url = f"{s3.url}/p"
    interrupt(
        s3, "p/manifest.json", lambda: defrag.remove(url, url, ids="d3", work="work", **IN_PLACE)
    )
    s3.system.rm(f"{url}/.defrag-staged", recursive=True)

    with pytest.raises(DefragError, match="has its work folder"):
        defrag.remove(url, url, ids="d3", **IN_PLACE)
    with pytest.raises(DefragError, match="knew of removed"):
        defrag.pack("a.jsonl", url, **OPTIONS, overwrite=True)
    defrag.remove(url, url, ids="d3", work="work", **IN_PLACE)
    assert s3.files("p") == local_files("p")


def test_a_store_with_real_folders_and_no_checksums_is_replaced_and_repaired(s3):
    url = f"local://{Path.cwd()}/p"
    defrag.pack("a.jsonl", url, limit=12, **OPTIONS)
    names = sorted(os.listdir("p"))
    untouched = os.stat("p/index-00000.bin").st_mtime_ns
    chunks = Path("p/chunks-00000.npy")
    chunks.write_bytes(chunks.read_bytes()[::-1])
    assert defrag.verify(defrag.pack("a.jsonl", url, limit=12, **OPTIONS, overwrite=True))
    assert sorted(os.listdir("p")) == names
    assert os.stat("p/index-00000.bin").st_mtime_ns == untouched


def test_folder_markers_and_the_output_are_not_taken_for_input(s3):
    bucket = s3.url.removeprefix("s3://")
    for key in (
        "in/",
        "in/a/",
        "in/empty/",
        "in/a_$folder$",
        "in/p/",
        "in/p/old/",
        "in/p_$folder$",
    ):
        s3.system.call_s3("put_object", Bucket=bucket, Key=key, Body=b"")
    put_files(s3, "in", {"a/b.jsonl": jsonl(RECORDS[:3]).encode()})
    url = f"{s3.url}/in/p"
    defrag.pack(f"{s3.url}/in", url, **OPTIONS)
    for pattern in ("in/", "in/*", "in/**", "in/a/*", "in/*/*"):
        result = defrag.estimate(f"{s3.url}/{pattern}", url, **OPTIONS, overwrite=True)
        assert result["inputs"][0]["records"] == 3
    assert defrag.verify(url, f"{s3.url}/in")


def test_a_repack_from_a_store_equals_one_from_a_disk(s3):
    write(Path("b.jsonl"), jsonl(RECORDS[:40]))
    defrag.pack("a.jsonl", "x/p", validation="30%", limit=30, keep_field=["topic"], **OPTIONS)
    defrag.remove("x/p", "x/p", ids="d3", **IN_PLACE)
    put_files(s3, "x", local_files("x"))
    estimates = {}
    for output, folder in (("near/p", Path("x/p")), ("far/p", f"{s3.url}/x/p")):
        defrag.pack([folder, Path("b.jsonl")], output, **REPACK)
        estimate = defrag.estimate([folder, Path("b.jsonl")], **REPACK)
        estimates[output] = estimate["tokens"], estimate["validation_tokens"]
    assert estimates["far/p"] == estimates["near/p"]
    for name in ("p", "p-valid"):
        near, far = (
            json.loads(Path(top, name, "manifest.json").read_text()) for top in ("near", "far")
        )
        for key in ("files", "ledger", "removed", "fields"):
            assert far[key] == near[key]
        assert far["removed"] and "excluded.parquet" in far["files"]


def test_a_repack_reads_a_folder_that_exceeds_the_cache_about_once(s3, monkeypatch):
    defrag.pack("a.jsonl", "p", **OPTIONS)
    put_files(s3, "p", local_files("p"))
    monkeypatch.setenv("DEFRAG_CACHE_SIZE", "40000")
    for command in (defrag.pack, defrag.estimate):
        s3.requests.clear()
        command(f"{s3.url}/p", "out", **REPACK)
        downloads = [count for key, count in s3.counts("GET").items() if "chunks-" in key]
        assert len(downloads) > 2 and set(downloads) == {1}
        shutil.rmtree("cache")


def test_a_repack_writes_no_password_into_the_manifest(s3):
    files = fsspec.filesystem("memory")
    root = f"memory://user:secret@{uuid.uuid4().hex}"
    defrag.pack("a.jsonl", f"{root}/p", **SPLIT, **OPTIONS)
    defrag.pack(f"{root}/p", "out", **REPACK)
    files.rm(root, recursive=True)
    for folder in ("out", "out-valid"):
        manifest = Path(folder, "manifest.json").read_text()
        assert "memory://" in manifest and "secret" not in manifest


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


def test_an_interrupted_first_upload_keeps_the_record_of_removed_documents(s3):
    here = defrag.pack("a.jsonl", "p", limit=20, **OPTIONS)
    url = f"{s3.url}/p"
    interrupt(s3, "manifest.json", lambda: defrag.remove(here, url, ids="d5"))
    with pytest.raises(DefragError, match="knew of removed"):
        defrag.pack("a.jsonl", url, overwrite=True, **OPTIONS)
    defrag.remove(here, url, ids="d5")
    assert s3.counts("PUT")["p/chunks-00000.npy"] == 1 and defrag.verify(url)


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
