"""The manifest of a packed folder, the names of the folder's files, and recipes.

`manifest.json` describes a finished folder: its layout, what it was made from, its ledger and
report, and a checksum of every other file. It is written last and read first. docs/reference/format.md is
the public description of the same format.

A recipe holds the arguments of `pack` as a TOML file. The manifest keeps the recipe that makes the
same chunks again, and `pack --config` reads one.
"""

import glob
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from defrag.documents.removals import Removals
from defrag.documents.table import Ledger
from defrag.folder.notice import explain_unfinished_folder
from defrag.options import PathString, StrPath
from defrag.settings import OPTIONS, Settings, check_option_name
from defrag.support.errors import DefragError, remove_credentials
from defrag.support.files import Checksum, compute_digest
from defrag.support.stores import Location, Url
from retrievers.values import FieldType

if TYPE_CHECKING:
    from defrag.folder.report import StoredReport

#: The highest version that can be read. `choose_format_version` says which one a folder gets.
FORMAT_VERSION = 2

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
SET_ASIDE = "set-aside.jsonl"
LEFT_OUT = "left-out.parquet"
EXCLUDED = "excluded.parquet"
#: The subfolder in which an unfinished run keeps its work.
WORK = ".defrag-work"

#: This sentence ends an error about a damaged or incomplete packed folder.
RESTORE_ADVICE = "Restore the folder from a copy, or pack its inputs into a new folder."

#: The kinds of file that a shard can have, each with its suffix.
SHARD_FILE_SUFFIXES = {
    "chunks": "npy",
    "targets": "npy",
    "spans": "parquet",
    "index": "bin",
    "hashes": "parquet",
}
_SHARD_FILE_PATTERN = re.compile(
    "|".join(rf"{kind}-\d{{5}}\.{suffix}" for kind, suffix in SHARD_FILE_SUFFIXES.items())
)

# The keys that every manifest has, with their types in JSON.
_REQUIRED_KEYS = {
    "job": str,
    "chunk_size": int,
    "chunks": int,
    "chunks_per_shard": int,
    "dtype": str,
    "pad_id": int,
    "has_targets": bool,
    "tokenizer": dict,
    "settings": dict,
    "ledger": dict,
    "format_version": int,
    "defrag_version": str,
    "inputs": list,
    "report": dict,
    "files": dict,
}

# The arguments of `pack` that a recipe may give besides the options, with their types.
_RECIPE_ARGUMENTS = {
    "inputs": list,
    "source": list,
    "output": str,
    "tokenizer": str,
    "chunk_size": int,
    "workers": int,
    "scheduler": str,
    "overwrite": bool,
    "work": str,
}
# A stored recipe states these options even if they have their default values.
_ALWAYS_STATED_OPTIONS = ("strategy", "seed", "memory")
_PATH_ARGUMENTS = {"inputs", "output", "work", "tokenizer"} | {
    name for name, option in OPTIONS.items() if option.is_path
}
_PATTERN_ARGUMENTS = {"include", "exclude"}
_UP = "../"
# This key of a stored recipe says how to recognise the folder that its relative paths start from.
_BASE_FOLDER = "base_folder"
# That folder is recognised by so many paths of each argument, and so many bytes at each end of a file.
_SAMPLED_PATHS = 16
_SAMPLED_BYTES = 1 << 14
_STREAM_PREFIXES = ("/dev/stdin", "/dev/fd/", "/proc/")


class ChatIdentity(TypedDict):
    """Everything that decides how a conversation is rendered before it is tokenized."""

    template: str
    #: The template for conversations with tools, if it is a different one.
    tool_template: NotRequired[str]
    variables: dict[str, str]
    #: The date that the template prints. It is fixed so that all tasks and `verify` see the same.
    date: NotRequired[str]
    #: If the transformers library defines the token ids: its version, and what it must load.
    transformers: NotRequired[dict[str, str]]


class TokenizerIdentity(TypedDict):
    """The tokenizer that a folder was packed with."""

    name: str
    #: The checksum of the tokenizer's file, or None if it has no file.
    xxh3_128: str | None
    #: A digest of the vocabulary alone, since one vocabulary may be saved in several ways.
    vocabulary: str
    vocab_size: int
    eos_id: int
    bos_id: int | None
    chat: ChatIdentity | None


