"""The manifest, and the names of a packed folder's files.

A recipe: the arguments of `pack`, as a TOML file.
"""

import glob
import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast, get_origin, is_typeddict

from defrag.documents.removals import Removals
from defrag.documents.table import Ledger
from defrag.folder.report import StoredReport
from defrag.options import OPTIONS, Name, Settings, StrPath, refuse_unknown
from defrag.support.errors import DefragError
from defrag.support.files import Checksum
from defrag.support.stores import Place, Url
from retrievers.values import FieldType

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
SET_ASIDE = "set-aside.jsonl"
LEFT_OUT = "left-out.parquet"
WORK = ".defrag-work"

_SHARD_FILE = re.compile(r"(chunks|targets)-\d{5}\.npy|spans-\d{5}\.parquet|index-\d{5}\.bin")
_SUFFIXES = {"chunks": "npy", "targets": "npy", "spans": "parquet", "index": "bin"}


class Chat(TypedDict):
    template: str
    #: For conversations with tools, if that is another.
    tool_template: NotRequired[str]
    variables: dict[str, str]
    #: The day that the template prints, so that all tasks and `verify` see the same.
    date: NotRequired[str]
    #: Its version, and what it is to load, where transformers defines the ids.
    transformers: NotRequired[dict[str, str]]


class TokenizerIdentity(TypedDict):
    name: str
    xxh3_128: str | None
    vocabulary: str
    vocab_size: int
    eos_id: int
    bos_id: int | None
    chat: Chat | None


class InputEntry(TypedDict):
    name: str
    bytes: int
    fingerprint: str
    id_prefix: NotRequired[str]
    packed: NotRequired[bool]
    #: With --limit: the block and the row at which reading ended.
    until: NotRequired[list[int]]
    #: A digest of the options that it was read with.
    reading: NotRequired[str]


class Recipe(TypedDict):
    """What is being made, from what."""

    defrag_version: str
    settings: dict[str, object]
    tokenizer: TokenizerIdentity
    inputs: list[InputEntry]
    #: The folders of the stages before the last, in order. Each is kept while its name is listed.
    stages: list[str]
    removed: NotRequired[Removals]


class Layout(TypedDict):
    """All that a reader of chunks needs. It is known before the shards are written."""

    job: str
    chunk_size: int
    chunks: int
    chunks_per_shard: int
    dtype: str
    pad_id: int
    has_targets: bool
    tokenizer: TokenizerIdentity


class Split(TypedDict):
    is_validation: bool
    #: Of both sides, whose documents are numbered together.
    records: int
    #: The same for both sides, and for their copies. None from before there were names.
    name: NotRequired[str | None]


class PackRun(TypedDict):
    """What one run of `pack` made: a folder, or a source of a blend."""

    settings: dict[str, Any]
    ledger: Ledger
    split: NotRequired[Split]
    #: The field of each option that ties documents. The spans hold their values.
    ties: NotRequired[dict[str, str]]


class BlendSource(PackRun):
    """It also has its shares. Once the blend is repacked, only `folder` is left."""

    folder: str


class Manifest(Layout, PackRun):
    format_version: int
    defrag_version: str
    inputs: list[InputEntry]
    report: StoredReport
    files: dict[str, Checksum]
    shuffled: NotRequired[dict[str, object]]
    sources: NotRequired[list[BlendSource]]
    fields: NotRequired[dict[str, FieldType | None]]
    #: The arguments of `pack` that make these chunks again, if there are such.
    recipe: NotRequired[dict[str, Any] | None]
    removed: NotRequired[Removals]


def record_count(run: PackRun) -> int:
    """Its documents' numbers lie below this."""
    return run["split"]["records"] if "split" in run else run["ledger"]["records"]


def source_names(manifest: Manifest) -> list[str]:
    """Of a blend's folders: their last parts, or their whole paths where those are alike."""
    paths = [source["folder"] for source in manifest.get("sources", ())]
    names = [Path(path).name for path in paths]
    return [n if n and names.count(n) == 1 else p for n, p in zip(names, paths, strict=True)]


def file_of(source: InputEntry, name: str | None) -> str:
    """That a record of this input came from. A text file's id is its path."""
    return (
        source["id_prefix"] + name if "id_prefix" in source and name is not None else source["name"]
    )


def validation_folder(path: Place) -> Place:
    """For a link to a folder, the one beside that folder, if only that exists."""
    if isinstance(path, Url):
        return Url(f"{path.text}-valid")
    own, real = Path(f"{os.path.abspath(path)}-valid"), Path(f"{os.path.realpath(path)}-valid")
    return real if real.exists() and not own.exists() else own


def is_packed(name: str | Place) -> bool:
    """Also one that is damaged, so that opening it says so."""
    path = Path(name) if isinstance(name, str) else name
    manifest = path / MANIFEST
    is_there = manifest.is_file() if isinstance(manifest, Url) else os.path.isfile(manifest)
    return is_there and any(any(path.glob(own)) for own in ("chunks-0*.npy", "spans-0*.parquet"))


def shard_file(kind: str, shard: int) -> str:
    return f"{kind}-{shard:05d}.{_SUFFIXES[kind]}"


def shard_files(shard: int, has_targets: bool) -> list[str]:
    """Without its index, which older folders lack."""
    kinds = ("chunks", "spans", "targets") if has_targets else ("chunks", "spans")
    return [shard_file(kind, shard) for kind in kinds]


