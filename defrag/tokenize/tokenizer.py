"""This module loads the tokenizer that a run uses, and encodes texts with it.

`load_tokenizer` finds a tokenizer by its name, path or object, or takes that of a packed folder. It
settles the EOS, the BOS and the chat template from the tokenizer's files and the options. The
resulting `Tokenizer` turns texts into one flat array of ids, with the fast back end where it can.
"""

import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import xxhash

from defrag.folder.manifest import TOKENIZER, ChatIdentity, TokenizerIdentity
from defrag.folder.reader import StoredFolder
from defrag.options import StrPath, TokenizeOptions
from defrag.read.sources import ReadContext
from defrag.settings import Settings
from defrag.support.arrays import Array, lengths_to_offsets
from defrag.support.errors import DefragError, log
from defrag.support.stores import (
    Location,
    call_with_retries,
    find_http_status,
    is_transient_network_error,
)
from defrag.tokenize import backends
from defrag.tokenize.backends import PROBE_TEXTS, Backend, EncodedTexts, Texts, Vocabulary
from defrag.tokenize.fast import FastBackend, load_fast_backend

T = TypeVar("T")

#: A Hugging Face name, a path, "bytes", or a transformers or tokenizers object.
TokenizerSource = StrPath | Any
#: Returns the text of the tokenizer's file with a given name, or None if it has no such file.
ReadFile = Callable[[str], str | None]

_DEFINITION_FILE = "tokenizer.json"
_CONFIG_FILE = "tokenizer_config.json"
_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_MODEL_CONFIG_FILE = "config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_UNCACHED_ADVICE = (
    "Run once with network access, or name a folder that holds the tokenizer's files."
)

# In each call, the fast back end is checked on the start of the first text and of every so many
# after it. Checking more would catch a mistake sooner, but the reference is far slower.
_CHECK_EVERY_TEXTS = 2048
_CHECK_BYTES = 4000
# The libraries need up to some hundred bytes a token while they work, so they are given batches of
# texts of this size, and a longer text in pieces of this size.
_BATCH_BYTES = 1 << 20
_PIECE_BYTES = 1 << 19
# Less text than this does not repay loading and checking the fast back end.
_MIN_CHARACTERS_FOR_FAST = 1 << 16


class _UncachedFile(DefragError):
    """An offline run needs a file of a tokenizer on the Hub, and cannot tell whether it exists."""


class BackendMismatch(Exception):
    """The fast back end gave other ids than `tokenizers`, so none of its work can be trusted."""