class InputEntry(TypedDict):
    """One input of a run: a file, a folder of text files, or another packed folder."""

    name: str
    bytes: int
    fingerprint: str
    #: For text files: this prefix, followed by a record's id, is the path of the record's file.
    id_prefix: NotRequired[str]
    #: This key is present if the input is itself a packed folder.
    packed: NotRequired[bool]
    #: With --limit: the block and the row at which reading ended.
    until: NotRequired[list[int]]
    #: The name of the `[[source]]` table that it was read for.
    source: NotRequired[str]


class SkippedFile(TypedDict):
    """A file among the inputs that is not read, or a folder that is left out with all that it holds."""

    #: Its path, spelled as the user spelled the input.
    name: str
    reason: str


class EvaluationSet(TypedDict):
    """An evaluation file that a folder's documents were screened against."""

    file: str
    #: The checksum of the file's bytes, or None if an earlier release did the screening.
    digest: str | None
    #: The values of --question-field, which decide what was looked for.
    question_fields: NotRequired[list[str]]


class JobDescription(TypedDict):
    """What a run is making, and from what. An interrupted run is resumed if this is unchanged."""

    defrag_version: str
    settings: dict[str, object]
    tokenizer: TokenizerIdentity
    inputs: list[InputEntry]
    #: The names of the work folders of all stages but the last, in order. A work folder is kept
    #: for as long as its name is listed.
    stages: list[str]
    #: A digest of what the job takes over from packed folders, which `remove` can change.
    inherited: str


class FolderLayout(TypedDict):
    """All that a reader of chunks needs to know. It is known before the shards are written."""

    #: A digest of the settings and inputs. `remove` keeps it, so saved loader states still match.
    job: str
    chunk_size: int
    chunks: int
    chunks_per_shard: int
    dtype: str
    pad_id: int
    #: Whether it has fine-tuning examples, and therefore marks the tokens that are trained on.
    has_targets: bool
    #: Whether it has plain text too. A folder of one kind of document lacks this key.
    has_text_beside_examples: NotRequired[bool]
    #: Whether its spans have the frames of --repo-format or --fim. Other folders lack this key.
    has_frames: NotRequired[bool]
    #: If it has several epochs, the number of chunks in each of its consecutive sections. A loader
    #: shuffles only within a section, so that the epochs stay in order.
    section_chunks: NotRequired[list[int]]
    tokenizer: TokenizerIdentity


class SplitEntry(TypedDict):
    """The place of a folder in a pair of training and validation folders."""

    is_validation: bool
    #: The number of records in both splits, whose documents are numbered together.
    records: int
    #: A name that both splits and their copies share. Folders of older releases have none.
    name: NotRequired[str | None]
    #: If --validation was a number of tokens, the share of the documents that this came to.
    share: NotRequired[float]


class PackRun(TypedDict):
    """What is recorded about one run of `pack`, which made a folder or one source of a blend."""

    settings: dict[str, Any]
    ledger: Ledger
    split: NotRequired[SplitEntry]
    #: Maps each grouping constraint, such as "keep_together", to the record field that it uses.
    #: The spans files hold the values of those fields.
    ties: NotRequired[dict[str, str]]


class BlendSource(PackRun):
    """One of the folders that were blended.

    The entry also holds the folder's shares of the blend. Once the blend is repacked, only the key
    `folder` is left.
    """

    folder: str


class Manifest(FolderLayout, PackRun):
    """The content of manifest.json."""

    format_version: int
    defrag_version: str
    inputs: list[InputEntry]
    report: "StoredReport"
    #: The size and checksum of every other file of the folder, by name.
    files: dict[str, Checksum]
    #: The settings of `shuffle`, if that command made the folder.
    shuffled: NotRequired[dict[str, object]]
    sources: NotRequired[list[BlendSource]]
    #: The type of each field that --keep-field kept.
    fields: NotRequired[dict[str, FieldType | None]]
    #: The arguments of `pack` that make these chunks again, or None if no arguments do.
    recipe: NotRequired[dict[str, Any] | None]
    #: Hashes of the ids of the records that `remove` took out.
    removed: NotRequired[Removals]
    #: Data that is added to the folder must be screened against these too.
    evaluation_sets: NotRequired[list[EvaluationSet]]
    skipped_files: NotRequired[list[SkippedFile]]


