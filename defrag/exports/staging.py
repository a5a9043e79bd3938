"""Give an export a locked folder to write in, and publish its files when all are complete.

For a local output that folder lies beside the output, and for a URL it lies below --work. Unlike
`pack`, an export never resumes its writing. Only an interrupted upload is taken up where it stopped.
"""

import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from defrag.exports.formats import ExportFormat, SplitName
from defrag.folder.notice import UploadNotice, read_notice
from defrag.folder.output import DiskTransfer, FileSet, check_no_work_option, publish_files
from defrag.folder.upload import RECEIPTS, UploadTransfer, choose_work_folder
from defrag.options import StrPath
from defrag.support.files import (
    WriterLock,
    compute_digest,
    list_file_sizes,
    load_json,
    name_file_in_errors,
    save_json,
)
from defrag.support.stores import Location, Url
from defrag.support.workers import Workers

#: This file among the receipts holds the owner of an upload that has begun, and its files' URLs.
_UPLOAD_RECORD = "begun"


@contextmanager
def open_staging(stem: Location, work: StrPath | None) -> Iterator["ExportStaging"]:
    """Lock the export at `stem`, and yield an empty place for its files that is deleted afterwards.

    The work folder's name follows from the stem, so whatever a killed export left there is cleared.
    """
    if isinstance(stem, Url):
        work_folder = choose_work_folder(stem, work, is_prefix=True).absolute()
        path_in_errors = work_folder
    else:
        check_no_work_option(work)
        work_folder = stem.with_name(f".defrag-export-{compute_digest(stem.name)}")
        path_in_errors = stem

    work_folder.mkdir(parents=True, exist_ok=True)
    try:
        with WriterLock(work_folder / "lock", stem) as lock, name_file_in_errors(path_in_errors):
            for old_scratch in work_folder.glob("scratch-*"):
                shutil.rmtree(old_scratch)
            # The name is new each time, because a run that was wrongly taken for dead writes on.
            scratch = work_folder / f"scratch-{uuid.uuid4().hex}"
            scratch.mkdir()
            try:
                yield ExportStaging(stem, scratch, work_folder / RECEIPTS, lock)
            finally:
                if lock.is_ours():
                    shutil.rmtree(scratch)
    finally:
        if not any(work_folder.iterdir()):
            work_folder.rmdir()


@dataclass(frozen=True)
class ExportStaging:
    """The place where an export's files wait until all of them are complete."""

    #: The path or URL that the export's files are named after.
    stem: Location
    #: It has a folder for each split, whose files have the names that they get beside `stem`.
    scratch: Path
    #: The folder of an upload's receipts, which outlasts a run that is interrupted.
    receipts: Path
    lock: WriterLock

    def locate_staged(self, stem: Location, split: SplitName) -> Path:
        """Return the local stem at which to write the output that will be published at `stem`."""
        return self.scratch / split / stem.name

    def publish(
        self,
        export_format: ExportFormat,
        stems: Mapping[SplitName, Sequence[Location]],
        workers: Workers,
    ) -> None:
        """Put all files in place, given the stems of each split's outputs, with training first."""
        self.lock.check_not_lost()
        file_sets = [self._collect_files(export_format, split, stems[split]) for split in stems]
        if isinstance(self.stem, Url):
            self._upload(file_sets, workers)
        else:
            publish_files(file_sets, DiskTransfer())

    def list_unfinished_uploads(self) -> list[str]:
        """Return the URLs that an interrupted upload from this work folder was writing.

        The list is empty if another run has posted its own notice since then.
        """
        record = load_json(self.receipts / _UPLOAD_RECORD)
        if record is None:
            return []
        owner, urls = record
        if read_notice(self._locate_notice()).get("owner") != owner:
            return []
        return list(urls)

    def _collect_files(
        self, export_format: ExportFormat, split: SplitName, stems: Sequence[Location]
    ) -> FileSet:
        """Return the staged files of one split, and the old files that must go."""
        staged = self.scratch / split
        names = sorted(list_file_sizes(staged))
        old_names = {name for stem in stems for name in export_format.list_numbered_files(stem)}
        return FileSet(
            staged,
            self.stem.parent,
            names=names,
            entry_names=[name for name in names if export_format.is_entry_file(name)],
            stale_names=sorted(old_names.difference(names)),
        )

    def _upload(self, file_sets: list[FileSet], workers: Workers) -> None:
        """Publish the files to a store, under a notice that says that they are unfinished."""
        earlier_record = load_json(self.receipts / _UPLOAD_RECORD)
        owner = earlier_record[0] if earlier_record else uuid.uuid4().hex
        urls = self.list_unfinished_uploads()
        for file_set in file_sets:
            urls += [str(file_set.destination / name) for name in file_set.names]
        self.receipts.mkdir(exist_ok=True)
        save_json(self.receipts / _UPLOAD_RECORD, [owner, urls])

        notice = UploadNotice(self._locate_notice(), owner)
        notice.post(advice="The same export command finishes this.")
        publish_files(file_sets, UploadTransfer({self.stem.parent: notice}, workers, self.receipts))
        notice.url.unlink()
        shutil.rmtree(self.receipts)

    def _locate_notice(self) -> Url:
        assert isinstance(self.stem, Url)
        return self.stem.with_name(f"{self.stem.name}.unfinished")
