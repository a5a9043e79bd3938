"""An output folder in an object store, which is built on a local disk and then sent.

The first upload to a place goes straight there, with the manifest last. A packed folder that is
there already may be the only copy of its documents, so it is replaced through a staging prefix
(replacement.py). A run with a local output calls nothing here.
"""

from collections.abc import Sequence
from pathlib import Path

from defrag.folder.manifest import EXCLUDED, MANIFEST, JobDescription, Manifest, has_notice
from defrag.folder.notice import UploadNotice, read_notice
from defrag.folder.output import (
    PUBLISHING,
    Output,
    PublishingMarker,
    StagedFolder,
    digest_job,
    publish_files,
)
from defrag.folder.replacement import (
    carry_out_replacement,
    clean_up,
    find_replacing_output,
    hash_manifest,
    locate_notice,
    read_replacement,
    stage_replacement,
)
from defrag.folder.upload import RECEIPTS, UploadTransfer
from defrag.support.errors import DefragError, log
from defrag.support.files import compute_digest, files_match_checksums, save_json
from defrag.support.stores import Location, Url


class RemoteOutput(Output):
    """An output folder in a store. Its staged files stay on the disk until all have arrived.

    Its notice is an object named `.defrag-work`, so readers call the folder unfinished, as they do
    on a disk. In a first upload, the notice's owner is the job's digest.
    """

    path: Url
    #: The hash of the manifest that each destination had when this run checked it. A store has no
    #: locks, so only these show whether another run has written there since.
    _old_manifest_hashes: Sequence[str | None] = ()

    def prepare(self) -> None:
        replacement = read_replacement(self.path)
        if replacement:
            log.warning(
                "An interrupted run was replacing %s. This run finishes that first.", self.path
            )
            if carry_out_replacement(self.path, replacement, self._workers):
                self._recovered_job = replacement["job"]
                if (self._work_root / PUBLISHING).exists():
                    self.discard_work()
        super().prepare()

    def begin(self, job: JobDescription) -> list[Path]:
        for destination in self._destinations:
            self._check_may_take_over(destination, job)
        if not self._old_manifest_hashes:  # `prepare` finished an interrupted upload instead
            self._note_old_manifests()
        log.info("The output is built in %s, and then uploaded.", self.home)
        return super().begin(job)

    def _note_old_manifests(self) -> None:
        self._old_manifest_hashes = [hash_manifest(folder) for folder in self._destinations]

    def _check_destinations(self) -> None:
        self._note_old_manifests()
        super()._check_destinations()

    def _check_may_replace(self, folder: Location) -> None:
        _check_not_being_replaced(folder)
        # An interrupted upload is judged in `begin`, which knows whether it is of the same job.
        if not has_notice(folder):
            super()._check_may_replace(folder)

    def _check_may_take_over(self, folder: Location, job: JobDescription) -> None:
        """Raise DefragError if the folder has the notice of another job, whose files must stay."""
        notice = read_notice(locate_notice(folder))
        if not notice or notice["owner"] == compute_digest(job):
            return
        if (folder / MANIFEST).is_file():
            super()._check_may_replace(folder)
            return
        problem = f"{folder} holds an unfinished upload from other input, settings or --work."
        if notice["remembers"]:
            raise DefragError(
                f"{problem} That run knew of removed or held-out documents, which this run might "
                "train on. Finish that run, or delete the folder."
            )
        if not self._overwrite:
            raise DefragError(
                f"{problem} Finish that run, or pass --overwrite to replace its files."
            )

    def _extend_marker(self, marker: PublishingMarker, manifests: Sequence[Manifest]) -> None:
        marker["replaced"] = list(self._old_manifest_hashes)
        # Until the manifest arrives, only the notice says that there were removals or a split.
        has_exclusions = any(
            manifest.get("removed") or EXCLUDED in manifest["files"] for manifest in manifests
        )
        marker["remembers"] = has_exclusions or len(self._destinations) > 1

    def _list_folders_to_send(self, marker: PublishingMarker) -> list[StagedFolder]:
        """Return the claimed folders, or none if the marker says that the upload is complete."""
        return self._list_staged_folders(marker)[: len(marker["replaced"])]

    def _finish_publishing(self, marker: PublishingMarker) -> None:
        """Send the staged files. This is safe to repeat from any point."""
        folders = self._list_folders_to_send(marker)
        manifests = [hash_manifest(folder.destination) for folder in folders]
        for folder, found, old in zip(folders, manifests, marker["replaced"], strict=True):
            self._check_no_other_writer(folder, found in (None, old, folder.manifest_hash))

        resumes_upload = has_notice(self.path) and not (self.path / MANIFEST).is_file()
        if any(manifests) and not resumes_upload:
            self._replace(folders, marker, manifests)
        else:
            self._upload(folders, marker)
        # The staged files are deleted next, and a run that resumes must not miss them.
        save_json(self._work_root / PUBLISHING, {**marker, "replaced": []})

    def _upload(self, folders: list[StagedFolder], marker: PublishingMarker) -> None:
        """Send the files straight to their destinations, where no finished output is at stake."""
        owner = compute_digest(marker["job"])
        notices = {}
        for folder in folders:
            notice = UploadNotice(locate_notice(folder.destination), owner)
            notice.post(remembers=marker["remembers"])
            notices[folder.destination] = notice
        transfer = UploadTransfer(notices, self._workers, self._work_root / RECEIPTS)
        publish_files([folder.to_file_set() for folder in folders], transfer)
        clean_up(list(notices.values()), self._workers)

    def _replace(
        self, folders: list[StagedFolder], marker: PublishingMarker, manifests: list[str | None]
    ) -> None:
        """Replace the folders that have these manifests, by way of the staging prefix."""
        job = digest_job(marker["job"])
        receipts = self._work_root / RECEIPTS
        replacement = stage_replacement(self.path, folders, job, manifests, receipts, self._workers)
        # Staging takes long, and has left out the files that these very folders hold.
        for folder, old in zip(folders, manifests, strict=True):
            self._check_no_other_writer(folder, hash_manifest(folder.destination) == old)
        if not carry_out_replacement(self.path, replacement, self._workers):
            raise DefragError(
                f"{self.path} was not replaced, because something else changed files there during "
                "the upload. Run the command again."
            )

    def _check_no_other_writer(self, folder: StagedFolder, has_expected_manifest: bool) -> None:
        """Give up publishing, with an error, if another run has replaced the folder or is at it."""
        if not has_expected_manifest or find_replacing_output(folder.destination):
            (self._work_root / PUBLISHING).unlink()
            raise DefragError(
                f"This run has stopped, because another run has written {folder.destination} since "
                "it began. To replace that result, run the command again."
            )

    def _are_files_intact(self, marker: PublishingMarker) -> bool:
        folders = self._list_folders_to_send(marker)
        return all(files_match_checksums(folder.staged, folder.checksums) for folder in folders)

    def _abandon_publishing(self) -> None:
        """Leave what was sent where it is, since no manifest lists it."""


def _check_not_being_replaced(folder: Location) -> None:
    """Raise DefragError if the folder is part of a replacement that this run has not finished."""
    output = find_replacing_output(folder)
    if output is not None:
        raise DefragError(
            f"{folder} is being replaced by a run whose output is {output}. Wait for that run or, "
            "if it was interrupted, run its command again first."
        )