# Reading the manifest


def read_manifest(folder: Location) -> Manifest:
    """Return the folder's manifest, or raise DefragError if it is missing, too new or damaged."""
    path = folder / MANIFEST
    if not path.is_file():
        if isinstance(folder, Url) and has_notice(folder):
            raise DefragError(f"{folder} is unfinished. {explain_unfinished_folder(folder / WORK)}")
        if (folder / WORK).exists():
            raise DefragError(
                f"{folder} is unfinished. If the run that was writing it has stopped, the same "
                "command will resume it."
            )
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise DefragError(
            f"{folder} is not a packed folder: {problem}. Give the output folder of `defrag pack`."
        )

    content = path.read_bytes()
    try:
        manifest = dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        raise DefragError(f"{path} is damaged ({error}). {RESTORE_ADVICE}") from error

    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DefragError(
            f"{folder} has format version {version}, and this release of defrag reads only "
            f"versions up to {FORMAT_VERSION}. To read it, upgrade defrag."
        )
    _check_manifest_content(manifest, path)
    return cast(Manifest, manifest)


def _check_manifest_content(manifest: dict[str, Any], path: Location) -> None:
    """Raise DefragError if a required key is missing or has an impossible value."""
    for key, expected_type in _REQUIRED_KEYS.items():
        if not isinstance(manifest.get(key), expected_type):
            raise DefragError(
                f"{path} is damaged, or was not written by defrag: it has no valid {key!r}. "
                f"{RESTORE_ADVICE}"
            )
    for section, section_type in (("ledger", Ledger), ("tokenizer", TokenizerIdentity)):
        missing_keys = section_type.__required_keys__ - manifest[section].keys()
        if missing_keys:
            raise DefragError(
                f"{path} is damaged: its {section} has no {min(missing_keys)!r}. {RESTORE_ADVICE}"
            )
    if manifest["chunks_per_shard"] < 1 or manifest["dtype"] not in ("uint16", "uint32"):
        raise DefragError(
            f"{path} is damaged: its shard size or dtype is impossible. {RESTORE_ADVICE}"
        )
    if sum(manifest.get("section_chunks", [manifest["chunks"]])) != manifest["chunks"]:
        raise DefragError(
            f"{path} is damaged: its sections do not add up to its number of chunks. "
            f"{RESTORE_ADVICE}"
        )
    for name in manifest["files"]:
        if not is_data_file_name(name):
            raise DefragError(
                f"{path} lists {name!r}, which is not a file of a packed folder. {RESTORE_ADVICE}"
            )


def choose_format_version(layout: FolderLayout) -> int:
    """Return the lowest format version whose readers understand such a folder."""
    return 2 if layout.get("has_frames") else 1


def count_shards(layout: FolderLayout) -> int:
    """Return the number of shards, of which the last may have fewer chunks than the others."""
    return (layout["chunks"] + layout["chunks_per_shard"] - 1) // layout["chunks_per_shard"]


def list_section_chunks(layout: FolderLayout) -> list[int]:
    """Return the number of chunks in each section. A folder of one epoch is one section."""
    return layout.get("section_chunks") or [layout["chunks"]]


def count_records(run: PackRun) -> int:
    """Return how many records the run read. All of its document numbers are below this."""
    if "split" in run:
        return run["split"]["records"]
    return run["ledger"]["records"]


def list_source_names(manifest: Manifest) -> list[str]:
    """Return a name for each source of a blend, or no names if the folder has no sources.

    A source is named by the last part of its path, or by its whole path if that part is ambiguous.
    """
    paths = [source["folder"] for source in manifest.get("sources", ())]
    last_parts = [Path(path).name for path in paths]
    names = []
    for path, last_part in zip(paths, last_parts, strict=True):
        if last_part and last_parts.count(last_part) == 1:
            names.append(last_part)
        else:
            names.append(path)
    return names


