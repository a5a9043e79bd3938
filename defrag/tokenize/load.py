"""Find a tokenizer by name, path or object, and settle its special tokens."""

import json
import os
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from defrag.folder.manifest import TOKENIZER, Chat, TokenizerIdentity
from defrag.folder.reader import StoredFolder
from defrag.options import StrPath, TokenizeOptions
from defrag.support.errors import DefragError, log
from defrag.support.stores import Place, is_network_trouble, retried, status_of
from defrag.tokenize.backends import PROBES, agree
from defrag.tokenize.documents import Spelling
from defrag.tokenize.template import TextTemplate
from defrag.tokenize.tokenizer import Tokenizer

# A Hugging Face name, a path, "bytes", or a transformers or tokenizers object.
TokenizerSource = StrPath | Any
Reader = Callable[[str], str | None]

_CONFIG = "tokenizer_config.json"
_ROLE_FILES = (_CONFIG, "special_tokens_map.json", "config.json")
_ROLE_FILES_MAP_LAST = (_CONFIG, "config.json", "special_tokens_map.json")


def load_tokenizer(
    source: TokenizerSource | None, options: TokenizeOptions, packed: Sequence[StoredFolder] = ()
) -> Tokenizer:
    """With `packed` folders among the inputs it is theirs, and whatever else is named must agree."""
    if source is None and not packed:
        problem = "name a --tokenizer; there is no default, since a wrong one makes useless data"
        raise DefragError(problem)
    tokenizer = _of_folders(packed, source, options) if packed else _named(source, options)
    if (template := options["text_template"]) is not None:
        if options["text_field"]:
            raise DefragError("give --text-field or --text-template, not both")
        TextTemplate(template, Spelling(tokenizer, options["allow_control_tokens"])).check()
    return tokenizer


def _of_folders(
    folders: Sequence[StoredFolder], source: TokenizerSource | None, options: TokenizeOptions
) -> Tokenizer:
    first, own = folders[0], folders[0].layout["tokenizer"]
    if own["xxh3_128"]:
        first.checked_file(TOKENIZER)
    tokenizer = stored_tokenizer(first.location, own)
    others = {f"that of {folder.path}": folder.layout["tokenizer"] for folder in folders[1:]}
    if source is not None:
        name, read = _files_of(source)
        named = Tokenizer(name, None if name == "bytes" else read("tokenizer.json") or "")
        if named.definition != tokenizer.definition:
            is_alike = named.vocabulary.digest == own["vocabulary"]
            if is_alike and agree(named.reference(), tokenizer.reference(), PROBES):
                difference = f"{name} is saved in another way"
                log.warning("the tokenizer of %s is used; %s", first.path, difference)
            else:
                others[repr(name)] = own | {"vocabulary": ""}
    if options["eos"] is not None:
        others["--eos"] = own | {"eos_id": token_id(tokenizer, options["eos"])}
    if options["bos"] is not None and options["bos"] != (own["bos_id"] is not None):
        others["--bos" if options["bos"] else "--no-bos"] = own | {"bos_id": -1}
    for name, other in others.items():
        for key, what in (("vocabulary", "tokenizer"), ("eos_id", "EOS"), ("bos_id", "BOS")):
            if other.get(key) != own.get(key):
                problem = f"{first.path} was packed with {own['name']}, and is not tokenized again"
                raise DefragError(f"{problem}; {name} means another {what}")
    if options["chat_template"]:
        config = json.dumps(own["chat"]["variables"] if own["chat"] else {})
        tokenizer.chat = _chat(tokenizer, {_CONFIG: config}.get, options)
    return tokenizer


def _named(source: TokenizerSource, options: TokenizeOptions) -> Tokenizer:
    name, read = _files_of(source)
    if (definition := read("tokenizer.json")) is None and name != "bytes":
        raise DefragError(
            f"tokenizer {name!r} has no tokenizer.json; transformers can write one: "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
        )
    tokenizer = Tokenizer(name, definition)
    tokenizer.eos_id = _eos(tokenizer, read, options)
    tokenizer.bos_id = None if options["bos"] is False else _bos(tokenizer, read, options)
    tokenizer.chat = _chat(tokenizer, read, options)
    loadable = definition and isinstance(source, str | os.PathLike)
    if tokenizer.chat and loadable and find_spec("transformers"):
        path = Path(name).expanduser()
        place = (path.parent if path.is_file() else path).absolute() if path.exists() else name
        tokenizer.chat["transformers"] = {"version": version("transformers"), "load": str(place)}
    return tokenizer


