"""A recipe: the arguments of `pack`, as a TOML file."""

import glob
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._options.options import Name, StrPath
from .._options.settings import OPTIONS, Settings, refuse_unknown
from .._support.errors import DefragError
from .manifest import Manifest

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