def get_record_file(input_entry: InputEntry, record_id: str | None) -> str:
    """Return the file that a record of this input came from.

    In a folder of text files, each file is one record, and its id is its relative path.
    """
    if "id_prefix" in input_entry and record_id is not None:
        return input_entry["id_prefix"] + record_id
    return input_entry["name"]


def list_skipped_files(
    earlier: Iterable[Manifest], skipped_now: Iterable[SkippedFile], inputs: Iterable[InputEntry]
) -> list[SkippedFile]:
    """Return the files that this run or an earlier one skipped, unless they are `inputs` by now."""
    skipped_before = [entry for manifest in earlier for entry in manifest.get("skipped_files", ())]
    by_name = {entry["name"]: entry for entry in [*skipped_before, *skipped_now]}
    for input_entry in inputs:
        by_name.pop(input_entry["name"], None)
    return list(by_name.values())


def list_distinct_sets(sets: Iterable[EvaluationSet]) -> list[EvaluationSet]:
    """Return each evaluation set once, under the last name that it was given."""
    by_content = {
        (entry["digest"] or entry["file"], *entry.get("question_fields", ())): entry
        for entry in sets
    }
    return list(by_content.values())


# The names of files and folders


def shard_file_name(kind: str, shard_number: int) -> str:
    """Return a name such as "spans-00003.parquet"."""
    return f"{kind}-{shard_number:05d}.{SHARD_FILE_SUFFIXES[kind]}"


def list_required_shard_files(shard_number: int, has_targets: bool) -> list[str]:
    """Return the names of the files that a shard must have.

    Its index and its content hashes are not required, since folders of older releases lack them.
    """
    kinds = ("chunks", "spans", "targets") if has_targets else ("chunks", "spans")
    return [shard_file_name(kind, shard_number) for kind in kinds]


def is_hashes_file_name(name: str) -> bool:
    """Return whether this names a shard's file of content hashes, which training does not need."""
    return name.startswith("hashes-")


def is_data_file_name(name: str) -> bool:
    """Return whether a packed folder can have a file of this name, besides its manifest.

    Only such names are ever opened or deleted, so a manifest cannot point outside its folder.
    """
    if name in (TOKENIZER, SET_ASIDE, LEFT_OUT, EXCLUDED):
        return True
    return _SHARD_FILE_PATTERN.fullmatch(name) is not None


def list_names(folder: Location) -> list[str]:
    """Return the names of all entries in a local or remote folder."""
    return [entry.name for entry in folder.glob("*")]


def list_data_files(folder: Location) -> list[Location]:
    """Return the files in `folder` that are named like a packed folder's, except the manifest."""
    return [folder / name for name in sorted(list_names(folder)) if is_data_file_name(name)]


def is_packed(location: str | Location) -> bool:
    """Return whether this looks like a packed folder.

    A damaged folder counts too, so that opening it reports the damage.
    """
    folder = Path(location) if isinstance(location, str) else location
    path = folder / MANIFEST
    # Unlike Path.is_file, os.path.isfile does not raise for a name that is too long.
    has_manifest = path.is_file() if isinstance(path, Url) else os.path.isfile(path)
    if not has_manifest:
        return False
    return any(folder.glob("chunks-0*.npy")) or any(folder.glob("spans-0*.parquet"))


def has_notice(folder: Location) -> bool:
    """Return whether this is a folder in a store that a run has begun to write, and not finished."""
    return isinstance(folder, Url) and (folder / WORK).is_file()


def locate_validation_folder(folder: Location) -> Location:
    """Return where the validation folder of `folder` is or would be: at FOLDER-valid.

    If `folder` is a symbolic link, and only its target has a validation folder, return that one.
    """
    if isinstance(folder, Url):
        return Url(f"{folder.text}-valid")
    beside_folder = Path(f"{os.path.abspath(folder)}-valid")
    beside_link_target = Path(f"{os.path.realpath(folder)}-valid")
    if beside_link_target.exists() and not beside_folder.exists():
        return beside_link_target
    return beside_folder


# Recipes


