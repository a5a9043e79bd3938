"""`export`: choose the parts, write them beside their place, and move them in when all are whole."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from .._errors import DefragError
from .._folder.attention import ATTENTION, default_attention
from .._folder.masking import Masking
from .._folder.reader import Folder, as_folder
from .._settings import EXPORT_FORMATS, checked
from .._tokenize.load import token_id
from .selection import Chunks, Size
from .writers import WRITERS, Part

_SUFFIXES = {"megatron": (".bin", ".idx"), "bin": (".bin", ".mask.bin"), "parquet": (".parquet",)}
_WITH_LABELS = ("parquet", "longalign", "sorted", "bin")
_WITH_ATTENTION = ("parquet", "longalign", "nanotron", "pt-batches")
# Numbered files of an earlier, larger export would be read as part of a new one.
_NUMBERED = {"pt-batches": (r"\d{8}\.pt", "1/*/*.pt"), "masked": (r"\d+\.npy", "*.npy")}


def export(
    folder: Folder,
    output: str | os.PathLike[str],
    *,
    format: str,
    attention: str | None = None,
    budget: str | None = None,
    validation: str | None = None,
    per_source: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
    mask_token: str | int | None = None,
    mask_p: float = Masking.mask_p,
    random_p: float = Masking.random_p,
    keep_p: float = Masking.keep_p,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a packed folder in a trainer's format; gives what `defrag export --json` prints."""
    packed, stem = as_folder(folder), Path(os.path.abspath(output))
    has_targets = packed._manifest["has_targets"]
    _check(format, has_targets, attention, batch_size, mask_token)
    if stem.suffix in _SUFFIXES.get(format, ()):
        stem = stem.with_suffix("")
    if stem.is_relative_to(packed.path.absolute()):
        raise DefragError(f"{output} is inside the packed folder; choose another place")
    seed, masking = checked("seed", seed, kind=int, low=0), None
    if mask_token is not None:
        tokenizer = packed._tokenizer
        masking = Masking(
            mask_id=token_id(tokenizer, mask_token), vocab_size=tokenizer.vocab_size,
            special_ids=[*tokenizer.vocabulary.special.values(), tokenizer.eos_id],
            mask_p=mask_p, random_p=random_p, keep_p=keep_p, seed=seed,
        )  # fmt: skip
    elif (mask_p, random_p, keep_p) != (Masking.mask_p, Masking.random_p, Masking.keep_p):
        raise DefragError("--mask-p, --random-p and --keep-p are for --format masked")
    sizes = [
        text and Size.parse(flag, text)
        for flag, text in (("--budget", budget), ("--validation", validation))
    ]
    chunks = Chunks(packed, per_source)
    train, held_out = chunks.split(sizes[0] or None, sizes[1] or None, seed)

    outputs, notes, stems = [], [], []
    stem.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=stem.parent, prefix=".defrag-export-") as staging:
        for source, label in _source_labels(chunks).items():
            for split, mask in (("train", train), ("validation", held_out)):
                chosen = (
                    mask & (chunks.source == chunks.source_names[source]) if per_source else mask
                )
                if not chosen.any():
                    if split == "validation":
                        _refuse_old_validation(stem.with_name(stem.name + label), format)
                    continue
                name = (
                    stem.name
                    + label
                    + ("-valid" if split == "validation" and format != "minillm" else "")
                )
                stems.append(stem.with_name(name))
                _refuse_in_the_way(stems[-1], format, overwrite)
                notes += WRITERS[format](
                    Part(
                        packed,
                        chosen,
                        Path(staging, name),
                        split == "validation",
                        attention or default_attention(has_targets),
                        batch_size,
                        seed,
                        masking,
                    )
                )
                counts = {"chunks": int(chosen.sum()), "tokens": int(chunks.loads[chosen].sum())}
                outputs.append(
                    {
                        "path": os.path.join(os.path.dirname(os.path.normpath(output)), name),
                        "split": split,
                        "source": source or None,
                        **counts,
                    }
                )
        _move_in(Path(staging), stems, format)
    unused = ~(train | held_out)
    left_out = {"chunks": int(unused.sum()), "tokens": int(chunks.loads[unused].sum())}
    return {
        "format": format,
        "outputs": outputs,
        "left_out": left_out,
        "notes": list(dict.fromkeys(notes)),
    }


def _check(
    form: str, has_targets: bool, attention: str | None, batch_size: int | None, mask_token: Any
) -> None:
    checked("format", form, kind=str, choices=EXPORT_FORMATS)
    if has_targets and form not in _WITH_LABELS:
        raise DefragError(
            f"{form} cannot carry labels, so prompts would be trained on: use {', '.join(_WITH_LABELS)}"
        )
    if (
        attention
        and checked("attention", attention, kind=str, choices=ATTENTION)
        and form not in _WITH_ATTENTION
    ):
        raise DefragError(f"{form} cannot carry attention spans; {', '.join(_WITH_ATTENTION)} can")
    if (
        batch_size is not None
        and checked("batch_size", batch_size, kind=int, low=1)
        and form not in ("sorted", "pt-batches")
    ):
        raise DefragError("--batch-size is for the sorted and pt-batches formats")
    if (form == "masked") != (mask_token is not None):
        raise DefragError("--format masked and --mask-token go together")


def _source_labels(chunks: Chunks) -> dict[str, str]:
    """A different, harmless end of a file name for each source."""
    labels: dict[str, str] = {}
    for name in sorted(chunks.source_names):
        label = "-" + re.sub(r"\W+", "_", name)[:60]
        while label.lower() in map(str.lower, labels.values()):
            label += "_"
        labels[name] = label
    return labels or {"": ""}


def _refuse_in_the_way(stem: Path, form: str, overwrite: bool) -> None:
    if form == "megatron" and (stem / "cache").exists():
        raise DefragError(
            f"{stem / 'cache'} is Megatron's index of an earlier export, and would serve its samples: remove it"
        )
    if (taken := _taken(stem, form)) and not overwrite:
        raise DefragError(f"{taken[0]} exists; choose another path, or pass --overwrite")


def _refuse_old_validation(stem: Path, form: str) -> None:
    old = list(stem.glob("valid_0.*")) if form == "minillm" else _taken(Path(f"{stem}-valid"), form)
    if old and _taken(stem, form):
        raise DefragError(
            f"{old[0]} is from an earlier split, and would overlap the new training data: remove it"
        )


def _taken(stem: Path, form: str) -> list[Path]:
    if form in _SUFFIXES:
        return [path for suffix in _SUFFIXES[form] if (path := Path(f"{stem}{suffix}")).exists()]
    return [stem] if stem.is_file() or any(stem.glob("*")) else []


def _move_in(staging: Path, stems: list[Path], form: str) -> None:
    if form in _NUMBERED:
        name, pattern = _NUMBERED[form]
        for old in [
            path for stem in stems for path in stem.glob(pattern) if re.fullmatch(name, path.name)
        ]:
            old.unlink()
    for file in sorted(path for path in staging.rglob("*") if path.is_file()):
        target = stems[0].parent / file.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