def _eos(tokenizer: Tokenizer, read: Reader, options: TokenizeOptions) -> int:
    if options["eos"] is not None:
        return token_id(tokenizer, options["eos"])
    closing = tokenizer.vocabulary.closing
    follows_template = len(closing) == 1 and options["bos"] is not False
    if not follows_template and (named := _special(tokenizer, read, "eos")) is not None:
        return named
    if len(closing) != 1:
        raise DefragError(f"tokenizer {tokenizer.name!r} names no EOS token; choose one with --eos")
    return closing[0]


def _bos(tokenizer: Tokenizer, read: Reader, options: TokenizeOptions) -> int | None:
    name, opening = tokenizer.name, tokenizer.vocabulary.opening
    if len(opening) == 1:
        return opening[0]
    if opening and not options["bos"]:
        problem = f"starts a text with several tokens, {tokenizer.spelled(opening)}"
        advice = "pass --no-bos, and spell those that you want in --text-template"
        raise DefragError(f"tokenizer {name!r} {problem}: {advice}")
    # Some, as DeepSeek's, ask for it only in their configuration.
    if not (options["bos"] or _config(name, read, _CONFIG).get("add_bos_token")):
        return None
    if (named := _special(tokenizer, read, "bos")) is None and options["bos"]:
        raise DefragError(f"--bos: tokenizer {name!r} names no BOS token")
    return named


def stored_tokenizer(folder: Place, identity: TokenizerIdentity) -> Tokenizer:
    definition = (folder / TOKENIZER).read_bytes().decode() if identity["xxh3_128"] else None
    name, chat = identity["name"], identity["chat"]
    return Tokenizer(name, definition, identity["eos_id"], identity["bos_id"], chat)


def _chat(tokenizer: Tokenizer, read: Reader, options: TokenizeOptions) -> Chat | None:
    """The templates that transformers would choose, and the special tokens that they may name."""
    config, path = _config(tokenizer.name, read, _CONFIG), options["chat_template"]
    stated = config.get("chat_template")
    templates = {"default": stated}
    if isinstance(stated, list):
        templates = {entry["name"]: entry["template"] for entry in stated}
    if path:
        templates = {"default": Path(path).read_text("utf-8-sig")}
    elif (stated or "tokenizer_class" in config) and (own := read("chat_template.jinja")):
        templates = {"default": own, "tool_use": read("additional_chat_templates/tool_use.jinja")}
    if not (template := templates.get("default") or templates.get("tool_use")):
        return None
    variables, extra = {}, config.get("extra_special_tokens")
    mapped = _config(tokenizer.name, read, "special_tokens_map.json")
    named = extra if isinstance(extra, dict) else {}
    for name, value in (*mapped.items(), *config.items(), *named.items()):
        token = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(token, str):
            variables[name] = token
    if options["eos"] is not None or "eos_token" not in variables:
        variables["eos_token"] = tokenizer.spelled([tokenizer.eos_id])
    if "bos_token" in template and "bos_token" not in config | variables:
        bos = _special(tokenizer, read, "bos")
        variables |= {} if bos is None else {"bos_token": tokenizer.spelled([bos])}
    chat: Chat = {"template": template, "variables": variables}
    if templates.get("tool_use") not in (None, template):
        chat["tool_template"] = str(templates["tool_use"])
    if "strftime_now" in template + chat.get("tool_template", ""):
        chat["date"] = _today().isoformat()
    return chat