def read_recipe(path: StrPath) -> dict[str, Any]:
    """Read a recipe, which is a TOML file of `pack`'s arguments, and return them as a dictionary.

    Use it as `defrag.pack(**defrag.read_recipe("recipe.toml"))`.

    Args:
        path: The recipe's file. Relative paths inside it start from the folder of that file.
    """
    try:
        as_written = _parse_recipe(Path(path).read_text("utf-8-sig"))
        _check_not_taken_from_here(as_written, os.path.dirname(path))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DefragError(f"{path}: The recipe is not valid TOML in UTF-8: {error}.") from error
    except DefragError as error:
        raise DefragError(f"{path}: {error}") from error
    except RecursionError as error:
        raise DefragError(
            f"{path}: The recipe's lists or tables are nested too deeply to be read. Give each "
            "option a single value, or one list or table of values."
        ) from error
    arguments = _resolve_paths(as_written, base_folder=os.path.dirname(path))
    for table in _list_tables(arguments):
        for name in _PATH_ARGUMENTS & table.keys():
            table[name] = _expand_home(table[name])
        if "inputs" in table:
            # `pack` would take a list of plain strings for the texts of documents.
            table["inputs"] = [PathString(name) for name in table["inputs"]]
    if "source" in arguments:
        arguments["sources"] = arguments.pop("source")
    return arguments


def _list_tables(arguments: Any) -> list[Any]:
    """Return a recipe's top-level table, followed by its `[[source]]` tables."""
    return [arguments, *arguments.get("source", ())]


def build_recipe(
    inputs: list[str], tokenizer: object, settings: Settings, output: Location
) -> dict[str, Any] | None:
    """Return the recipe that a manifest stores: the arguments of `pack`, with paths as they were typed.

    If some paths are relative, one more key says how to recognise the folder that they start from.
    The result is None if no file can repeat the run: if it read a pipe or a URL with a query, or was
    given a Python object such as a retriever.
    """
    arguments: dict[str, Any] = {} if settings.sources else {"inputs": inputs}
    if tokenizer is not None:
        arguments["tokenizer"] = tokenizer
    arguments["chunk_size"] = settings.chunk_size
    for name, value in (settings.defaults or settings).options.items():
        if name in _ALWAYS_STATED_OPTIONS or value != OPTIONS[name].default:
            arguments[name] = value

    for name, value in arguments.items():
        if isinstance(value, os.PathLike):
            arguments[name] = os.fspath(value)
    fits_in_toml = all(
        isinstance(value, str | int | float | list | tuple) for value in arguments.values()
    )
    if not fits_in_toml:
        return None
    for source in settings.sources:
        table = {"name": source.name, "inputs": source.inputs, **source.options}
        # TOML has no null, so `false` says that a source switches a default off.
        table = {key: False if value is None else value for key, value in table.items()}
        table["share"] = source.share
        table = {name: value for name, value in table.items() if value is not None}
        arguments.setdefault("source", []).append(table)
    for table in _list_tables(arguments):
        for name in table.keys() & {"inputs", "decontaminate"}:
            if not all(map(_can_be_read_again, table[name])):
                return None
            table[name] = [remove_credentials(str(path)) for path in table[name]]

    return _set_base_folder(arguments, output)


def format_recipe(manifest: Manifest, folder: Location) -> str:
    """Return the recipe of the packed `folder` as the text of a TOML file, with absolute paths."""
    import tomli_w

    arguments = dict(manifest.get("recipe") or {})
    if not arguments:
        raise DefragError(
            "This folder has no recipe. A recipe is stored only when `pack` makes a folder from "
            "named inputs other than the folder itself, and `shuffle` and `remove` discard it. "
            "None is stored if `pack` read a pipe or a URL with a query, was given a Python "
            "object, or inherited a list of removed documents."
        )
    description = arguments.pop(_BASE_FOLDER, None)
    if description is not None:
        base_folder = _find_base_folder(arguments, description, folder)
        arguments = _resolve_paths(arguments, base_folder)

    heading = (
        f"# To make this folder again with defrag {manifest['defrag_version']}, run: defrag pack "
        "--config FILE -o DIR\n"
    )
    chat = manifest["tokenizer"]["chat"]
    if manifest["has_targets"] and chat and "date" in chat:
        timestamp = datetime.fromisoformat(chat["date"]).replace(tzinfo=UTC).timestamp()
        heading += (
            f"# The chat template prints the date, so set SOURCE_DATE_EPOCH={timestamp:.0f}.\n"
        )
    sources = arguments.pop("source", ())
    tables = [f"\n[[source]]\n{tomli_w.dumps(table)}" for table in sources]
    return heading + tomli_w.dumps(arguments) + "".join(tables)


