"""An output for the dry run, which is checked as `pack` would check it and is never written."""

from pathlib import Path

from defrag.folder.manifest import JobDescription, has_notice
from defrag.folder.output import (
    JOB,
    LOCK,
    PUBLISHING,
    STAGED,
    Output,
    check_is_no_file,
    check_no_work_option,
)
from defrag.options import StrPath
from defrag.support.files import WriterLock, load_json, parse_location
from defrag.support.stores import Location
from defrag.support.workers import INLINE_WORKERS


class OutputPreview(Output):
    """Looks at an output folder or URL without locking it, and keeps all work in `scratch`."""

    def __init__(self, name: StrPath, overwrite: bool, work: StrPath | None, scratch: Path) -> None:
        location = parse_location(name)
        local_folder = scratch / "remote"
        if isinstance(location, Path):
            check_no_work_option(work)
            check_is_no_file(location)
            local_folder = location
        lock = WriterLock(local_folder / LOCK, location)
        super().__init__(location, local_folder, lock, INLINE_WORKERS, overwrite=overwrite)
        self._scratch = scratch
        self.spool = scratch / "spool"
        self.spool.mkdir()
        self._check_destinations()

    def begin(self, job: JobDescription) -> list[Path]:
        """Check that the job may follow any unfinished one, and return new folders for its work."""
        unfinished_job = load_json(self._work_root / JOB)
        if unfinished_job:
            self._check_may_follow(unfinished_job, job)
        folders = [self._scratch / name for name in (*job["stages"], "shards")]
        for folder in (*folders, folders[-1] / STAGED):
            folder.mkdir()
        return folders

    def _check_may_replace(self, folder: Location) -> None:
        # A real run would first finish moving or uploading an interrupted run's files.
        is_being_published = (self._work_root / PUBLISHING).exists() or has_notice(folder)
        if not is_being_published:
            super()._check_may_replace(folder)