def _today() -> date:
    if (fixed := os.environ.get("SOURCE_DATE_EPOCH", "")).isdecimal():
        return datetime.fromtimestamp(int(fixed), UTC).date()
    return date.today()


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
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    def is_passing(error: Exception) -> bool:
        unreached = isinstance(error, errors.LocalEntryNotFoundError) and status_of(error) is None
        return not constants.HF_HUB_OFFLINE and (unreached or is_network_trouble(error))

    try:
        path = try_to_load_from_cache(name, file)
        path = path or retried(lambda: hf_hub_download(name, file), name, is_passing)
    except Exception as error:  # the hub's errors share no base class across its versions
        status, is_optional = status_of(error), file != "tokenizer.json"
        if is_optional and status == 404 and isinstance(error, errors.EntryNotFoundError):
            _note_absent(name, file)
            return None
        if is_optional and constants.HF_HUB_OFFLINE:
            # It may yet exist. Only a configuration that names the EOS makes that unlikely to matter.
            if file == _CONFIG or '"eos_token"' not in (_from_hub(name, _CONFIG) or ""):
                advice = "run once with the network, or name a folder that holds its files"
                raise DefragError(f"offline, and {name} has no cached {file}: {advice}") from error
            log.warning("offline, and %s of %s is not cached: taking it for absent", file, name)
            return None
        advice = "'bytes' needs no download"
        if status in (401, 403):
            advice = "if it is gated or private, ask for access and log in with 'hf auth login'"
        raise DefragError(
            f"tokenizer {name!r} is not a local path, and its {file} could not be fetched from "
            f"Hugging Face ({f'HTTP {status}' if status else type(error).__name__}); {advice}"
        ) from error
    # For a file that it knows to be absent, the cache gives a marker.
    return Path(path).read_text("utf-8") if isinstance(path, str) else None


def _note_absent(name: str, file: str) -> None:
    """In the hub's cache. Its client does so only if the 404 names a commit, which a mirror's may not.

    Without the note, every run would ask for the file again, and fail where there is no network.
    """
    from huggingface_hub import try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, "tokenizer.json"), str):
        snapshot = Path(cached).parent
        note = snapshot.parent.with_name(".no_exist") / snapshot.name / file
        try:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
        except OSError as error:  # a read-only cache only means asking again
            log.debug("cannot note that %s has no %s (%s)", name, file, error)


def _files_of(source: TokenizerSource) -> tuple[str, Reader]:
    """Its name and files. Those of a transformers or tokenizers object are what it would save."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source), _reader(os.fspath(source))
    backend: Any = getattr(source, "backend_tokenizer", source)
    if not hasattr(backend, "to_str"):
        raise DefragError(
            "the tokenizer must be a name, a path, or a transformers or tokenizers object that "
            f"can write a tokenizer.json, not {type(source).__name__}"
        )
    template = getattr(source, "chat_template", None)
    if isinstance(template, dict):
        template = [{"name": name, "template": source} for name, source in template.items()]
    config = {**getattr(source, "special_tokens_map", {}), "chat_template": template}
    saved = json.dumps(config, default=str)
    files = {"tokenizer.json": backend.to_str(), _CONFIG: saved}
    return getattr(source, "name_or_path", "") or type(source).__name__, files.get


def _special(tokenizer: Tokenizer, read: Reader, role: str) -> int | None:
    """The id that the tokenizer's own files give this role."""
    # With one special token there is nothing for the map to say, and asking for it takes a request.
    files = _ROLE_FILES_MAP_LAST if len(tokenizer.vocabulary.special) == 1 else _ROLE_FILES
    for file in files:
        config = _config(tokenizer.name, read, file)
        if (token := config.get(f"{role}_token")) is not None:
            return token_id(tokenizer, token["content"] if isinstance(token, dict) else token)
        if (number := config.get(f"{role}_token_id")) is not None:
            return token_id(tokenizer, number[0] if isinstance(number, list) else number)
    return None


def _config(name: str, read: Reader, file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(read(file) or "{}"))
    except json.JSONDecodeError as error:
        raise DefragError(f"tokenizer {name!r}: {file} is not valid JSON ({error})") from error


def token_id(tokenizer: Tokenizer, token: str | int) -> int:
    """A token's spelling, or its id as a number or in digits."""
    number: object = token
    if isinstance(token, str):
        number = int(token) if token.isdecimal() else tokenizer.vocabulary.ids.get(token)
    if not isinstance(number, int) or not 0 <= number < tokenizer.vocab_size:
        raise DefragError(f"{token!r} is not a token of tokenizer {tokenizer.name!r}")
    return number
