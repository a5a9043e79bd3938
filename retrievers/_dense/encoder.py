"""Texts to embeddings with sentence-transformers, tuned for a CPU and cached on disk."""

import contextlib
import functools
import os
import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from .._protocol import Array, RetrieverError

_CPU_BATCH, _GPU_BATCH = 1024, 65536  # tokens; on a CPU, a batch should stay in its cache
_SAVE_EVERY = 4096  # texts; an interrupted run keeps what it had embedded
# Models that were trained with a prefix, but whose configuration does not say so.
_PREFIXES = {
    r"(^|[/_-])e5-(?!mistral)(?!.*instruct)": "query: ",
    r"nomic-embed-text": "clustering: ",
}
_SCHEMA = "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)"
_CACHE_REVISION = 3  # raise it when the same options give other vectors
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Encoder:
    model: str
    prefix: str | None
    max_tokens: int
    precision: str
    device: str | None

    def load(self) -> None:
        with _LOADING:
            _load(self)

    def embed(
        self, texts: Sequence[str], cache: Path | None, threads: int, reuse: bool = True
    ) -> Array:
        """One float16 row a text, whether it comes from the model or, with `reuse`, the cache."""
        keys = [xxhash.xxh3_128_digest(text.encode()) for text in texts]
        with contextlib.closing(self._open_cache(cache)) as stored:
            found = {
                key: row[0]
                for key in (keys if reuse else ())
                for row in stored.execute("SELECT vector FROM vectors WHERE key = ?", (key,))
            }
            distinct = dict(zip(keys, texts, strict=True))
            missing = [(key, text) for key, text in distinct.items() if key not in found]
            for first in range(0, len(missing), _SAVE_EVERY):
                new_keys, new_texts = zip(*missing[first : first + _SAVE_EVERY], strict=True)
                vectors = self._encode(list(new_texts), threads).astype(np.float16)
                rows = list(zip(new_keys, (vector.tobytes() for vector in vectors), strict=True))
                with stored:
                    stored.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
                found.update(rows)
        flat = np.frombuffer(b"".join(found[key] for key in keys), np.float16)
        return flat.reshape(len(keys), -1)

    def _open_cache(self, folder: Path | None) -> sqlite3.Connection:
        path = ":memory:"
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            source = astuple(self), self._revision(), _CACHE_REVISION
            identity = xxhash.xxh3_64_hexdigest(repr(source).encode())
            path = str(folder / f"{Path(self.model).name}-{identity}.sqlite")
        try:
            connection = sqlite3.connect(path, timeout=600)
            connection.execute(_SCHEMA)
        except sqlite3.Error as error:
            raise RetrieverError(f"the embedding cache {path} cannot be used ({error})") from error
        return connection

    def _revision(self) -> object:
        """Changes with the model's files, and is found without loading them where possible."""
        if os.path.isdir(self.model):
            return file_marks(self.model)
        if (commit := _cached_commit(self.model)) is None:
            self.load()
        return commit or _cached_commit(self.model)

    def _encode(self, texts: list[str], threads: int) -> Array:
        import torch

        with _LOADING:
            model = _load(self)
            prefix = self.prefix_for(model)
            batches = _batches(model, [prefix + text for text in texts])
        on_cpu, before = model.device.type == "cpu", torch.get_num_threads()

        def encode(rows: Array) -> Any:
            torch.set_num_threads(1)  # a batch a core is faster than all cores on each batch
            how = {"prompt": prefix, "normalize_embeddings": True, "show_progress_bar": False}
            return model.encode([texts[i] for i in rows], batch_size=len(rows), **how)

        try:
            with ThreadPoolExecutor(threads if on_cpu else 1) as pool:
                vectors = list(pool.map(encode, batches))
        finally:
            torch.set_num_threads(before)
        return np.asarray(np.concatenate(vectors)[np.argsort(np.concatenate(batches))])

    def prefix_for(self, model: Any) -> str:
        if self.prefix is not None:
            return self.prefix
        names = (model.default_prompt_name, "document", "passage")
        own = [model.prompts[name] for name in names if model.prompts.get(name)]
        known = [text for key, text in _PREFIXES.items() if re.search(key, self.model.lower())]
        return str(next(iter(own + known), ""))


def file_marks(name: str | os.PathLike[str]) -> list[tuple[str, int, int]]:
    """The name, size and date of a file, or of each below a folder."""
    files = filter(Path.is_file, [Path(name), *sorted(Path(name).rglob("*"))])
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _cached_commit(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return None
    repository = name if "/" in name else f"sentence-transformers/{name}"
    # A static model may have no config.json, and a plain transformer has no modules.json.
    found = (try_to_load_from_cache(repository, file) for file in ("config.json", "modules.json"))
    return next((Path(path).parent.name for path in found if isinstance(path, str)), None)


def _is_static(model: Any) -> bool:
    """Whether it is a table of token vectors. Such a model has a bare tokenizer, and never pads."""
    return hasattr(model.tokenizer, "enable_truncation")


def _batches(model: Any, texts: list[str]) -> list[Array]:
    if _is_static(model):
        return [np.arange(len(texts))]
    # With the settings that encode() uses, so that no thread has to change them later.
    settings = {"padding": True, "truncation": True, "max_length": model.max_seq_length}
    lengths = np.sum(model.tokenizer(texts, **settings)["attention_mask"], axis=1)
    if model.device.type != "cpu":
        return list(_by_length(lengths, _GPU_BATCH))
    # Padding changes the rounding: a vector would depend on which other texts the cache lacked.
    alike = (np.flatnonzero(lengths == length) for length in np.unique(lengths))
    return [rows[b] for rows in alike for b in _by_length(lengths[rows], _CPU_BATCH)]


def _by_length(lengths: Array, budget: int) -> Iterator[Array]:
    """Batches of like lengths with about `budget` tokens each, so that little is padding."""
    order, first = np.argsort(-lengths, kind="stable"), 0
    while first < len(order):
        count = max(1, budget // max(lengths[order[first]], 1))
        yield order[first : first + count]
        first += count


@functools.lru_cache(maxsize=2)
def _load(encoder: Encoder) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    device = encoder.device or _default_device(torch.cuda.device_count())
    try:
        model = SentenceTransformer(encoder.model, device=device)
    # torch asserts that it was built for the device, or fails to import its module.
    except (OSError, ValueError, RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"cannot be loaded on {device!r}" if device else "cannot be loaded"
        raise RetrieverError(f"embedding model {encoder.model!r} {problem}: {cause}") from error
    if _is_static(model):
        model.tokenizer.enable_truncation(encoder.max_tokens)
        return model.float()  # it multiplies no matrices, so fewer bits would buy nothing
    model.max_seq_length = min(model.max_seq_length or encoder.max_tokens, encoder.max_tokens)
    is_auto = encoder.precision == "auto"
    precision = _fastest_precision(model.device) if is_auto else encoder.precision
    return model.to(getattr(torch, precision))


def _default_device(gpus: int) -> str | None:
    """One of several GPUs for this process. With fewer, sentence-transformers chooses."""
    # A trainer's rank has its own GPU, and workers that start together have consecutive ids.
    turn = int(os.environ.get("LOCAL_RANK") or os.getpid())
    return f"cuda:{turn % gpus}" if gpus > 1 else None


def _fastest_precision(device: Any) -> str:
    import torch

    if device.type == "cuda":
        with torch.cuda.device(device):  # before Ampere it is emulated, and slower than float32
            is_real = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bfloat16" if is_real else "float32"
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return "bfloat16" if device.type == "cpu" and has_bfloat16 else "float32"
