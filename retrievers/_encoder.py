"""Texts to embeddings with sentence-transformers, tuned for a CPU and cached on disk."""

import contextlib
import functools
import os
import re
import sqlite3
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ._protocol import Array, RetrieverError

_BATCH_TOKENS = {"cpu": 1024, "other": 65536}  # on a CPU, a batch should stay in its cache
_SAVE_EVERY = 4096  # texts; an interrupted run keeps what it had embedded
# Models that were trained with a prefix, but whose configuration does not say so.
_PREFIXES = {
    r"(^|[/-])e5-(?!mistral)(?!.*instruct)": "query: ",
    r"nomic-embed-text": "clustering: ",
}
_SCHEMA = "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)"
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Encoder:
    model: str
    prefix: str | None
    max_tokens: int
    precision: str
    device: str | None

    def embed(
        self, texts: Sequence[str], cache: Path | None, threads: int, reuse: bool = True
    ) -> Array:
        """One float16 row a text, whether it comes from the model or, with `reuse`, the cache."""
        keys = [xxhash.xxh3_128_digest(text.encode()) for text in texts]
        with contextlib.closing(self._open_cache(cache)) as stored:
            found = {
                key: row[0]
                for key in keys * reuse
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
            identity = xxhash.xxh3_64_hexdigest(repr((astuple(self), self._revision())).encode())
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
            files = sorted(path for path in Path(self.model).rglob("*") if path.is_file())
            return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        if (commit := _cached_commit(self.model)) is None:
            with _LOADING:
                _load(self)
        return commit or _cached_commit(self.model)

    def _encode(self, texts: list[str], threads: int) -> Array:
        import torch

        with _LOADING:
            model = _load(self)
            prefix = self.prefix_for(model)
            # With the settings that encode() uses, so that no thread has to change them later.
            settings = {"padding": True, "truncation": True, "max_length": model.max_seq_length}
            marks = model.tokenizer([prefix + text for text in texts], **settings)["attention_mask"]
        on_cpu, before = model.device.type == "cpu", torch.get_num_threads()
        batch_tokens = _BATCH_TOKENS["cpu" if on_cpu else "other"]
        batches = list(_by_length(np.sum(marks, axis=1), batch_tokens))

        def encode(rows: Array) -> Any:
            torch.set_num_threads(1)  # a batch a core is faster than all cores on each batch
            how = {"prompt": prefix, "normalize_embeddings": True, "show_progress_bar": False}
            return model.encode([texts[i] for i in rows], batch_size=len(rows), **how)

        try:
            with ThreadPoolExecutor(threads if on_cpu else 1) as pool:
                vectors = list(pool.map(encode, batches))
        finally:
            torch.set_num_threads(before)
        ordered: Array = np.concatenate(vectors)[np.argsort(np.concatenate(batches))]
        return ordered

    def prefix_for(self, model: Any) -> str:
        if self.prefix is not None:
            return self.prefix
        names = (model.default_prompt_name, "document", "passage")
        own = [model.prompts[name] for name in names if model.prompts.get(name)]
        known = [text for key, text in _PREFIXES.items() if re.search(key, self.model.lower())]
        return str([*own, *known, ""][0])


def _cached_commit(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return None
    repository = name if "/" in name else f"sentence-transformers/{name}"
    found = try_to_load_from_cache(repository, "config.json")
    return Path(found).parent.name if isinstance(found, str) else None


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

    try:
        model = SentenceTransformer(encoder.model, device=encoder.device)
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"cannot be loaded: {cause}"
        raise RetrieverError(f"embedding model {encoder.model!r} {problem}") from error
    model.max_seq_length = min(model.max_seq_length or encoder.max_tokens, encoder.max_tokens)
    is_auto = encoder.precision == "auto"
    precision = _fastest_precision(model.device.type) if is_auto else encoder.precision
    if precision != "int8":
        return model.to(getattr(torch, precision))
    with warnings.catch_warnings(action="ignore"):  # torch says that it will move these one day
        quantization: Any = torch.ao.quantization
        layers = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
        return quantization.quantize_dynamic(model, layers, inplace=True)


def _fastest_precision(device: str) -> str:
    import torch

    if device != "cpu":
        return "bfloat16" if device == "cuda" and torch.cuda.is_bf16_supported() else "float32"
    if getattr(torch.cpu, "_is_avx512_bf16_supported", bool)():
        return "bfloat16"
    # Without VNNI, int8 costs accuracy and gains little.
    has_int8 = getattr(torch.cpu, "_is_vnni_supported", bool)()
    return "int8" if has_int8 and hasattr(torch.ao.quantization, "quantize_dynamic") else "float32"
