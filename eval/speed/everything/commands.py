"""This module lists the benchmark's cases for the command line. Their times include starting Python."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from eval.common import DEFAULT_TOKENIZER
from eval.speed import peers
from eval.speed.everything.inputs import CHAT_TOKENIZER, CHUNK_SIZE, Case, Inputs, Timed
from eval.speed.timing import measure, save_definition

#: Returns arguments. It is called only if its case is run, so that only then are its inputs made.
Arguments = Callable[[], Sequence[object]]

_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: In a command's arguments, this stands for a new path in a scratch folder.
_OUTPUT = object()
_CODE_FLAGS = [
    *("--eos", "<|endoftext|>", "--keep-together", "root", "--repo-format", "starcoder2"),
    *("--fim", 0.5, "--fim-tokens", "<jupyter_start>,<jupyter_text>,<jupyter_code>"),
]
_TEXT_EXPORTS = {
    "megatron": [],
    "megatron --attention group": [],
    "minillm": [],
    "parquet": [],
    "nanotron": [],
    "bin": [],
    "masked": ["--mask-token", 50256],
}
_CHAT_EXPORTS = {
    "megatron-bridge": [],
    "longalign": ["--longalign-length", CHUNK_SIZE],
    "sorted": [],
}


def list_command_cases(inputs: Inputs) -> Iterator[Case]:
    """Yield the cases of all commands but `trial`, which runs for as long as it is told to."""
    plain = _pack("`pack`", lambda: [inputs.jsonl])
    fastest = _fastest_random(inputs, lambda: inputs.jsonl)
    yield Case(plain, fastest)
    for strategy in ("random", "best-fit", "pad", "path"):
        yield Case(_pack_with(inputs, "--strategy", strategy), fastest)
    yield from _list_input_cases(inputs)
    yield from _list_retriever_cases(inputs)
    yield from _list_selection_cases(inputs, plain)
    yield from _list_folder_cases(inputs, plain)


def _list_input_cases(inputs: Inputs) -> Iterator[Case]:
    """Yield the cases for each form of input, and each kind of tokenizer."""
    for name, form in (("zstd", "zstd"), ("Parquet", "parquet"), ("a source tree", "tree")):

        def get_path(form: str = form) -> Path:
            return Path(getattr(inputs, form))

        ours = _pack(f"`pack` from {name}", lambda get_path=get_path: [get_path()])
        yield Case(ours, _fastest_random(inputs, get_path))

    code = _pack("`pack --repo-format --fim`", lambda: [inputs.tree, *_CODE_FLAGS], CHAT_TOKENIZER)
    # gigatoken by itself refuses that tokenizer, so the peer has GPT-2's, which is of the same size.
    yield Case(code, _fastest_random(inputs, lambda: inputs.tree))

    part = inputs.shrink(16)
    chat = _pack("`pack` of conversations (1/16)", lambda: [part.conversations], CHAT_TOKENIZER)
    templates = _peer(
        "`apply_chat_template`", lambda: ["chat_templates", part.conversations, CHAT_TOKENIZER]
    )
    yield Case(chat, templates)
    tokenizers = {
        "SentencePiece": "google-t5/t5-small",
        "WordPiece": "google-bert/bert-base-uncased",
    }
    for kind, tokenizer in tokenizers.items():

        def make_arguments(tokenizer: str = tokenizer) -> list[object]:
            definition, _ = save_definition(tokenizer, part.folder)
            return ["tokenizers_random", part.jsonl, definition, CHUNK_SIZE]

        ours = _pack(f"`pack` with {kind} (1/16)", lambda: [part.jsonl], tokenizer)
        yield Case(ours, _peer("random packing with `tokenizers`", make_arguments))


def _list_retriever_cases(inputs: Inputs) -> Iterator[Case]:
    part = inputs.shrink(64)
    plain = _pack("`pack`", lambda: [part.jsonl])
    yield Case(_pack_with(part, "--strategy", "chain", note=" (1/64)"), plain)
    yield Case(_pack_with(part, "--retriever", "rank-bm25", note=" (1/64)"), plain)
    embedding = _peer(
        "`SentenceTransformer.encode`",
        lambda: ["sentence_embeddings", part.jsonl, _EMBEDDING_MODEL],
    )
    for retriever in ("dense", "hybrid"):
        yield Case(_pack_with(part, "--retriever", retriever, note=" (1/64)"), embedding)


def _list_selection_cases(inputs: Inputs, plain: Timed) -> Iterator[Case]:
    rules = [
        ["--where", "length(text) > 500"],
        ["--dedupe", "exact"],
        ["--dedupe", "near"],
        ["--validation", "5%"],
        ["--mix", "kind", "--share", "a=0.4", "b=0.3", "c=0.3"],
        ["--epochs", "2"],
        ["--dry-run"],
    ]
    for flags in rules:
        yield Case(_pack_with(inputs, *flags), plain)
    screened = _pack(
        "`pack --decontaminate`", lambda: [inputs.jsonl, "--decontaminate", inputs.evaluation_set]
    )
    yield Case(screened, plain)


def _list_folder_cases(inputs: Inputs, plain: Timed) -> Iterator[Case]:
    """Yield the cases of `compare`, and of the commands that read a packed folder."""

    def on_folder(name: str, command: str, *flags: object) -> Timed:
        return _defrag(name, lambda: [command, inputs.packed_by_default, *flags])

    tokenizing = ["--tokenizer", DEFAULT_TOKENIZER, "--chunk-size", CHUNK_SIZE]
    yield Case(_defrag("`compare`", lambda: ["compare", inputs.jsonl, *tokenizing]), plain)
    with_inputs = _defrag(
        "`verify` with inputs", lambda: ["verify", inputs.packed_by_default, inputs.jsonl]
    )
    yield Case(with_inputs, plain)
    yield Case(on_folder("a repack", "pack", "-o", _OUTPUT, "--chunk-size", CHUNK_SIZE // 2), plain)

    reading = _peer("reading the folder", lambda: ["read_folder", inputs.packed_by_default])
    yield Case(on_folder("`verify`", "verify"), reading)
    yield Case(on_folder("`report --html`", "report", "--html", _OUTPUT), reading)
    yield Case(on_folder("`show`", "show"), reading)
    yield Case(on_folder("`trace`", "trace", "--id", 7), reading)

    copying = _peer("copying the folder", lambda: ["copy_folder", inputs.packed_by_default])
    yield Case(on_folder("`shuffle`", "shuffle", "-o", _OUTPUT, "--seed", 1), copying)
    yield Case(on_folder("`remove`", "remove", "-o", _OUTPUT, "--id", 7), copying)
    for name, flags in _TEXT_EXPORTS.items():
        yield Case(_export(name, lambda: inputs.packed, flags), copying)
    # This format refuses chunks with many tokens of id 2, which is "#" for GPT-2.
    quarter = inputs.shrink(4)  # which has about as many bytes as the whole has tokens
    yield Case(_export("pt-batches", lambda: quarter.packed_bytes, []), copying)
    part = inputs.shrink(16)
    copying = _peer("copying the folder", lambda: ["copy_folder", part.packed_conversations])
    for name, flags in _CHAT_EXPORTS.items():
        yield Case(_export(name, lambda: part.packed_conversations, flags, " (1/16)"), copying)


def _defrag(name: str, arguments: Arguments) -> Timed:
    def build(scratch: Path) -> list[object]:
        words = [scratch / "out" if word is _OUTPUT else word for word in arguments()]
        return ["-m", "defrag", *words]

    return Timed(name, lambda: measure(build).seconds)


def _pack(name: str, arguments: Arguments, tokenizer: str = DEFAULT_TOKENIZER) -> Timed:
    flags = ["-o", _OUTPUT, "--tokenizer", tokenizer, "--chunk-size", CHUNK_SIZE]
    return _defrag(name, lambda: ["pack", *arguments(), *flags])


def _pack_with(inputs: Inputs, *flags: str, note: str = "") -> Timed:
    return _pack(f"`pack {' '.join(flags[:2])}`{note}", lambda: [inputs.jsonl, *flags])


def _export(
    name: str, folder: Callable[[], Path], flags: Sequence[object], note: str = ""
) -> Timed:
    words = ["--format", *name.split(), *flags, "-o", _OUTPUT]
    return _defrag(f"`export --format {name}`{note}", lambda: ["export", folder(), *words])


def _peer(name: str, arguments: Arguments) -> Timed:
    """Return a function of `peers`, whose name is the first of the arguments."""
    return Timed(name, lambda: measure(lambda path: [peers.__file__, *arguments(), path]).seconds)


def _fastest_random(inputs: Inputs, corpus: Callable[[], Path]) -> Timed:
    def make_arguments() -> list[object]:
        definition, eos_id = save_definition(DEFAULT_TOKENIZER, inputs.folder)
        return ["fastest_random", corpus(), definition, eos_id, CHUNK_SIZE]

    return _peer("the fastest random packer", make_arguments)