def shard_count(layout: Layout) -> int:
    return -(-layout["chunks"] // layout["chunks_per_shard"])


def is_our_name(name: str) -> bool:
    """Only such names are ever opened or removed, so a manifest cannot point out of its folder."""
    return name in (TOKENIZER, SET_ASIDE, LEFT_OUT) or _SHARD_FILE.fullmatch(name) is not None


def our_files(folder: Place) -> list[Place]:
    return [folder / name for name in sorted(filter(is_our_name, names_in(folder)))]


def names_in(folder: Place) -> list[str]:
    return [entry.name for entry in folder.glob("*")]


def read_manifest(folder: Place) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / WORK).exists():
            raise DefragError(f"{folder} is unfinished; the same command will resume it")
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise DefragError(f"{folder} is not a packed folder: {problem}")
    content = path.read_bytes()
    try:
        manifest = dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        raise DefragError(f"{path} is damaged ({error})") from error
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        problem = f"has format version {version}, and this defrag reads up to {FORMAT_VERSION}"
        raise DefragError(f"{folder} {problem}: upgrade defrag")
    for key, kind in Manifest.__annotations__.items():
        plain: Any = dict if is_typeddict(kind) else get_origin(kind) or kind
        if key in Manifest.__required_keys__ and not isinstance(manifest.get(key), plain):
            raise DefragError(f"{path} is damaged, or not defrag's: it has no valid {key!r}")
    for part, keys in (("ledger", Ledger), ("tokenizer", TokenizerIdentity)):
        if missing := keys.__required_keys__ - manifest[part].keys():
            raise DefragError(f"{path} is damaged: its {part} has no {min(missing)!r}")
    if manifest["chunks_per_shard"] < 1 or manifest["dtype"] not in ("uint16", "uint32"):
        raise DefragError(f"{path} is damaged: its shard size or dtype is impossible")
    for listed in manifest["files"]:
        if not is_our_name(listed):
            raise DefragError(f"{path} lists {listed!r}, which is not a file of a packed folder")
    return cast(Manifest, manifest)


_ARGUMENTS = {
    "inputs": list, "output": str, "tokenizer": str, "chunk_size": int, "workers": int, "scheduler": str,
    "overwrite": bool, "work": str,
}  # fmt: skip
_ALWAYS_STATED = ("strategy", "seed", "memory")


def read_recipe(path: StrPath) -> dict[str, Any]:
    """The arguments of `pack` that a recipe gives. Its paths count from its own folder."""
    try:
        given = tomllib.loads(Path(path).read_text("utf-8-sig"))
        found = {key.replace("-", "_"): value for key, value in given.items()}
        if len(found) < len(given):
            raise DefragError("an option is given in two spellings")
        if isinstance(found.get("inputs"), str):
            found["inputs"] = [found["inputs"]]
        for name, value in found.items():
            refuse_unknown(name, {*OPTIONS, *_ARGUMENTS})
            if type(value) is not (kind := _ARGUMENTS.get(name, type(value))):
                raise DefragError(f"{name} must be of type {kind.__name__}, not {value!r}")
        Settings.of(2, {name: found[name] for name in found.keys() & OPTIONS.keys()})
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, DefragError) as error:
        raise DefragError(f"{path}: {error}") from error
    found = _with_paths_from(os.path.dirname(path), found)
    return found | ({"inputs": list(map(Name, found["inputs"]))} if "inputs" in found else {})


def recipe_of_run(
    inputs: list[str], tokenizer: object, settings: Settings
) -> dict[str, Any] | None:
    """None if it has anything that only Python can give."""
    options: Mapping[str, Any] = settings.options
    stated = (n for n in options if n in _ALWAYS_STATED or options[n] != OPTIONS[n].default)
    found = {"inputs": inputs, "tokenizer": tokenizer, "chunk_size": settings.chunk_size}
    found = {k: v for k, v in found.items() if v is not None} | {
        name: options[name] for name in stated
    }
    found = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in found.items()}
    is_plain = all(isinstance(value, str | int | float | list | tuple) for value in found.values())
    return _with_paths_from(os.getcwd(), found) if is_plain and "-" not in inputs else None


def recipe_text(manifest: Manifest) -> str:
    import tomli_w

    if not (recipe := manifest.get("recipe")):
        raise DefragError(
            "this folder has no recipe. One is kept if `pack` makes it from named inputs other than "
            "itself, until it is shuffled or loses documents"
        )
    head = f"# With defrag {manifest['defrag_version']}: defrag pack --config FILE -o DIR"
    return f"{head}\n{tomli_w.dumps(recipe)}"


def _with_paths_from(folder: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    def located(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [located(name, one) for one in value]
        if "://" in (value := str(value)) or value == "-":
            return value
        path = os.path.join(folder, os.path.expanduser(value))
        # A tokenizer or a model may be named on the hub, and embeddings by a field.
        is_local = name in ("output", "work", "decontaminate", "chat_template") or value.startswith(
            "."
        )
        is_local |= name == "inputs" and arguments.get("format") != "dataset"
        is_local |= os.path.exists(path) and value != "bytes" and name != "embeddings"
        if glob.has_magic(value) and not os.path.exists(path):
            path = os.path.join(glob.escape(folder), os.path.expanduser(value))
        return path if is_local or value.lower().endswith(".npy") else value

    paths = {
        "inputs",
        "output",
        "work",
        "tokenizer",
        *(name for name in OPTIONS if OPTIONS[name].is_path),
    }
    return {name: located(name, v) if name in paths else v for name, v in arguments.items()}