@dataclass(eq=False, repr=False)
class Tokenizer:
    """A tokenizer with its special ids settled. Several threads may use it at once."""

    name: str
    #: The text of the tokenizer.json, or None for the built-in tokenizer `bytes`.
    definition: str | None
    eos_id: int = 0
    #: None if documents get no BOS.
    bos_id: int | None = None
    #: The chat template and its variables, if there is one.
    chat: ChatIdentity | None = None
    #: Offline, the uncached files that might change how conversations are written.
    uncached_chat_files: tuple[str, ...] = ()
    #: False once the fast back end has been caught in a mistake, or for an independent audit.
    trusts_fast: bool = True
    #: An audit has this share of the texts encoded by `tokenizers` too, beyond the usual check.
    audited_share: float = 0.0
    #: The notices about records that the user has been warned of.
    logged_notices: set[str] = field(default_factory=set, init=False)
    _cache: dict[str, Any] = field(default_factory=dict, init=False)
    _locks: dict[str, threading.Lock] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the settings only. Another process builds its own back ends."""
        special_ids = (self.eos_id, self.bos_id)
        chat = (self.chat, self.uncached_chat_files)
        return Tokenizer, (self.name, self.definition, *special_ids, *chat)

    @property
    def vocabulary(self) -> Vocabulary:
        if self.definition is None:
            return self._build_once("vocabulary", Vocabulary.for_bytes)
        try:
            return self._build_once("vocabulary", partial(Vocabulary.parse, self.definition))
        except (ValueError, KeyError, TypeError) as error:
            raise DefragError(
                f"The tokenizer {self.name!r} is not a tokenizer.json file that defrag can read "
                f"({error})."
            ) from error

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which token ids are stored: 16 bits if they all fit, and otherwise 32."""
        return np.dtype(np.uint16 if self.vocab_size <= 1 << 16 else np.uint32)

    def identity(self) -> TokenizerIdentity:
        """Return what a folder's manifest records about this tokenizer."""
        checksum = None
        if self.definition is not None:
            checksum = xxhash.xxh3_128_hexdigest(self.definition.encode())
        return {
            "name": self.name,
            "xxh3_128": checksum,
            "vocabulary": self.vocabulary.digest,
            "vocab_size": self.vocab_size,
            "eos_id": self.eos_id,
            "bos_id": self.bos_id,
            "chat": self._describe_chat(),
        }

    def _describe_chat(self) -> ChatIdentity | None:
        """Return the chat settings, with a local tokenizer's folder spelled as the user typed it.

        Workers load that folder by its absolute path, which a manifest must not reveal.
        """
        if not self.chat or "transformers" not in self.chat:
            return self.chat
        loading = self.chat["transformers"]
        if not os.path.isabs(loading["load"]) or os.path.isabs(self.name):
            return self.chat
        is_file = Path(self.name).expanduser().is_file()
        folder = os.path.dirname(self.name) if is_file else self.name
        if not folder.startswith("~"):
            folder = os.path.join(os.curdir, folder)  # so that it is never taken for a Hub name
        return self.chat | {"transformers": loading | {"load": folder}}

    def make_read_context(self, settings: Settings, output: Location | None = None) -> ReadContext:
        """Return what the read step must know: the settings, and some facts about this tokenizer."""
        return ReadContext(settings, self.eos_id, self.dtype.name, output, tokenizer_name=self.name)

    def decode(self, ids: Iterable[int]) -> str:
        """Decode token ids to text, in which special tokens are spelled out."""
        vocabulary = self.vocabulary
        special = {token_id: token.encode() for token, token_id in vocabulary.special.items()}
        pieces = (special.get(token_id) or vocabulary.pieces[token_id] for token_id in ids)
        return b"".join(pieces).decode(errors="replace")

    def encode(self, texts: list[str] | Texts, *, special_as_text: bool = True) -> EncodedTexts:
        """Return the texts' ids end to end and their offsets, without adding a BOS or an EOS.

        With `special_as_text`, a special token that a text spells is encoded as ordinary text.
        This raises BackendMismatch if the fast back end gets a sample of the texts wrong.
        """
        if isinstance(texts, list):
            texts = Texts.from_strings(texts)
        if self.definition is None:
            return EncodedTexts(texts.data, texts.offsets)

        reference = self.reference_backend(special_as_text=special_as_text)
        fast = self.fast_backend(special_as_text=special_as_text)
        if fast is not None:
            sampled_rows = range(0, len(texts), _CHECK_EVERY_TEXTS)
            sample = [texts.to_string(row, _CHECK_BYTES) for row in sampled_rows]
            if not fast.agrees_with_reference(sample):
                raise BackendMismatch

        def encode_batch(batch: Texts) -> EncodedTexts:
            ids, offsets = reference(batch.to_strings()) if fast is None else fast.encode(batch)
            return EncodedTexts(ids.astype(self.dtype, copy=False), offsets)

        id_arrays: list[Array] = [np.zeros(0, self.dtype)]
        length_arrays: list[Array] = [np.zeros(0, np.int64)]
        for batch in texts.split_into_batches(_BATCH_BYTES):
            if len(batch) == 1:  # A long text is always a batch by itself.
                pieces = list(backends.encode_in_pieces(encode_batch, batch.data, _PIECE_BYTES))
                id_arrays.extend(pieces)
                length_arrays.append(np.array([sum(map(len, pieces))], np.int64))
            else:
                ids, offsets = encode_batch(batch)
                id_arrays.append(ids)
                length_arrays.append(np.diff(offsets))
        offsets = lengths_to_offsets(np.concatenate(length_arrays))
        encoded = EncodedTexts(np.concatenate(id_arrays), offsets)
        if fast is not None and self.audited_share:
            _check_sample(texts, encoded, reference, self.audited_share)
        return encoded

    def with_control_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """Return a tokenizer that finds these special tokens in a text, and keeps others as text."""
        return self.with_special_flag(tokens, is_special=False)

    def with_special_flag(self, tokens: Sequence[str], *, is_special: bool) -> "Tokenizer":
        """Return a copy in which these added tokens are special, or are not.

        A special token that a text spells can stay text. Any other added token is always found.
        """

        def define() -> str:
            spec = json.loads(self.definition or "")
            for token in spec["added_tokens"]:
                if token["content"] in tokens:
                    token["special"] = is_special
            return json.dumps(spec)

        return self._get_variant(f"special {is_special} {sorted(tokens)}", define)

    def check_chat_files_are_known(self, *, has_tools: bool) -> None:
        """Raise if a file that may define the chat template could not be looked for."""
        for file_name in self.uncached_chat_files:
            if has_tools or file_name != _TOOL_TEMPLATE_FILE:
                raise DefragError(
                    f"This run is offline, and the tokenizer {self.name} has no cached "
                    f"{file_name}, which may define its chat template. {_UNCACHED_ADVICE} You can "
                    "also give the template with --chat-template."
                )

    def reference_backend(self, *, special_as_text: bool = True) -> Backend:
        """Return the back end whose ids are right by definition."""
        if self.definition is None:
            return backends.encode_as_bytes
        load = partial(
            backends.load_reference_backend, self.definition, special_as_text=special_as_text
        )
        try:
            return self._build_once(f"reference {special_as_text}", load)
        except Exception as error:  # `tokenizers` raises the bare class.
            raise DefragError(f"The tokenizer {self.name!r} cannot be loaded ({error}).") from error

    def fast_backend(self, *, special_as_text: bool) -> FastBackend | None:
        """Return the fast back end, or None if it is not trusted, not needed or not applicable."""
        if self.definition is None or not self.trusts_fast or backends.reference_is_fast():
            return None
        reference = self.reference_backend(special_as_text=special_as_text)
        added_tokens = list(self.vocabulary.added)
        load = partial(
            load_fast_backend,
            self.definition,
            reference,
            added_tokens,
            special_as_text=special_as_text,
        )
        return self._build_once(f"fast {special_as_text}", load)

    def chat_backend(self) -> Backend:
        """Return the back end that gives a rendered conversation the ids of apply_chat_template.

        It encodes special tokens as such. transformers rebuilds some tokenizers in its own way, so
        the tokenizer is taken from transformers where that is installed.
        """
        tokenizer = self
        if self.chat and "transformers" in self.chat:
            name_or_path = os.path.expanduser(self.chat["transformers"]["load"])

            def rebuild() -> str | None:
                return backends.rebuild_with_transformers(name_or_path) or self.definition

            tokenizer = self._get_variant("chat", rebuild)
        return tokenizer.example_backend(special_as_text=False)

    def example_backend(self, *, special_as_text: bool) -> Backend:
        """Return a back end for fine-tuning examples, which are encoded in calls of many sizes."""

        def encode(texts: list[str]) -> EncodedTexts:
            if sum(map(len, texts)) < _MIN_CHARACTERS_FOR_FAST:
                return self.reference_backend(special_as_text=special_as_text)(texts)
            return self.encode(texts, special_as_text=special_as_text)

        return encode

    def _get_variant(self, key: str, define: Callable[[], str | None]) -> "Tokenizer":
        """Return the cached tokenizer of another definition. It trusts the back ends as this one does."""
        variant = self._build_once(
            key, lambda: Tokenizer(self.name, define(), self.eos_id, self.bos_id)
        )
        variant.trusts_fast = self.trusts_fast
        variant.audited_share = self.audited_share
        return variant

    def _build_once(self, key: str, build: Callable[[], T]) -> T:
        """Return the cached result of `build`, which is slow and which threads ask for together."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._cache:
                self._cache[key] = build()
        return cast(T, self._cache[key])


def _check_sample(texts: Texts, encoded: EncodedTexts, reference: Backend, share: float) -> None:
    """Raise BackendMismatch unless a random `share` of the texts have the reference's ids."""
    is_drawn = np.random.default_rng(len(texts.data)).random(len(texts)) < share
    for row in np.flatnonzero(is_drawn & (texts.lengths <= _BATCH_BYTES)).tolist():
        ids = encoded.ids[encoded.offsets[row] : encoded.offsets[row + 1]]
        if not np.array_equal(ids, reference([texts.to_string(row)]).ids):
            raise BackendMismatch