def _can_be_read_again(name: str) -> bool:
    """Return whether a recipe that names this input would read the same data."""
    if "://" in name:
        return "?" not in name  # A query may choose the data, and may be too secret to store.
    if name == "-" or name.startswith(_STREAM_PREFIXES):
        return False
    return os.path.isfile(name) or os.path.isdir(name) or not os.path.exists(name)


def _set_base_folder(arguments: dict[str, Any], output: Location) -> dict[str, Any]:
    """Add to the arguments a description of the folder that their relative paths start from.

    That is the working folder or, if all those paths begin with "..", the folder that this leads to.
    It is described only by levels, since its path would reveal names that the user did not type.
    """
    relative_paths = _find_relative_paths(arguments, os.getcwd())
    typed_paths = [typed for pairs in relative_paths.values() for typed, _ in pairs]
    if not typed_paths:
        return arguments
    levels = 0
    while all(path.startswith(_UP * (levels + 1)) for path in typed_paths):
        levels += 1
    for table in _list_tables(arguments):
        for name in table.keys() & {*_PATH_ARGUMENTS, *_PATTERN_ARGUMENTS}:
            items = [item.removeprefix(_UP * levels) or "." for item in _as_list(table[name])]
            table[name] = items[0] if isinstance(table[name], str) else items

    base_folder = _go_up(os.getcwd(), levels)
    levels_above_output = None
    if isinstance(output, Path):
        absolute_output = Path(os.path.abspath(output))
        if absolute_output.is_relative_to(base_folder):
            levels_above_output = len(absolute_output.relative_to(base_folder).parts)
    arguments[_BASE_FOLDER] = {
        "levels_above_output": levels_above_output,
        "levels_above_working_folder": levels,
        "digest": _digest_relative_paths(arguments, base_folder),
    }
    return arguments


def _find_base_folder(
    arguments: Mapping[str, Any], description: Mapping[str, Any], folder: Location
) -> str:
    """Return the folder from which the relative paths lead to the files that `pack` read."""
    candidates = []
    if description["levels_above_output"] is not None and isinstance(folder, Path):
        for path in (os.path.abspath(folder), os.path.realpath(folder)):
            candidates.append(_go_up(path, description["levels_above_output"]))
    candidates.append(_go_up(os.getcwd(), description["levels_above_working_folder"]))
    for candidate in candidates:
        if _digest_relative_paths(arguments, candidate) == description["digest"]:
            return candidate
    raise DefragError(
        f"{folder} was packed with relative paths, and the files that they named have changed or "
        "cannot be found from here. Ask for the recipe from the folder in which `pack` ran, or read "
        f"the arguments under the key 'recipe' in {MANIFEST}."
    )


def _go_up(path: str, levels: int) -> str:
    return os.path.normpath(os.path.join(path, _UP * levels))


def _find_relative_paths(
    arguments: Mapping[str, Any], base_folder: str
) -> dict[str, list[tuple[str, str]]]:
    """Return each argument's relative paths, both as they are and joined to an absolute folder."""
    resolved = _resolve_paths(arguments, base_folder)
    relative_paths: dict[str, list[tuple[str, str]]] = {}
    for table, resolved_table in zip(_list_tables(arguments), _list_tables(resolved), strict=True):
        for name in _PATH_ARGUMENTS & table.keys():
            pairs = zip(_as_list(table[name]), _as_list(resolved_table[name]), strict=True)
            relative = [(typed, path) for typed, path in pairs if path != typed]
            relative_paths.setdefault(name, []).extend(relative)
    return relative_paths


