"""Upload finished files to an object store, for a packed folder or an export.

`publish_files` in output.py decides the order of the changes, and this module makes them. A local
receipt for each uploaded file lets a killed upload go on without sending that file again. A run
with a local output calls nothing here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from defrag.folder.notice import UploadNotice
from defrag.folder.output import PROBE, FileSet
from defrag.options import StrPath
from defrag.support.errors import DefragError
from defrag.support.files import (
    compute_checksum,
    compute_digest,
    load_json,
    parse_local_output,
    save_json,
)
from defrag.support.stores import Location, Url
from defrag.support.workers import Workers
from retrievers.kernels import get_cache_folder

#: The folder of receipts, within an output's local work.
RECEIPTS = "receipts"


def choose_work_folder(output: Url, work: StrPath | None, *, is_prefix: bool = False) -> Path:
    """Return the local folder in which an output is built, after checking that it can be written.

    Args:
        work: The user's --work. By default the folder lies in defrag's cache.
        is_prefix: Whether the output's files are named by extending it, and do not lie below it.
    """
    bucket_and_path = output.text.partition("://")[2]
    if "/" not in bucket_and_path:
        raise DefragError(f"{output} is a bucket. Name a path inside it, such as {output}/data.")
    # A store that will refuse the result should say so before the work is done.
    probe = output.with_name(output.name + PROBE) if is_prefix else output / PROBE
    probe.write_bytes(b"")
    probe.unlink()

    parent = get_cache_folder("work") if work is None else parse_local_output(work)
    return parent / compute_digest(str(output))


@dataclass(frozen=True)
class StoreTransfer:
    """The base of the `Transfer`s to a store. They stop if another run takes over the notice."""

    #: The notice that this run has posted for each destination.
    notices: Mapping[Location, UploadNotice]
    workers: Workers

    def delete(self, file_set: FileSet, names: Sequence[str]) -> None:
        if not names:
            return
        assert isinstance(file_set.destination, Url)
        self.notices[file_set.destination].check_not_lost()
        delete_files([file_set.destination / name for name in names], self.workers)


@dataclass(frozen=True)
class UploadTransfer(StoreTransfer):
    """The `Transfer` from a disk to a store, which uploads the files and keeps the staged ones."""

    #: The local folder of receipts.
    receipts: Path

    def put(self, file_set: FileSet, names: Sequence[str]) -> None:
        if not names:
            return
        assert isinstance(file_set.staged, Path) and isinstance(file_set.destination, Url)
        notice = self.notices[file_set.destination]
        upload_files(
            file_set.staged, file_set.destination, names, self.receipts, self.workers, notice
        )


def delete_files(urls: Sequence[Url], workers: Workers) -> None:
    """Delete those of these files that exist."""
    workers.run("deleting", Url.unlink, [(url,) for url in urls], unit="file")


def upload_files(
    folder: Path,
    destination: Url,
    names: Sequence[str],
    receipts: Path,
    workers: Workers,
    notice: UploadNotice | None = None,
) -> None:
    """Upload these files of a folder, and then check that all are still as they were sent.

    If a `notice` is given, the upload stops when another run takes that over.
    """
    receipts.mkdir(exist_ok=True)
    urls = []
    tasks = []
    for name in sorted(names):
        url = destination / name
        urls.append(url)
        tasks.append((folder / name, url, receipts / compute_digest(str(url)), notice))
    sent_stamps = workers.run("sending", _upload_file, tasks, unit="file")

    stamps_now = workers.run("checking", Url.read_stamp, [(url,) for url in urls], unit="file")
    if notice:
        notice.check_not_lost()
    for url, sent_stamp, stamp_now in zip(urls, sent_stamps, stamps_now, strict=True):
        if sent_stamp != stamp_now:
            raise DefragError(
                f"{url} changed after it was sent. Check that no other run is writing there, and "
                "run the command again."
            )


def _upload_file(
    file: Path, url: Url, receipt: Path, notice: UploadNotice | None
) -> tuple[int, str]:
    """Upload a file unless it is there already. Return the object's size and version.

    The receipt holds the checksum of the file that was sent, and the size and version that it got.
    Without one, as on another machine, an object that is there has to be compared with the file.
    """
    checksum = compute_checksum(file)
    stamp = url.read_stamp()
    if stamp and (load_json(receipt) == [checksum, list(stamp)] or url.has_content_of(file)):
        return stamp

    receipt.unlink(missing_ok=True)
    if notice:
        notice.check_not_lost()
    url.copy_from(file)
    stamp = url.read_stamp()
    if stamp is None or stamp[0] != checksum["bytes"]:
        raise DefragError(f"{url} did not arrive whole in the store. Run the command again.")
    save_json(receipt, [checksum, stamp])
    return stamp