def load_tokenizer(
    source: TokenizerSource | None, options: TokenizeOptions, packed: Sequence[StoredFolder] = ()
) -> Tokenizer:
    """Return the tokenizer for a run, and check --text-template against it.

    `packed` lists the packed folders among the inputs. If there are any, their tokenizer is used,
    and `source` and the options must agree with it.
    """
    if packed:
        tokenizer = _load_from_packed_folders(packed, source, options)
    elif source is not None:
        tokenizer = _load_from_source(source, options)
    else:
        raise DefragError(
            "You must name a --tokenizer: the Hugging Face name or the path of your model's "
            "tokenizer. There is no default, because data from the wrong tokenizer is useless."
        )

    check_options_fit_tokenizer(tokenizer, options)
    return tokenizer


def check_options_fit_tokenizer(tokenizer: Tokenizer, options: TokenizeOptions) -> None:
    """Raise unless the tokenizer can serve --control-token and --text-template."""
    _check_control_tokens(tokenizer, options)
    if options["text_template"] is not None:
        if options["text_field"]:
            raise DefragError("Give either --text-field or --text-template, not both.")
        # These modules import this one.
        from defrag.tokenize.documents import ControlTokenPolicy
        from defrag.tokenize.template import TextTemplate

        policy = ControlTokenPolicy(tokenizer, options["allow_control_tokens"])
        TextTemplate(options["text_template"], policy).check()