def _digest_relative_paths(arguments: Mapping[str, Any], base_folder: str) -> str:
    """Return a digest of what the relative paths lead to from `base_folder`.

    It reads only a sample of the files, and ignores their dates, so that a copy of them matches.
    """
    samples = {}
    for name, pairs in _find_relative_paths(arguments, base_folder).items():
        stride = len(pairs) // _SAMPLED_PATHS + 1
        samples[name] = [_sample_content(path) for _, path in pairs[::stride]]
    return compute_digest(samples)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _sample_content(name: str) -> str | None:
    """Return a digest of the first file that a local path or glob names, or None if it names none."""
    _, path = _split_local_path(name)
    if is_packed(path):
        paths = [os.path.join(path, MANIFEST)]
    elif os.path.exists(path):
        paths = [path]
    else:  # Megatron names a pair of files without their suffixes.
        paths = sorted(glob.glob(path, recursive=True)) or [f"{path}.idx"]
    first_file = next(_walk_readable_files(paths), None)
    if first_file is None:
        return None
    size = os.path.getsize(first_file)
    with open(first_file, "rb") as file:
        head = file.read(_SAMPLED_BYTES)
        file.seek(max(0, size - _SAMPLED_BYTES))
        return compute_digest([size, head.hex(), file.read().hex()])


def _walk_readable_files(paths: Iterable[str]) -> Iterator[str]:
    """Yield the files among and below these paths, except empty, hidden and packed ones.

    So neither the run's own output nor a file that the shell has just created is among them.
    """
    for path in paths:
        folder, name = os.path.split(path)
        if not os.access(path, os.R_OK) or (is_data_file_name(name) and is_packed(folder)):
            continue
        if os.path.isfile(path) and os.path.getsize(path) > 0:
            yield path
        elif os.path.isdir(path) and not is_packed(path):
            names = sorted(name for name in os.listdir(path) if not name.startswith("."))
            yield from _walk_readable_files(os.path.join(path, name) for name in names)


def _parse_recipe(text: str) -> dict[str, Any]:
    """Parse and check a recipe. `pack` itself checks the options of its sources."""
    arguments = _standardize_table(tomllib.loads(text))
    if "source" in arguments:
        tables = arguments["source"]
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise DefragError("Each source must be a table that begins with the line [[source]].")
        arguments["source"] = [_standardize_table(table) for table in tables]

    for name, value in arguments.items():
        check_option_name(name, {*OPTIONS, *_RECIPE_ARGUMENTS})
        expected_type = _RECIPE_ARGUMENTS.get(name)
        if expected_type is not None and type(value) is not expected_type:
            raise DefragError(
                f"The value of {name} must be of type {expected_type.__name__}, not {value!r}."
            )
    # Building settings checks the options' values. Any valid chunk size will do for that.
    options = {name: value for name, value in arguments.items() if name in OPTIONS}
    Settings.from_options(2, options)
    return arguments


def _standardize_table(as_written: Mapping[str, Any]) -> dict[str, Any]:
    """Return a table with underscores for the hyphens in its keys, and with its inputs as a list."""
    table = {key.replace("-", "_"): value for key, value in as_written.items()}
    if len(table) < len(as_written):
        raise DefragError(
            "An option is given in two spellings, with hyphens and with underscores. Keep only "
            "one of them."
        )
    if isinstance(table.get("inputs"), str):
        table["inputs"] = [table["inputs"]]
    if not isinstance(table.get("inputs", []), list):
        raise DefragError(f"The value of inputs must be of type list, not {table['inputs']!r}.")
    for name in table.get("inputs", ()):
        if not isinstance(name, str):
            raise DefragError(
                "The value of inputs must be a list of paths, globs or URLs, but it contains "
                f"{name!r:.60}."
            )
    return table


def _check_not_taken_from_here(arguments: Mapping[str, Any], recipe_folder: str) -> None:
    """Refuse a name that is no path beside the recipe, but is one in the working folder.

    It would mean a model on the Hub from one working folder, and local files from another.
    """
    for name in arguments.keys() & {"tokenizer", "embedding_model"}:
        value = arguments[name]
        is_local_here = value != "bytes" and os.path.exists(value)
        if is_local_here and not os.path.exists(os.path.join(recipe_folder, value)):
            raise DefragError(
                f"The {name} {value!r} is in the working folder, but a recipe's paths start from "
                "the recipe's own folder. Write the path relative to the recipe, or run from "
                "another folder."
            )


