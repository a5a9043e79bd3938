"""Publish finished files to an object store, which can neither rename nor lock.

`publish_files` in output.py decides the order of the changes, and this module adds what a store
needs beyond that. A run with a local output calls nothing here.

- A notice, which is a small object beside the files, says whose upload is under way. It stands in
  for a lock: the last run to post it goes on, and an earlier one stops.
- A local receipt for each uploaded file lets a killed upload go on without sending it again.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from defrag.folder.manifest import EXCLUDED, MANIFEST, WORK, JobDescription, Manifest
from defrag.folder.output import (
    PUBLISHING,
    FileSet,
    Output,
    PublishingMarker,
    StagedFolder,
    publish_files,
)
from defrag.options import StrPath
from defrag.support.errors import DefragError, log
from defrag.support.files import (
    compute_checksum,
    compute_digest,
    files_match_checksums,
    load_json,
    parse_local_output,
    save_json,
)
from defrag.support.stores import Location, Url
from defrag.support.workers import Workers
from retrievers.kernels import get_cache_folder

#: The folder of receipts, within an output's local work.
RECEIPTS = "receipts"
#: An empty object of this name is written and deleted, to learn whether the store accepts writes.
_PROBE = ".defrag-probe"


def choose_work_folder(output: Url, work: StrPath | None, *, is_prefix: bool = False) -> Path:
    """Return the local folder in which an output is built, after checking that it can be written.

    Args:
        work: The user's --work. By default the folder lies in defrag's cache.
        is_prefix: Whether the output's files are named by extending it, and do not lie below it.
    """
    bucket_and_path = output.text.partition("://")[2]
    if "/" not in bucket_and_path:
        raise DefragError(f"{output} is a bucket: name a path in it")
    # A store that will refuse the result should say so before the work is done.
    probe = output.with_name(output.name + _PROBE) if is_prefix else output / _PROBE
    probe.write_bytes(b"")
    probe.unlink()

    parent = get_cache_folder("work") if work is None else parse_local_output(work)
    return parent / compute_digest(str(output))


@dataclass(frozen=True)
class UploadNotice:
    """The object at `url` that says whose upload is under way, as the run `owner` sees it."""

    url: Url
    owner: str

    def post(self, **details: object) -> None:
        """Declare that the upload is ours, which stops any run that posted the notice before."""
        self.url.write_bytes(json.dumps({"owner": self.owner, **details}).encode())

    def check_not_lost(self) -> None:
        """Raise DefragError if another run has posted or deleted the notice since we posted it."""
        if read_notice(self.url).get("owner") != self.owner:
            advice = "a file of each may be there, so run one of them again with --overwrite"
            raise DefragError(f"another run has taken over {self.url.parent}; {advice}")


def read_notice(url: Url) -> dict[str, Any]:
    """Return the owner and the details of the notice at this URL, or {} if there is none."""
    if not url.is_file():
        return {}
    return dict(json.loads(url.read_bytes()))


@dataclass(frozen=True)
class StoreTransfer:
    """The `Transfer` to a destination in a store, which uploads the files and keeps the staged ones."""

    #: The notice that this run has posted for each destination.
    notices: Mapping[Location, UploadNotice]
    #: The local folder of receipts.
    receipts: Path
    workers: Workers

    def delete(self, file_set: FileSet, names: Sequence[str]) -> None:
        if not names:
            return
        self.notices[file_set.destination].check_not_lost()
        tasks = [(file_set.destination / name,) for name in names]
        self.workers.run("deleting", Url.unlink, tasks, unit="file")

    def put(self, file_set: FileSet, names: Sequence[str]) -> None:
        """Upload these files, and then check that all of them are still as they were sent."""
        if not names:
            return
        assert isinstance(file_set.destination, Url)
        notice = self.notices[file_set.destination]
        self.receipts.mkdir(exist_ok=True)
        urls = []
        tasks = []
        for name in sorted(names):
            url = file_set.destination / name
            urls.append(url)
            receipt = self.receipts / compute_digest(str(url))
            tasks.append((file_set.staged / name, url, receipt, notice))
        sent_stamps = self.workers.run("sending", _upload_file, tasks, unit="file")

        stamps_now = self.workers.run(
            "checking", Url.read_stamp, [(url,) for url in urls], unit="file"
        )
        notice.check_not_lost()
        for url, sent_stamp, stamp_now in zip(urls, sent_stamps, stamps_now, strict=True):
            if sent_stamp != stamp_now:
                raise DefragError(f"{url} changed after it was sent; is another run writing there?")


def _upload_file(file: Path, url: Url, receipt: Path, notice: UploadNotice) -> tuple[int, str]:
    """Upload a file unless its receipt shows that it is there. Return the object's size and version.

    The receipt holds the checksum of the file that was sent, and the size and version that it got.
    """
    checksum = compute_checksum(file)
    earlier_upload = load_json(receipt)
    if earlier_upload:
        stamp = url.read_stamp()
        if stamp is not None and earlier_upload == [checksum, list(stamp)]:
            return stamp

    receipt.unlink(missing_ok=True)
    notice.check_not_lost()
    url.copy_from(file)
    stamp = url.read_stamp()
    if stamp is None or stamp[0] != checksum["bytes"]:
        raise DefragError(f"{url} did not arrive whole; run the command again")
    save_json(receipt, [checksum, stamp])
    return stamp


class RemoteOutput(Output):
    """An output folder in a store. Its staged files stay on the disk until all have arrived.

    Its notice is an object named `.defrag-work`, so readers call the folder unfinished, as they do
    on a disk. The notice's owner is the job's digest.
    """

    #: The hash of the manifest that each destination had when this run checked it. A store has no
    #: locks, so only these show whether another run has written there since.
    _old_manifest_hashes: Sequence[str | None] = ()

    def begin(self, job: JobDescription) -> list[Path]:
        for destination in self._destinations:
            if _is_unfinished_upload(destination):
                self._check_may_take_over(destination, job)
        if not self._old_manifest_hashes:  # `prepare` finished an interrupted upload instead
            self._note_old_manifests()
        log.info("working in %s", self.home)
        return super().begin(job)

    def _note_old_manifests(self) -> None:
        self._old_manifest_hashes = [_hash_manifest(folder) for folder in self._destinations]

    def _check_destinations(self) -> None:
        self._note_old_manifests()
        super()._check_destinations()

    def _check_may_replace(self, folder: Location) -> None:
        # An unfinished upload is judged in `begin`, which knows whether it is of the same job.
        if not _is_unfinished_upload(folder):
            super()._check_may_replace(folder)

    def _check_may_take_over(self, folder: Location, job: JobDescription) -> None:
        """Raise DefragError if the folder's unfinished upload is another job's, and must stay."""
        notice = read_notice(_locate_notice(folder))
        if notice["owner"] == compute_digest(job):
            return
        problem = f"{folder} holds an unfinished upload from other input, settings or --work"
        if notice["remembers"]:
            at_stake = "which knew of removed or held-out documents"
            raise DefragError(f"{problem}, {at_stake}: finish that, or delete it")
        if not self._overwrite:
            raise DefragError(f"{problem}; finish that, or go on with --overwrite")

    def _extend_marker(self, marker: PublishingMarker, manifests: Sequence[Manifest]) -> None:
        marker["replaced"] = list(self._old_manifest_hashes)
        # The manifest that is withdrawn may be the only record of removals or of a split.
        has_exclusions = any(
            manifest.get("removed") or EXCLUDED in manifest["files"] for manifest in manifests
        )
        marker["remembers"] = has_exclusions or len(self._destinations) > 1

    def _list_folders_to_send(self, marker: PublishingMarker) -> list[StagedFolder]:
        """Return the claimed folders, or none if the marker says that the upload is complete."""
        return self._list_staged_folders(marker)[: len(marker["replaced"])]

    def _finish_publishing(self, marker: PublishingMarker) -> None:
        """Upload the staged files. This is safe to repeat from any point."""
        folders = self._list_folders_to_send(marker)
        for folder, old_hash in zip(folders, marker["replaced"], strict=True):
            new_hash = folder.checksums[MANIFEST]["xxh3_128"] if folder.checksums else None
            if _hash_manifest(folder.destination) not in (None, old_hash, new_hash):
                (self._work_root / PUBLISHING).unlink()
                problem = f"another run has written {folder.destination} since this one began"
                raise DefragError(problem)

        owner = compute_digest(marker["job"])
        notices = {}
        for folder in folders:
            notice = UploadNotice(_locate_notice(folder.destination), owner)
            notice.post(remembers=marker["remembers"])
            notices[folder.destination] = notice
        transfer = StoreTransfer(notices, self._work_root / RECEIPTS, self._workers)
        publish_files([folder.to_file_set() for folder in folders], transfer)
        for notice in reversed(notices.values()):
            notice.url.unlink()

        # The staged files are deleted next, and a run that resumes must not miss them.
        save_json(self._work_root / PUBLISHING, {**marker, "replaced": []})

    def _are_files_intact(self, marker: PublishingMarker) -> bool:
        folders = self._list_folders_to_send(marker)
        return all(files_match_checksums(folder.staged, folder.checksums) for folder in folders)

    def _abandon_publishing(self) -> None:
        """Leave what was sent where it is. It has no manifest, and its notice says so."""


def _locate_notice(folder: Location) -> Url:
    """Return the URL of the notice of a packed folder in a store."""
    assert isinstance(folder, Url)
    return folder / WORK


def _is_unfinished_upload(folder: Location) -> bool:
    return _locate_notice(folder).is_file() and not (folder / MANIFEST).is_file()


def _hash_manifest(folder: Location) -> str | None:
    """Return the hash of the folder's manifest, or None if it has none."""
    manifest = folder / MANIFEST
    if not manifest.is_file():
        return None
    return xxhash.xxh3_128_hexdigest(manifest.read_bytes())