def _check_control_tokens(tokenizer: Tokenizer, options: TokenizeOptions) -> None:
    """Raise unless each value of --control-token is a token that a text can spell."""
    if options["control_token"] and options["allow_control_tokens"]:
        raise DefragError("Give either --control-token or --allow-control-tokens, not both.")
    for token in options["control_token"]:
        if token not in tokenizer.vocabulary.added:
            raise DefragError(
                f"--control-token: The value {token!r} is not a special token that the tokenizer "
                f"{tokenizer.name} can find in a text. Check its spelling."
            )


def load_stored_tokenizer(folder: Location, identity: TokenizerIdentity) -> Tokenizer:
    """Return the tokenizer that a folder stores, given what its manifest records about it."""
    definition = None
    if identity["xxh3_128"]:
        definition = (folder / TOKENIZER).read_bytes().decode()
    return Tokenizer(
        identity["name"], definition, identity["eos_id"], identity["bos_id"], identity["chat"]
    )


def find_token_id(tokenizer: Tokenizer, token: str | int) -> int:
    """Return the id of a token that is given by its spelling, or by its id as a number or digits."""
    token_id: object = token
    if isinstance(token, str):
        token_id = int(token) if token.isdecimal() else tokenizer.vocabulary.ids.get(token)
    if not isinstance(token_id, int) or not 0 <= token_id < tokenizer.vocab_size:
        raise DefragError(
            f"The value {token!r} is not a token of the tokenizer {tokenizer.name!r}."
        )
    return token_id