def _expand_home(value: Any) -> Any:
    """Replace a leading "~" in a path, or in each path of a list.

    If the working folder is inside the home folder, the result is a relative path, so that the
    manifest does not reveal the user's name.
    """
    if isinstance(value, list):
        return [_expand_home(item) for item in value]
    expanded = os.path.expanduser(value)
    if expanded == value:
        return value
    home = os.path.realpath(os.path.expanduser("~"))
    if value.startswith("~/") and Path.cwd().is_relative_to(home):
        return os.path.join(os.path.relpath(home), value.removeprefix("~/"))
    return expanded


def _resolve_paths(
    arguments: Mapping[str, Any], base_folder: str, default_format: str | None = None
) -> dict[str, Any]:
    """Return a copy of a recipe's table in which relative paths start from `base_folder`."""
    always_local = {"output", "work", "decontaminate", "chat_template"}
    if (
        arguments.get("format", default_format) != "dataset"
    ):  # a dataset may be named on the Hugging Face Hub
        always_local.add("inputs")

    resolved = dict(arguments)
    for name in _PATH_ARGUMENTS & arguments.keys():
        resolved[name] = _resolve_path(
            name, arguments[name], base_folder, is_always_local=name in always_local
        )
    if "source" in arguments:
        resolved["source"] = [
            _resolve_paths(table, base_folder, arguments.get("format"))
            for table in arguments["source"]
        ]
    tables = zip(_list_tables(arguments), _list_tables(resolved), strict=True)
    if base_folder and any(old.get("inputs") != new.get("inputs") for old, new in tables):
        for name in arguments.keys() & _PATTERN_ARGUMENTS:
            resolved[name] = _add_resolved_patterns(_as_list(arguments[name]), base_folder)
    return resolved


def _add_resolved_patterns(patterns: list[str], base_folder: str) -> list[str]:
    """Return the patterns of --include or --exclude, and those that may be paths once more, resolved.

    A pattern such as "data/old/*" may start inside an input, or where the input's own path does.
    """
    resolved = []
    for pattern in map(str, patterns):
        if "/" in pattern.rstrip("/") and not pattern.startswith(("*", "./")):
            resolved.append(os.path.normpath(os.path.join(glob.escape(base_folder), pattern)))
    return list(dict.fromkeys([*patterns, *resolved]))


def _resolve_path(argument: str, value: object, base_folder: str, *, is_always_local: bool) -> Any:
    """Join an argument's value to `base_folder` if it is a local path, and else leave it alone.

    Not every value is a path: a tokenizer or a model may be named on the Hugging Face Hub, and
    embeddings may be named by a record field. A list is resolved item by item.
    """
    if isinstance(value, list | tuple):
        return [
            _resolve_path(argument, item, base_folder, is_always_local=is_always_local)
            for item in value
        ]
    if (argument, value) == ("decontaminate", "none"):
        return value
    url_prefix, text = _split_local_path(str(value))
    if "://" in text or text in ("", "-") or os.path.isabs(os.path.expanduser(text)):
        return str(value)

    path = os.path.join(base_folder, text)
    exists = os.path.exists(path)
    looks_like_path = text.startswith(".") or text.lower().endswith(".npy")
    # The built-in tokenizer "bytes", and a field of embeddings, win over a file of the same name.
    names_existing_file = exists and text != "bytes" and argument != "embeddings"
    if not (is_always_local or looks_like_path or names_existing_file):
        return str(value)
    if glob.has_magic(text) and not exists:
        # The value is a pattern, but the base folder's name must not be read as one.
        path = os.path.join(glob.escape(base_folder), text)
    return url_prefix + path


def _split_local_path(name: str) -> tuple[str, str]:
    """Split a name such as "zip://a.jsonl::data.zip" or "file://data" before its local path."""
    if "://" not in name:
        return "", name
    path = name.rpartition("::")[2].removeprefix("file://")
    if name.startswith("http"):  # The "::" in a web address does not make a chain.
        path = name
    return name.removesuffix(path), path
