"""Send finished files to a store, which can neither rename nor lock.

While they are on their way, an object beside them says so, and the file that readers open first is
absent. A local receipt for each lets a killed upload go on.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from defrag.folder.manifest import MANIFEST, WORK, our_files
from defrag.options import StrPath
from defrag.support.errors import DefragError
from defrag.support.files import describe_file, digest_of, load_value, save_value
from defrag.support.stores import Place, Url, local_output
from defrag.support.workers import Workers
from retrievers.kernels import cache_folder

_PROBE = ".defrag-probe"


def work_folder(output: Place, work: StrPath | None, is_prefix: bool = False) -> Path:
    """Where an output is made: in its own place, if that is on a disk."""
    if isinstance(output, Path):
        if work is not None:
            raise DefragError("--work has no effect unless the output is a URL")
        return output
    if "/" not in output.text.partition("://")[2]:
        raise DefragError(f"{output} is a bucket: name a path in it")
    # A store that will refuse the result says so before the work.
    probe = output.with_name(output.name + _PROBE) if is_prefix else output / _PROBE
    probe.write_bytes(b"")
    probe.unlink()
    return (cache_folder("work") if work is None else local_output(work)) / digest_of(str(output))


@dataclass(frozen=True)
class Notice:
    """The object that says whose upload is under way. The last run to post it goes on."""

    url: Url
    owner: str

    def read(self) -> dict[str, Any]:
        return dict(json.loads(self.url.read_bytes())) if self.url.is_file() else {}

    def post(self, **more: object) -> None:
        self.url.write_bytes(json.dumps({"owner": self.owner, **more}).encode())

    def refuse_lost(self) -> None:
        if self.read().get("owner") != self.owner:
            advice = "a file of each may be there, so run one of them again with --overwrite"
            raise DefragError(f"another run has taken over {self.url.parent}; {advice}")


def send(
    files: Sequence[tuple[Path, Url]], receipts: Path, notice: Notice, workers: Workers
) -> None:
    """Afterwards all of them are there, as they were sent."""
    receipts.mkdir(exist_ok=True)
    tasks = [(local, url, receipts / digest_of(str(url)), notice) for local, url in files]
    marks = workers.run("sending", _send, tasks, unit="file")
    now = workers.run("checking", Url.marks, [(url,) for _, url in files], unit="file")
    notice.refuse_lost()
    for (_, url), sent, found in zip(files, marks, now, strict=True):
        if sent != found:
            raise DefragError(f"{url} changed after it was sent; is another run writing there?")


def _send(local: Path, url: Url, receipt: Path, notice: Notice) -> tuple[int, str] | None:
    checksum, earlier = describe_file(local), load_value(receipt)
    if earlier and earlier == [checksum, list((marks := url.marks()) or ())]:
        return marks
    receipt.unlink(missing_ok=True)
    notice.refuse_lost()
    url.copy_from(local)
    if not (marks := url.marks()) or marks[0] != checksum["bytes"]:
        raise DefragError(f"{url} did not arrive whole; run the command again")
    save_value(receipt, [checksum, marks])
    return marks


def manifest_mark(place: Any) -> str | None:
    path = place / MANIFEST
    return xxhash.xxh3_128_hexdigest(path.read_bytes()) if path.is_file() else None


@dataclass(frozen=True)
class Delivery:
    """Of a packed folder, which this `job` makes."""

    place: Any
    job: str

    @staticmethod
    def is_unfinished(place: Url) -> bool:
        return (place / WORK).is_file() and not (place / MANIFEST).is_file()

    @property
    def _notice(self) -> Notice:
        return Notice(self.place / WORK, self.job)

    def refuse_other(self, overwrite: bool) -> None:
        if self.is_unfinished(self.place) and (notice := self._notice.read())["owner"] != self.job:
            problem = (
                f"{self.place} holds an unfinished upload from other input, settings or --work"
            )
            if notice["remembers"]:
                lost = "which knew of removed or held-out documents"
                raise DefragError(f"{problem}, {lost}: finish that, or delete it")
            if not overwrite:
                raise DefragError(f"{problem}; finish that, or go on with --overwrite")

    def vacate(self, remembers: bool) -> None:
        """`remembers`: the manifest that goes may be the only record of removals or of a split."""
        self._notice.post(remembers=remembers)
        (self.place / MANIFEST).unlink()

    def fill(self, staged: Path, names: list[str], receipts: Path, workers: Workers) -> None:
        self._notice.refuse_lost()
        new = set(names)
        stale = [(url,) for url in our_files(self.place) if url.name not in new]
        workers.run("deleting", Url.unlink, stale, unit="file")
        for own in (new - {MANIFEST}, new & {MANIFEST}):
            send(
                [(staged / n, self.place / n) for n in sorted(own)], receipts, self._notice, workers
            )
        self._notice.url.unlink()