def _load_from_source(source: TokenizerSource, options: TokenizeOptions) -> Tokenizer:
    """Load a tokenizer by its name, path or object, and settle its EOS, BOS and chat template."""
    files = open_tokenizer_files(source)
    definition = files.read(_DEFINITION_FILE)
    if definition is None and files.name != "bytes":
        raise DefragError(
            f"The tokenizer {files.name!r} has no tokenizer.json. You can write one with "
            "transformers, by calling AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
        )
    tokenizer = Tokenizer(files.name, definition)
    tokenizer.eos_id = _choose_eos(tokenizer, files, options)
    tokenizer.bos_id = _choose_bos(tokenizer, files, options)
    tokenizer.chat = _load_chat_template(tokenizer, files, options)

    is_name_or_path = isinstance(source, str | os.PathLike)
    if tokenizer.chat and definition and is_name_or_path and find_spec("transformers"):
        path = Path(files.name).expanduser()
        name_or_path = str(_get_folder(path).absolute()) if path.exists() else files.name
        tokenizer.chat["transformers"] = {"version": version("transformers"), "load": name_or_path}
    return tokenizer


def _load_from_packed_folders(
    folders: Sequence[StoredFolder], source: TokenizerSource | None, options: TokenizeOptions
) -> Tokenizer:
    """Load one folder's tokenizer. The other folders, `source` and the options must agree."""
    # Conversations that are added must get the chat template of those that are there.
    first = next((folder for folder in folders if folder.layout["has_targets"]), folders[0])
    identity = first.layout["tokenizer"]
    if identity["xxh3_128"]:
        first.get_checked_path(TOKENIZER)
    tokenizer = load_stored_tokenizer(first.location, identity)

    # For each folder or option that disagrees, by its name in the error: what it wants different.
    conflicts: dict[str, str] = {}
    for folder in folders:
        for key, part in (("vocabulary", "tokenizer"), ("eos_id", "EOS"), ("bos_id", "BOS")):
            if folder.layout["tokenizer"].get(key) != identity.get(key):
                conflicts.setdefault(f"the input {folder.path}", part)
    if source is not None:
        files = open_tokenizer_files(source)
        if not _is_same_tokenizer(files, tokenizer, first):
            conflicts[f"--tokenizer {files.name!r}"] = "tokenizer"
    if options["eos"] is not None and find_token_id(tokenizer, options["eos"]) != tokenizer.eos_id:
        conflicts["--eos"] = "EOS"
    has_bos = tokenizer.bos_id is not None
    if options["bos"] is not None and options["bos"] != has_bos:
        conflicts["--bos" if options["bos"] else "--no-bos"] = "BOS"
    if conflicts:
        name, part = next(iter(conflicts.items()))
        raise DefragError(
            f"{first.path} was packed with the tokenizer {tokenizer.name} and is not tokenized "
            f"again, but {name} means another {part}. Leave that out, or pack the original text "
            "again."
        )

    if options["chat_template"]:
        # The folder has no configuration file, but it recorded the tokens that one would name.
        variables = identity["chat"]["variables"] if identity["chat"] else {}
        files = TokenizerFiles(tokenizer.name, {_CONFIG_FILE: json.dumps(variables)}.get)
        tokenizer.chat = _load_chat_template(tokenizer, files, options)
    return tokenizer


def _is_same_tokenizer(files: "TokenizerFiles", stored: Tokenizer, folder: StoredFolder) -> bool:
    """Return whether these files hold the tokenizer that `folder` stores, however it was saved."""
    definition = None
    if files.name != "bytes":
        definition = files.read(_DEFINITION_FILE) or ""
    if definition == stored.definition:
        return True
    named = Tokenizer(files.name, definition)
    if named.vocabulary.digest != folder.layout["tokenizer"]["vocabulary"]:
        return False
    if not named.reference_backend()(PROBE_TEXTS).equals(stored.reference_backend()(PROBE_TEXTS)):
        return False
    log.warning(
        "The tokenizer that is stored in %s is used. The tokenizer %s has the same vocabulary, "
        "but its definition is not identical.",
        folder.path,
        files.name,
    )
    return True


