"""Replace a packed folder in a store, so that the store always holds the old one or the new one.

    DIR/.defrag-staged/<job>/        the new manifest, and the files that differ from the old ones
    DIR/.defrag-staged/<job>/valid/  the same for DIR-valid
    DIR/.defrag-work                 the notice, which describes the replacement

1. `stage_replacement` uploads the files. The old folder stays whole, and readers notice nothing.
2. `carry_out_replacement` posts the notice. From here on nothing local is needed, and the next run
   that writes to DIR, on any machine, first calls this function again.
3. It withdraws the manifests, copies the staged files into place within the store, and copies the
   manifests last. Meanwhile readers call the folder unfinished.
4. It deletes the staged files, and then the notice.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

import xxhash

from defrag.folder.manifest import MANIFEST, WORK, locate_validation_folder, read_manifest
from defrag.folder.notice import UploadNotice, read_notice
from defrag.folder.output import (
    STAGING_PREFIX,
    VALID,
    FileSet,
    JobDigests,
    StagedFolder,
    list_stale_names,
    publish_files,
)
from defrag.folder.upload import StoreTransfer, delete_files, upload_files
from defrag.support.errors import log
from defrag.support.files import compute_digest, list_file_sizes
from defrag.support.stores import Location, Url
from defrag.support.workers import Workers


class Replacement(TypedDict):
    """All that a run must know, besides the staged files, to finish replacing a folder."""

    job: JobDigests
    #: The hashes of the manifests of DIR and, if it is replaced too, of DIR-valid. None stands for
    #: a folder that did not exist before, or that is only deleted.
    old_manifests: list[str | None]
    new_manifests: list[str | None]
    #: A digest of the staged files' names and sizes, which shows whether all are still there.
    staged_files: str


def stage_replacement(
    output: Url,
    folders: Sequence[StagedFolder],
    job: JobDigests,
    old_manifests: list[str | None],
    receipts: Path,
    workers: Workers,
) -> Replacement:
    """Upload the files that the destinations lack to the staging prefix, and change nothing else."""
    new_manifests = [folder.manifest_hash for folder in folders]
    changed_names = [_list_changed_files(folder, workers) for folder in folders]
    has_changes = new_manifests != old_manifests or any(changed_names)

    sizes: dict[Url, int] = {}
    for number, (folder, names) in enumerate(zip(folders, changed_names, strict=True)):
        if not has_changes or not folder.checksums:
            continue
        names = [*names, MANIFEST]
        staged = _locate_staged(output, job)[number]
        upload_files(folder.staged, staged, names, receipts, workers)
        sizes |= {staged / name: folder.checksums[name]["bytes"] for name in names}

    # An earlier attempt at this job may have staged files that are not wanted now.
    delete_files(list(_list_staged_sizes(output, job).keys() - sizes.keys()), workers)
    return Replacement(
        job=job,
        old_manifests=old_manifests,
        new_manifests=new_manifests,
        staged_files=_digest_sizes(sizes, output),
    )


def carry_out_replacement(output: Url, replacement: Replacement, workers: Workers) -> bool:
    """Put the staged files in place, and return whether the store now holds the new folders.

    This is safe to repeat from any point. It gives the replacement up if someone has deleted
    staged files, or has put another packed folder at the output.
    """
    folders = [output, locate_validation_folder(output)][: len(replacement["new_manifests"])]
    # The owner is new each time, so that a run which is still copying stops before it cleans up.
    owner = uuid.uuid4().hex
    notices = {folder: UploadNotice(locate_notice(folder), owner) for folder in folders}
    # `remembers` keeps release 0.3, which cannot finish a replacement, from overwriting it.
    notices[output].post(remembers=True, is_staged=True, replacement=replacement)
    for validation in folders[1:]:
        notices[validation].post(remembers=True, is_staged=True)

    manifests = [hash_manifest(folder) for folder in folders]
    is_withdrawn = manifests[0] is None
    staged_sizes = _list_staged_sizes(output, replacement["job"])
    is_intact = _digest_sizes(staged_sizes, output) == replacement["staged_files"]

    if staged_sizes and is_intact and (is_withdrawn or manifests == replacement["old_manifests"]):
        staged_folders = _locate_staged(output, replacement["job"])
        file_sets = list(map(_collect_staged_files, staged_folders, folders))
        publish_files(file_sets, _CopyTransfer(notices, workers))
        manifests = replacement["new_manifests"]
    elif is_withdrawn:
        # What is left is an ordinary unfinished upload, which the same job can send again.
        for notice in reversed(notices.values()):
            UploadNotice(notice.url, replacement["job"]["whole"]).post(remembers=True)
        log.warning(
            "The replacement of %s cannot be finished from the store, because files below %s were "
            "deleted.",
            output,
            output / STAGING_PREFIX,
        )
        return False
    elif manifests != replacement["new_manifests"]:
        read_manifest(output)  # If it is damaged, the staged files may be the only copy.

    clean_up(list(notices.values()), workers)
    return manifests == replacement["new_manifests"]


def clean_up(notices: Sequence[UploadNotice], workers: Workers) -> None:
    """Delete all that any run has staged in these notices' folders, and then the notices.

    The first notice is the output's. It is deleted last, so that a later run can finish the rest.
    """
    for notice in reversed(notices):
        notice.check_not_lost()
        staging = notice.url.with_name(STAGING_PREFIX)
        delete_files([staging / name for name in staging.listing()], workers)
        staging.remove_empty_folders()
        notice.url.unlink()


def read_replacement(folder: Location) -> Replacement | None:
    """Return the replacement that a run with this output has begun and not finished, if any."""
    return cast(Replacement | None, read_notice(locate_notice(folder)).get("replacement"))


def find_replacing_output(folder: Location) -> Location | None:
    """Return the output of an unfinished replacement that includes this folder, if there is one.

    That output is the folder itself, or the training folder whose validation folder it is.
    """
    if read_replacement(folder):
        return folder
    training = folder.with_name(folder.name.rpartition("-")[0] or folder.name)
    if locate_validation_folder(training) == folder:
        replacement = read_replacement(training)
        if replacement and len(replacement["new_manifests"]) > 1:
            return training
    return None


def locate_notice(folder: Location) -> Url:
    """Return the URL of the notice of a packed folder in a store."""
    assert isinstance(folder, Url)
    return folder / WORK


def hash_manifest(folder: Location) -> str | None:
    """Return the hash of the folder's manifest, or None if it has none."""
    manifest = folder / MANIFEST
    if not manifest.is_file():
        return None
    return xxhash.xxh3_128_hexdigest(manifest.read_bytes())


