"""Find a tokenizer by name, path or object, and settle its special tokens."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._errors import DefragError
from .._settings import Settings
from .tokenizer import Tokenizer

Reader = Callable[[str], str | None]

_ROLE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")


def load_tokenizer(source: Any, settings: Settings) -> Tokenizer:
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        read = _reader(name)
    else:
        name, read = _describe_object(source)
    definition = None if name == "bytes" else read("tokenizer.json")
    if definition is None and name != "bytes":
        raise DefragError(
            f"tokenizer {name!r} has no tokenizer.json; transformers can write one: "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
        )
    tokenizer = Tokenizer(name, definition)
    chosen = settings.eos
    if isinstance(chosen, str) and chosen.isdecimal():
        chosen = int(chosen)
    eos = _special(tokenizer, read, "eos") if chosen is None else _id_of(tokenizer, chosen)
    if eos is None:
        raise DefragError(f"tokenizer {name!r} names no EOS token; choose one with --eos")
    tokenizer.eos_id = eos
    if settings.bos:
        tokenizer.bos_id = _special(tokenizer, read, "bos")
        if tokenizer.bos_id is None:
            raise DefragError(f"--bos: tokenizer {name!r} names no BOS token")
    return tokenizer


def _reader(name: str) -> Reader:
    """A function that gives one of the tokenizer's files, or None if it has none of that name."""
    if name == "bytes":
        return {"config.json": '{"eos_token_id": 256, "bos_token_id": 257}'}.get
    path = Path(name).expanduser()
    if not path.exists():
        if path.is_absolute() or name.startswith(".") or name.endswith(".json"):
            raise DefragError(f"tokenizer {name!r}: no such file or folder")
        return lambda file: _from_hub(name, file)

    def read(file: str) -> str | None:
        if path.is_file() and file == "tokenizer.json":
            return path.read_text("utf-8", errors="replace")
        found = (path.parent if path.is_file() else path) / file
        return found.read_text("utf-8") if found.is_file() else None

    return read


def _from_hub(name: str, file: str) -> str | None:
    """A cached copy is used as it is, so that a rerun needs no network and gives the same ids."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    try:
        cached = try_to_load_from_cache(name, file)
        if cached is not None and not isinstance(cached, str):
            return None  # known not to exist
        return Path(cached or hf_hub_download(name, file)).read_text("utf-8")
    except Exception as error:  # the hub's errors share no base class across its versions
        if isinstance(error, EntryNotFoundError) and file != "tokenizer.json":
            return None
        raise DefragError(
            f"tokenizer {name!r} is not a local path, and its {file} could not be fetched from "
            f"Hugging Face ({type(error).__name__}); 'bytes' needs no download"
        ) from error


def _describe_object(source: Any) -> tuple[str, Reader]:
    """A transformers or tokenizers object, as the files that it would save."""
    backend = getattr(source, "backend_tokenizer", source)
    if not hasattr(backend, "to_str"):
        raise DefragError(
            "the tokenizer must be a name, a path, or a transformers or tokenizers object that "
            f"can write a tokenizer.json, not {type(source).__name__}"
        )
    config = {key: getattr(source, key, None) for key in ("eos_token_id", "bos_token_id")}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return getattr(source, "name_or_path", "") or type(source).__name__, files.get


def _special(tokenizer: Tokenizer, read: Reader, role: str) -> int | None:
    """The id that the tokenizer's own files give this role."""
    for file in _ROLE_FILES:
        config = read_config(tokenizer.name, read, file)
        token = config.get(f"{role}_token")
        if token is not None:
            return _id_of(tokenizer, token["content"] if isinstance(token, dict) else token)
        number = config.get(f"{role}_token_id")
        if number is not None:
            return _id_of(tokenizer, number[0] if isinstance(number, list) else number)
    return None


def read_config(name: str, read: Reader, file: str) -> dict[str, Any]:

    try:
        return dict(json.loads(read(file) or "{}"))
    except json.JSONDecodeError as error:
        raise DefragError(f"tokenizer {name!r}: {file} is not valid JSON ({error})") from error


def _id_of(tokenizer: Tokenizer, token: str | int) -> int:
    number = tokenizer.vocabulary.ids.get(token) if isinstance(token, str) else token
    if not isinstance(number, int) or not 0 <= number < tokenizer.vocab_size:
        raise DefragError(f"{token!r} is not a token of tokenizer {tokenizer.name!r}")
    return number