def _choose_eos(tokenizer: Tokenizer, files: "TokenizerFiles", options: TokenizeOptions) -> int:
    """Return the id that ends each document.

    --eos decides first. Then comes the one token with which the tokenizer itself ends a text, and
    then the EOS that its configuration names. Under --no-bos those two change places.
    """
    if options["eos"] is not None:
        return find_token_id(tokenizer, options["eos"])
    closing_ids = tokenizer.vocabulary.closing_ids
    if len(closing_ids) == 1 and options["bos"] is not False:
        return closing_ids[0]
    configured_id = _find_configured_token(tokenizer, files, "eos")
    if configured_id is not None:
        return configured_id
    if len(closing_ids) == 1:
        return closing_ids[0]
    raise DefragError(
        f"The tokenizer {tokenizer.name!r} names no EOS (end-of-sequence) token. Choose one with "
        "--eos."
    )


def _choose_bos(
    tokenizer: Tokenizer, files: "TokenizerFiles", options: TokenizeOptions
) -> int | None:
    """Return the id that starts each document, or None if neither the model nor --bos wants one."""
    if options["bos"] is False:
        return None
    opening_ids = tokenizer.vocabulary.opening_ids
    if len(opening_ids) == 1:
        return opening_ids[0]
    if opening_ids and not options["bos"]:
        raise DefragError(
            f"The tokenizer {tokenizer.name!r} starts a text with several tokens "
            f"({tokenizer.decode(opening_ids)}), but a document can have only one BOS. Pass "
            "--no-bos, and write the tokens that you want into --text-template."
        )

    # Some tokenizers, such as DeepSeek's, ask for a BOS only in their configuration.
    if not options["bos"] and not files.read_json(_CONFIG_FILE).get("add_bos_token"):
        return None
    bos_id = _find_configured_token(tokenizer, files, "bos")
    if bos_id is None and options["bos"]:
        raise DefragError(
            f"--bos: The tokenizer {tokenizer.name!r} names no BOS (beginning-of-sequence) token. "
            "Leave --bos out."
        )
    return bos_id


def _find_configured_token(tokenizer: Tokenizer, files: "TokenizerFiles", role: str) -> int | None:
    """Return the id that the tokenizer's configuration files name for a role, "eos" or "bos"."""
    file_names = [_CONFIG_FILE, _SPECIAL_TOKENS_FILE, _MODEL_CONFIG_FILE]
    if len(tokenizer.vocabulary.special) == 1:
        # The map of special tokens then has nothing to add, and asking for it takes a request.
        file_names = [_CONFIG_FILE, _MODEL_CONFIG_FILE, _SPECIAL_TOKENS_FILE]
    for file_name in file_names:
        config = files.read_json(file_name)
        token = config.get(f"{role}_token")
        if token is not None:
            return find_token_id(tokenizer, token["content"] if isinstance(token, dict) else token)
        token_id = config.get(f"{role}_token_id")
        if token_id is not None:
            return find_token_id(tokenizer, token_id[0] if isinstance(token_id, list) else token_id)
    return None


def _load_chat_template(
    tokenizer: Tokenizer, files: "TokenizerFiles", options: TokenizeOptions
) -> ChatIdentity | None:
    """Return the chat template that transformers would choose, with all that rendering it needs.

    Plain text needs no template, so an uncached file is only noted on the `tokenizer` here.
    """
    uncached = []

    def read_if_cached(file_name: str) -> str | None:
        try:
            return files.read(file_name)
        except _UncachedFile:
            uncached.append(file_name)
            return None

    chat = _read_chat_template(tokenizer, TokenizerFiles(files.name, read_if_cached), options)
    # The JSON files can only supply tokens that the template names and that are still unknown.
    named_tokens = re.findall(r"\b[a-z]+_token\b", chat["template"]) if chat else []
    lacks_token = chat is not None and not set(named_tokens) <= chat["variables"].keys()
    tokenizer.uncached_chat_files = tuple(
        name
        for name in uncached
        if lacks_token or name in (_CONFIG_FILE, _TEMPLATE_FILE, _TOOL_TEMPLATE_FILE)
    )
    return chat


