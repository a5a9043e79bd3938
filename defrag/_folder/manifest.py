"""The manifest, and the names of a packed folder's files."""

import re
from pathlib import Path
from typing import Any

from .._errors import DefragError
from .._files import read_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
SET_ASIDE = "set-aside.jsonl"
WORK = ".defrag-work"
LOCK = ".defrag-lock"

_OUR_FILE = re.compile(
    r"(chunks|targets)-\d{5}\.npy|spans-\d{5}\.parquet|tokenizer\.json|set-aside\.jsonl"
)
_REQUIRED = {
    "job": str, "chunk_size": int, "chunks": int, "chunks_per_shard": int, "dtype": str, "pad_id": int,
    "has_targets": bool, "files": dict, "ledger": dict, "report": dict, "settings": dict,
    "tokenizer": dict, "inputs": list,
}  # fmt: skip


_NESTED = {
    "ledger": (
        "records", "empty_documents", "records_set_aside", "tokens_in", "tokens_repeated",
        "tokens_placed", "tokens_left_out", "spans_left_out",
    ),
    "tokenizer": ("name", "xxh3_128", "vocabulary", "vocab_size", "eos_id", "bos_id", "chat"),
}  # fmt: skip


def shard_file(kind: str, shard: int) -> str:
    return f"{kind}-{shard:05d}.{'parquet' if kind == 'spans' else 'npy'}"


def shard_files(shard: int, has_targets: bool) -> list[str]:
    return [shard_file(kind, shard) for kind in ("chunks", "spans", "targets")[: 2 + has_targets]]


def shard_count(layout: dict[str, Any]) -> int:
    return int(-(-layout["chunks"] // layout["chunks_per_shard"]))


def is_our_name(name: str) -> bool:
    """Only such names are ever opened or removed, so a manifest cannot point out of its folder."""
    return _OUR_FILE.fullmatch(name) is not None


def read_manifest(folder: Path, name: str = MANIFEST) -> dict[str, Any]:
    path = folder / name
    if not path.is_file():
        if (folder / WORK).exists():
            raise DefragError(f"{folder} is unfinished; the same pack command will resume it")
        problem = f"it has no {name}" if folder.is_dir() else "there is no such folder"
        raise DefragError(f"{folder} is not a packed folder: {problem}")
    try:
        manifest = dict(read_json(path))
    except (ValueError, TypeError, RecursionError) as error:
        raise DefragError(f"{path} is damaged ({error})") from error
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DefragError(
            f"{folder} has format version {version}, and this defrag reads up to "
            f"{FORMAT_VERSION}: upgrade defrag"
        )
    for key, kind in {"format_version": int, **_REQUIRED}.items():
        if not isinstance(manifest.get(key), kind):
            raise DefragError(f"{path} is damaged, or not defrag's: it has no valid {key!r}")
    for part, keys in _NESTED.items():
        if missing := set(keys) - manifest[part].keys():
            raise DefragError(f"{path} is damaged: its {part} has no {min(missing)!r}")
    if manifest["chunks_per_shard"] < 1 or manifest["dtype"] not in ("uint16", "uint32"):
        raise DefragError(f"{path} is damaged: its shard size or dtype is impossible")
    for listed in manifest["files"]:
        if not is_our_name(listed):
            raise DefragError(f"{path} lists {listed!r}, which is not a file of a packed folder")
    return manifest