def _list_changed_files(folder: StagedFolder, workers: Workers) -> list[str]:
    """Return the new files, other than the manifest, that the destination does not hold already.

    The old manifest only says which files to compare, since the stored ones may be damaged.
    """
    names = [name for name in folder.checksums if name != MANIFEST]
    if not (folder.destination / MANIFEST).is_file():
        return names
    old_checksums = read_manifest(folder.destination)["files"]
    candidates = [name for name in names if old_checksums.get(name) == folder.checksums[name]]
    tasks = [(folder.destination / name, folder.staged / name) for name in candidates]
    verdicts = workers.run("comparing", Url.has_content_of, tasks, unit="file")
    unchanged = {name for name, is_same in zip(candidates, verdicts, strict=True) if is_same}
    return [name for name in names if name not in unchanged]


def _locate_staged(output: Url, job: JobDigests) -> list[Url]:
    """Return where a job stages the output's files, and where those of its validation folder."""
    staged = output / STAGING_PREFIX / job["whole"]
    return [staged, staged / VALID]


def _list_staged_sizes(output: Url, job: JobDigests) -> dict[Url, int]:
    """Return the size of each file that this job has staged, for either folder."""
    staged = _locate_staged(output, job)[0]
    return {staged / name: size for name, size in list_file_sizes(staged).items()}


def _digest_sizes(sizes: Mapping[Url, int], output: Url) -> str:
    """Return a digest of these files' sizes that does not depend on how the output is spelled."""
    return compute_digest({url.text.removeprefix(output.text): sizes[url] for url in sizes})


def _collect_staged_files(staged: Url, destination: Location) -> FileSet:
    """Return the changes that one folder needs. If nothing is staged for it, it is deleted."""
    names = sorted(name for name in staged.listing() if "/" not in name)
    new_files = read_manifest(staged)["files"] if names else {}
    stale_names = list_stale_names(destination, new_files)
    return FileSet(staged, destination, names, entry_names=[MANIFEST], stale_names=stale_names)


@dataclass(frozen=True)
class _CopyTransfer(StoreTransfer):
    """The `Transfer` from a store's staging prefix, which copies the files within the store."""

    def put(self, file_set: FileSet, names: Sequence[str]) -> None:
        notice = self.notices[file_set.destination]
        tasks = [(file_set.staged / name, file_set.destination / name, notice) for name in names]
        self.workers.run("copying", _copy_file, tasks, unit="file")


def _copy_file(source: Url, target: Url, notice: UploadNotice) -> None:
    notice.check_not_lost()
    target.copy_within_store(source)