def _read_chat_template(
    tokenizer: Tokenizer, files: "TokenizerFiles", options: TokenizeOptions
) -> ChatIdentity | None:
    config = files.read_json(_CONFIG_FILE)
    templates = _find_chat_templates(files, config, options["chat_template"])
    template = templates.get("default") or templates.get("tool_use")
    if not template:
        return None

    variables = _collect_named_tokens(files, config)
    if options["eos"] is not None or "eos_token" not in variables:
        variables["eos_token"] = tokenizer.decode([tokenizer.eos_id])
    if "bos_token" in template and "bos_token" not in config and "bos_token" not in variables:
        bos_id = _find_configured_token(tokenizer, files, "bos")
        if bos_id is not None:
            variables["bos_token"] = tokenizer.decode([bos_id])

    chat: ChatIdentity = {"template": template, "variables": variables}
    tool_template = templates.get("tool_use")
    if tool_template is not None and tool_template != template:
        chat["tool_template"] = str(tool_template)
    if "strftime_now" in template + chat.get("tool_template", ""):
        chat["date"] = _get_today().isoformat()
    return chat


def _find_chat_templates(
    files: "TokenizerFiles", config: dict[str, Any], chosen_path: StrPath | None
) -> dict[str, str | None]:
    """Return the chat templates by name, from --chat-template, .jinja files or the configuration."""
    if chosen_path:
        return {"default": Path(chosen_path).read_text("utf-8-sig")}
    configured = config.get("chat_template")
    if configured or "tokenizer_class" in config:
        template = files.read(_TEMPLATE_FILE)
        if template:
            tool_template = files.read(_TOOL_TEMPLATE_FILE)
            return {"default": template, "tool_use": tool_template}
    if isinstance(configured, list):
        return {entry["name"]: entry["template"] for entry in configured}
    return {"default": configured}


def _collect_named_tokens(files: "TokenizerFiles", config: dict[str, Any]) -> dict[str, str]:
    """Return the spellings of the tokens that a chat template may use by name, as "bos_token"."""
    sources = [files.read_json(_SPECIAL_TOKENS_FILE), config]
    if isinstance(config.get("extra_special_tokens"), dict):
        sources.append(config["extra_special_tokens"])
    tokens = {}
    for source in sources:
        for name, value in source.items():
            token = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(token, str):
                tokens[name] = token
    return tokens


def _get_today() -> date:
    """Return today's date, or the one that SOURCE_DATE_EPOCH fixes for a reproducible run."""
    timestamp = os.environ.get("SOURCE_DATE_EPOCH", "")
    if timestamp.isdecimal():
        return datetime.fromtimestamp(int(timestamp), UTC).date()
    return date.today()


