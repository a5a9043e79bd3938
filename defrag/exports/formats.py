"""The table of export formats, which says what each can carry and how its files are named.

To add a format, write a function that takes an `ExportPart`, list it in `EXPORT_FORMATS`, and add
its name to `ExportFormatName` in options.py.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from defrag.exports import bridge, flat, longalign, rows
from defrag.exports.part import ExportPart
from defrag.options import ExportFormatName
from defrag.support.files import list_file_sizes
from defrag.support.stores import Location

#: What a format can carry. "attention" means that it stores the boundaries of attention spans, and
#: "separators" that its trainer cuts attention at each EOS, so that groups need separator tokens.
Feature = Literal["labels", "attention", "separators", "masking"]
#: The splits, as the result of `export` names them.
SplitName = Literal["train", "validation"]


@dataclass(frozen=True)
class ExportFormat:
    """A trainer's file format. An output's "stem" is the path that its files are named after."""

    #: Writes a part's chunks to files, and returns notes on how to train on them.
    write: Callable[[ExportPart], list[str]]
    #: Matches the end of the name of the file without which the trainer reads nothing.
    entry_pattern: str
    #: What its files append to the stem. Without any suffixes, the stem is a folder that holds them.
    suffixes: tuple[str, ...] = ()
    carries: Collection[Feature] = ()
    #: The default of --batch-size, or 0 if the format has no batches.
    default_batch_size: int = 0
    #: Matches the paths, below the stem, of files whose number depends on the amount of data.
    numbered_pattern: str | None = None
    #: If both splits lie in one folder, a glob for the files of each.
    split_globs: Mapping[SplitName, str] | None = None
    #: Raises DefragError for a stem at which the trainer would go wrong.
    check_stem: Callable[[Location], None] | None = None

    def locate_split(self, training_stem: Location, split: SplitName) -> Location:
        """Return the stem of a split's output, given that of the training output."""
        if split == "train" or self.split_globs:
            return training_stem
        return training_stem.with_name(f"{training_stem.name}-valid")

    def find_existing(self, stem: Location) -> list[Location]:
        """Return the files, or the folder that is not empty, that an output here would replace."""
        if self.suffixes:
            files = [stem.with_name(stem.name + suffix) for suffix in self.suffixes]
            return [file for file in files if file.exists()]
        if stem.is_file() or any(stem.glob("*")):
            return [stem]
        return []

    def find_existing_split(self, stem: Location, split: SplitName) -> list[Location]:
        """Return what `find_existing` does, but only one split's files if both share the stem."""
        if self.split_globs:
            return list(stem.glob(self.split_globs[split]))
        return self.find_existing(stem)

    def list_numbered_files(self, stem: Location) -> list[str]:
        """Return the numbered files that exist below a stem, by their paths from the stem's parent.

        Those of an earlier, larger export would be read along with a new one, so they must go.
        """
        if self.numbered_pattern is None:
            return []
        names = [
            name for name in list_file_sizes(stem) if re.fullmatch(self.numbered_pattern, name)
        ]
        return [f"{stem.name}/{name}" for name in names]

    def is_entry_file(self, name: str) -> bool:
        """Return whether this is the file that the trainer opens first."""
        return re.search(f"(?:{self.entry_pattern})$", name) is not None


EXPORT_FORMATS: dict[ExportFormatName, ExportFormat] = {
    "megatron": ExportFormat(
        flat.write_megatron,
        entry_pattern=r"\.idx",
        suffixes=(".bin", ".idx"),
        carries={"separators"},
        check_stem=flat.check_no_megatron_cache,
    ),
    "megatron-bridge": ExportFormat(
        bridge.write_bridge,
        entry_pattern=re.escape(bridge.SUFFIX),
        suffixes=(bridge.SUFFIX,),
        carries={"labels", "attention"},
    ),
    "minillm": ExportFormat(
        flat.write_minillm,
        entry_pattern=r"\.idx",
        split_globs={"train": "train_0.*", "validation": "valid_0.*"},
    ),
    "parquet": ExportFormat(
        rows.write_parquet,
        entry_pattern=r"\.parquet",
        suffixes=(".parquet",),
        carries={"labels", "attention"},
    ),
    "nanotron": ExportFormat(
        flat.write_nanotron,
        entry_pattern=r"\.ds",
        carries={"attention", "separators"},
    ),
    "bin": ExportFormat(
        flat.write_bin,
        entry_pattern=r"(?<!\.mask)\.bin",
        suffixes=(".bin", ".mask.bin"),
        carries={"labels", "separators"},
    ),
    "longalign": ExportFormat(
        longalign.write_packed,
        entry_pattern=r"/inputs_pack\.npy",
        carries={"labels", "attention"},
    ),
    "sorted": ExportFormat(
        longalign.write_sorted,
        entry_pattern=r"/inputs_sort\.npy",
        carries={"labels"},
        default_batch_size=8,
    ),
    "pt-batches": ExportFormat(
        rows.write_pt_batches,
        entry_pattern=r"/0{8}\.pt",
        carries={"attention"},
        default_batch_size=1024,
        numbered_pattern=r"1/[^/]+/\d{8}\.pt",
    ),
    "masked": ExportFormat(
        rows.write_masked,
        entry_pattern=r"/0\.npy",
        carries={"masking"},
        numbered_pattern=r"\d+\.npy",
    ),
}
