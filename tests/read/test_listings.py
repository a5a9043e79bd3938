"""Listing a remote folder never loses a file in silence, even if some requests fail."""

import fsspec
import httpx
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import write

import defrag
from defrag.support import stores as retrying


class Flaky(MemoryFileSystem):
    """A store that lists folder by folder, as sftp and hdfs do, and raises each of `faults` once."""

    protocol, find, faults = "flaky", fsspec.AbstractFileSystem.find, None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def ls(self, path, detail=True, **options):
        if fault := self.faults.pop(("ls", path), None):
            raise fault
        return super().ls(path, detail, **options)

    def info(self, path, **options):
        if fault := self.faults.pop(("info", path), None):
            raise fault
        return super().info(path, **options)


@pytest.mark.parametrize("call", [("ls", "/c/b"), ("info", "/c")], ids=str)
@pytest.mark.parametrize("fault", [TimeoutError(), httpx.ReadError("lost")], ids=repr)
def test_a_failed_listing_request_is_retried(pack, monkeypatch, call, fault):
    monkeypatch.setattr(retrying, "_FIRST_WAIT", 0)
    monkeypatch.setattr(Flaky, "faults", {call: fault})
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    for name in ("a/x.jsonl", "b/x.jsonl", "README.md"):
        Flaky().pipe_file(f"/c/{name}", b'{"text": "a"}\n')
    assert pack("flaky://c").report()["ledger"]["records"] == 2 and not Flaky.faults


def test_a_link_that_a_remote_listing_does_not_follow_is_refused(pack, tmp_path):
    for name in ("c", "elsewhere"):
        (tmp_path / name).mkdir()
        write(tmp_path / name / "x.jsonl", '{"text": "a"}')
    (tmp_path / "c/b").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(defrag.DefragError, match="c/b is a link"):
        pack(f"local://{tmp_path}/c")
    assert pack(f"file://{tmp_path}/c").report()["ledger"]["records"] == 2