@dataclass(frozen=True)
class TokenizerFiles:
    """The files of one tokenizer, whether they are on disk, on the Hub or made up in memory."""

    #: The tokenizer's name in messages and in the manifest.
    name: str
    read: ReadFile

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the object in a JSON file, which is empty if the tokenizer has no such file."""
        try:
            return dict(json.loads(self.read(file_name) or "{}"))
        except json.JSONDecodeError as error:
            raise DefragError(
                f"The file {file_name} of the tokenizer {self.name!r} is not valid JSON ({error})."
            ) from error


def open_tokenizer_files(source: TokenizerSource) -> TokenizerFiles:
    """Return the files of a tokenizer that is given as "bytes", a path, a Hub name or an object."""
    if not isinstance(source, str | os.PathLike):
        return _make_files_for_object(source)
    name = os.fspath(source)
    if name == "bytes":
        config = '{"eos_token_id": 256, "bos_token_id": 257}'
        return TokenizerFiles(name, {_MODEL_CONFIG_FILE: config}.get)
    path = Path(name).expanduser()
    if path.exists():
        return TokenizerFiles(name, partial(_read_local_file, path))
    if path.is_absolute() or name.startswith(".") or name.endswith(".json"):
        raise DefragError(
            f"The tokenizer {name!r} cannot be loaded, because there is no such file or folder. "
            "Check the path."
        )
    return TokenizerFiles(name, partial(_read_hub_file, name))


def _make_files_for_object(source: Any) -> TokenizerFiles:
    """Return, in memory, the files that a transformers or tokenizers object would save."""
    backend = getattr(source, "backend_tokenizer", source)
    if not hasattr(backend, "to_str"):
        raise DefragError(
            "The tokenizer must be a name, a path, or a transformers or tokenizers object that "
            f"can write a tokenizer.json, not {type(source).__name__}."
        )
    chat_template = getattr(source, "chat_template", None)
    if isinstance(chat_template, dict):
        chat_template = [{"name": name, "template": text} for name, text in chat_template.items()]
    config = {**getattr(source, "special_tokens_map", {}), "chat_template": chat_template}
    files = {_DEFINITION_FILE: backend.to_str(), _CONFIG_FILE: json.dumps(config, default=str)}
    name = getattr(source, "name_or_path", "") or type(source).__name__
    return TokenizerFiles(name, files.get)


def _get_folder(path: Path) -> Path:
    """Return the folder of a local tokenizer, which the user may name by its definition file."""
    return path.parent if path.is_file() else path


def _read_local_file(path: Path, file_name: str) -> str | None:
    """Read a file of the tokenizer at `path`, which is a folder or a tokenizer.json of any name."""
    if path.is_file() and file_name == _DEFINITION_FILE:
        return path.read_text("utf-8", errors="replace")
    file = _get_folder(path) / file_name
    return file.read_text("utf-8") if file.is_file() else None


def _read_hub_file(name: str, file_name: str) -> str | None:
    """Read a file of a tokenizer on the Hugging Face Hub, or return None if it has no such file.

    A cached copy is used as it is, so that a rerun needs no network and gives the same ids.
    """
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    def is_worth_retrying(error: Exception) -> bool:
        if constants.HF_HUB_OFFLINE:
            return False
        if isinstance(error, errors.LocalEntryNotFoundError) and find_http_status(error) is None:
            return True  # The Hub was not reached.
        return is_transient_network_error(error)

    try:
        path = try_to_load_from_cache(name, file_name)
        if not path:
            path = call_with_retries(
                lambda: hf_hub_download(name, file_name), name, is_worth_retrying
            )
    except Exception as error:  # The Hub's errors share no base class across its versions.
        is_optional = file_name != _DEFINITION_FILE
        is_absent = find_http_status(error) == 404 and isinstance(error, errors.EntryNotFoundError)
        if is_optional and is_absent:
            _cache_absence(name, file_name)
            return None
        if is_optional and constants.HF_HUB_OFFLINE:
            problem = f"This run is offline, and the tokenizer {name} has no cached {file_name}."
            raise _UncachedFile(f"{problem} {_UNCACHED_ADVICE}") from error
        raise _explain_failed_download(name, file_name, error) from error
    # For a file that it knows to be absent, the cache gives a marker object in place of a path.
    return Path(path).read_text("utf-8") if isinstance(path, str) else None


def _explain_failed_download(name: str, file_name: str, error: Exception) -> DefragError:
    status = find_http_status(error)
    cause = f"HTTP {status}" if status else type(error).__name__
    advice = "Check the name and your connection. The built-in tokenizer 'bytes' needs no download."
    if status in (401, 403):
        advice = "If it is gated or private, ask for access and log in with 'hf auth login'."
    return DefragError(
        f"The tokenizer {name!r} is not a local path, and its {file_name} could not be fetched "
        f"from Hugging Face ({cause}). {advice}"
    )


def _cache_absence(name: str, file_name: str) -> None:
    """Note in the Hub's local cache that a tokenizer has no file of this name.

    The Hub's client does so only if the 404 names a commit, which a mirror's may not. Without the
    note, every run would ask for the file again, and fail where there is no network.
    """
    from huggingface_hub import try_to_load_from_cache

    cached_definition = try_to_load_from_cache(name, _DEFINITION_FILE)
    if not isinstance(cached_definition, str):
        return
    snapshot = Path(cached_definition).parent
    note = snapshot.parent.with_name(".no_exist") / snapshot.name / file_name
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    except OSError as error:  # A read-only cache only means asking again.
        log.debug(
            "The cache cannot record that the tokenizer %s has no %s (%s).", name, file_name, error
        )
