"""Checks a file of token ids against what the side files of its writer say about it.

Token ids look alike whichever tokenizer made them, so a wrong one would otherwise go unnoticed.
"""

import os
import re

from defrag.read.files import InputFile
from defrag.read.json_files import parse_json
from defrag.read.sources import ReadContext
from defrag.support.errors import DefragError

# Tokenizing scripts note the tokenizer under one of these keys of a JSON file beside the tokens.
_TOKENIZER_KEYS = ("tokenizer", "tokenizer_name", "tokenizer_name_or_path", "tokenizer_path")
# Only so much of a side file is read.
_MAX_METADATA_BYTES = 1 << 20
_MAX_LOSS_MASK_BYTES = 16 << 20


def check_token_side_files(file: InputFile, reading: ReadContext) -> None:
    """Raise an error if a side file names another tokenizer, or masks some tokens from the loss.

    A user who passes --format vouches for the ids, since one tokenizer can have several names.
    """
    if reading.options["format"] or reading.follows_earlier_rules:
        return
    format_name = (
        "megatron" if os.path.exists(os.path.splitext(file.name)[0] + ".idx") else "tokens"
    )
    for side_name, stated_name in _list_stated_tokenizers(file):
        if reading.tokenizer_name and _simplify(stated_name) != _simplify(reading.tokenizer_name):
            raise DefragError(
                f"{side_name} says that {file.name} was written with the tokenizer {stated_name}, "
                f"and not with {reading.tokenizer_name}. Pass that one as --tokenizer. If both give "
                f"the same ids, pass --format {format_name} to read the file as it is."
            )
    loss_mask_name = f"{file.name}.loss"
    if b"\0" in _read_start(loss_mask_name, _MAX_LOSS_MASK_BYTES):
        raise DefragError(
            f"{loss_mask_name} masks some tokens from the loss, and defrag does not read that mask. "
            "Pack the original texts, or pass --format tokens to train on all tokens."
        )


def _list_stated_tokenizers(file: InputFile) -> list[tuple[str, str]]:
    """Return the name of each side file that states a tokenizer, with that tokenizer's name."""
    stated = []
    datatrove_name = f"{file.name}.metadata"  # its first line is "tokenizer|bytes of a token"
    first_line = _read_start(datatrove_name, _MAX_METADATA_BYTES).partition(b"\n")[0]
    tokenizer = first_line.decode(errors="replace").partition("|")[0].strip()
    if tokenizer and not tokenizer.startswith("Unknown Tokenizer"):
        stated.append((datatrove_name, tokenizer))

    stem = os.path.splitext(file.name)[0]
    folder = os.path.dirname(file.name)
    json_names = [f"{file.name}.json", f"{stem}.json", f"{stem}.meta.json"]
    json_names += [os.path.join(folder, name) for name in ("meta.json", "metadata.json")]
    for json_name in filter(os.path.isfile, json_names):
        metadata = parse_json(_read_start(json_name, _MAX_METADATA_BYTES))
        if isinstance(metadata, dict):
            names = [metadata.get(key) for key in _TOKENIZER_KEYS]
            stated += [(json_name, name) for name in names if name and isinstance(name, str)]
    return stated


def _simplify(tokenizer_name: str) -> str:
    """Return what is common to "gpt2", "openai-community/gpt2" and "models/GPT2/tokenizer.json"."""
    name = re.sub(r"(/tokenizer)?\.json$|/+$", "", tokenizer_name.lower())
    return name.rpartition("/")[2]


def _read_start(name: str, size: int) -> bytes:
    """Return the first bytes of a local side file, or none if there is no such file."""
    if not os.path.isfile(name):
        return b""
    with InputFile.local(name).open_raw() as raw:
        return raw.read(size)
