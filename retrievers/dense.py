"""Texts to embeddings with sentence-transformers, tuned for a CPU and cached on disk.

Search unit vectors with FAISS: exactly in a small buffer, through inverted lists in a large one.

Dense retrieval: a sentence-transformers model, or the user's own embeddings, searched by FAISS.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sqlite3
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xxhash

from retrievers.calibration import by_dealt_words, by_pairs, with_chance
from retrievers.kernels import cache_folder
from retrievers.protocol import Array, Fragments, RetrieverError, Search
from retrievers.terms import one_spelling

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


EXACT_LIMIT = 8192  # vectors; about where building and probing lists becomes the faster way
_RECALL = 0.97  # at 10, on the probes; the margin over 0.95 covers their sampling error
_PROBES = 500


def vector_search(vectors: Array, threads: int, exact_limit: int = EXACT_LIMIT) -> Search:
    import faiss

    # On macOS faiss and torch each bring an OpenMP runtime, and crash if both start threads.
    threads = 1 if sys.platform == "darwin" else threads
    faiss.omp_set_num_threads(threads)
    exact = len(vectors) <= exact_limit
    index = faiss.IndexFlatIP(vectors.shape[1]) if exact else _inverted_lists(faiss, vectors)
    if exact:
        index.add(vectors)

    def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        faiss.omp_set_num_threads(threads)
        options = None
        if allowed is not None:
            bits = np.packbits(allowed, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
            if exact:
                options = faiss.SearchParameters(sel=selector)
            else:  # the fewer are allowed, the further away the best of them lie
                lists = min(index.nlist, index.nprobe * len(allowed) // max(allowed.sum(), 1))
                options = faiss.SearchParametersIVF(sel=selector, nprobe=int(lists))
        scores, ids = index.search(vectors[queries], k + 1, params=options)
        usable = (ids >= 0) & (ids != np.asarray(queries)[:, None]) & (scores > 0)
        columns = np.argsort(~usable, axis=1, kind="stable")[:, :k]
        ids, scores = np.where(usable, ids, -1), np.where(usable, scores.clip(max=1), 0)
        return np.take_along_axis(ids, columns, 1), np.take_along_axis(scores, columns, 1)

    return search


def _inverted_lists(faiss: Any, vectors: Array) -> Any:
    """An index that probes as many lists as this data needs. Unlike a graph's, its build is repeatable."""
    lists = int(len(vectors) ** 0.5)
    index = faiss.index_factory(vectors.shape[1], f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 64, 1
    index.train(vectors)
    index.add(vectors)
    probes = vectors[:: max(1, len(vectors) // _PROBES)]
    # By score and not by id, so that equal vectors count for each other. The first is the probe.
    tenth = faiss.knn(probes, vectors, 11, faiss.METRIC_INNER_PRODUCT)[0][:, -1:] - 1e-5
    while index.nprobe < lists and (index.search(probes, 11)[0][:, 1:] >= tenth).mean() < _RECALL:
        index.nprobe = min(lists, index.nprobe * 3 // 2 + 1)
    return index


_PRECISIONS = ("auto", "float32", "bfloat16")
_CHARACTERS_PER_TOKEN = 4
_READ_AHEAD = 8  # times the cap on tokens: enough text to still reach it once condensed
_WORD = re.compile(r"[^\s!-/:-@\[-`{-~]+")  # anything but white space and ASCII punctuation
_CENTRE_AFTER = 32  # fragments; the mean of fewer says more about them than about the model


@dataclass(frozen=True, kw_only=True)
class DenseRetriever:
    """The score is the cosine of two embeddings, less the buffer's mean embedding.

    Taking the mean off puts models with very different ranges of cosines on one scale.
    """

    name: ClassVar[str] = "dense"
    usual_threshold: ClassVar[float] = 0.45

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    #: In place of a model: a record field, or a .npy file with a row for each record.
    embeddings: str | os.PathLike[str] | None = None
    #: Put before each text. By default, what the model is known to need.
    prefix: str | None = None
    #: Only so many of the model's tokens are read. A longer text is condensed first.
    max_tokens: int = 64
    precision: str = "auto"
    #: A torch device. By default a GPU if there is one; processes take turns over several.
    device: str | None = None
    #: A folder for embeddings, True for the default one, or False for none.
    cache: str | os.PathLike[str] | bool = True
    #: Unless it is given, a pair is related above chance.
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS or self.max_tokens < 4:
            demand = f"precision must be one of {_PRECISIONS}, and max_tokens 4 or more"
            raise RetrieverError(demand)
        for module in ["faiss"] if self.embeddings else ["faiss", "sentence_transformers"]:
            if importlib.util.find_spec(module) is None:
                raise RetrieverError(f"this needs {module}: install defrag with its 'dense' extra")

    @classmethod
    def with_embeddings(cls, **options: Any) -> "DenseRetriever":
        """How the command line's --embedding flags reach a built-in retriever."""
        return cls(**options)

    @property
    def fingerprint(self) -> str:
        return f"{replace(self, cache=False)!r} {file_marks(self.embeddings or self.model)}"

    @property
    def fields(self) -> tuple[str, ...]:
        name = os.fspath(self.embeddings or "")
        return (name,) if name and not name.lower().endswith(".npy") else ()

    vector_fields = fields

    @property
    def _encoder(self) -> Encoder:
        model = os.fspath(self.model)
        return Encoder(model, self.prefix, self.max_tokens, self.precision, self.device)

    def prepare(self) -> None:
        if not self.embeddings:
            self._encoder.load()

    def index(self, fragments: Fragments) -> Search:
        if not len(fragments):
            return vector_search(np.zeros((0, 1), np.float32), 1)
        vectors = self._own(fragments) if self.embeddings else self._embedded(fragments)
        search = vector_search(vectors := _centred(vectors), fragments.threads)

        def chance() -> Array:
            if self.embeddings:
                return by_pairs(fragments, lambda rows: vectors[rows] @ vectors[rows].T)
            return by_dealt_words(self, fragments, search)

        return with_chance(search, len(fragments), chance)

    def _embedded(self, fragments: Fragments) -> Array:
        """Zero for a fragment without words, whatever the model makes of that."""
        fits = self.max_tokens * _CHARACTERS_PER_TOKEN
        most, rows = fits * _READ_AHEAD, range(len(fragments))
        openings = (one_spelling(fragments.text(i, 3 * most))[:most] for i in rows)
        texts = [text if len(text) <= fits else _condensed(text) for text in openings]
        cache = None
        if self.cache is not False:
            cache = cache_folder("embeddings") if self.cache is True else Path(self.cache)
        vectors = self._encoder.embed(texts, cache, fragments.threads, not fragments.timed)
        has_words = np.array([bool(_WORD.search(text)) for text in texts])
        return np.asarray(vectors.astype(np.float32) * has_words[:, None])

    def _own(self, fragments: Fragments) -> Array:
        docs = np.arange(len(fragments)) if fragments.docs is None else fragments.docs
        try:
            if self.fields:
                vectors = _stacked(fragments.metadata[self.fields[0]], docs)
            else:
                stored = np.load(os.fspath(self.embeddings or ""), mmap_mode="r")
                if fragments.docs is None and len(stored) != len(fragments):
                    raise ValueError("these fragments have no record numbers: use a field")
                vectors = np.array(stored[docs], np.float32)
            if vectors.ndim != 2 or not vectors.shape[1]:
                raise ValueError(f"found shape {vectors.shape}")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            problem = f"every record needs a vector of numbers, all of one length ({error})"
            raise RetrieverError(f"embeddings {self.embeddings}: {problem}") from error
        if len(bad := docs[~np.isfinite(vectors).all(axis=1)]):
            problem = f"document {bad[0]} has NaN or infinity"
            raise RetrieverError(f"embeddings {self.embeddings}: {problem}")
        return vectors


def _stacked(given: Sequence[Any], docs: Array) -> Array:
    """A document without one gets zeros, and so is related to nothing."""
    sizes = np.array([0 if vector is None else len(vector) for vector in given])
    width = np.bincount(sizes[sizes > 0], minlength=2)[1:].argmax() + 1
    if len(odd := np.flatnonzero((sizes != width) & (sizes > 0))):
        raise ValueError(f"document {docs[odd[0]]} has {sizes[odd[0]]} numbers, and others {width}")
    vectors = np.zeros((len(sizes), width), np.float32)
    for row in np.flatnonzero(sizes).tolist():
        vectors[row] = given[row]
    return vectors


def _condensed(text: str) -> str:
    """Without punctuation, short words and repeats, far more of a topic fits under the cap."""
    words: dict[str, str] = {}
    for word in _WORD.findall(text):
        if len(word) > 3 or not word.islower():
            words.setdefault(word.lower(), word)
    return " ".join(words.values()) or text


def _centred(vectors: Array) -> Array:
    """A zero vector stands for no embedding, so it stays zero, and matches nothing."""
    vectors, is_given = _unit(vectors), vectors.any(axis=1, keepdims=True)
    mean = vectors.sum(axis=0) / np.float32(is_given.sum() + _CENTRE_AFTER)
    return _unit(np.subtract(vectors, mean, out=vectors, where=is_given))


def _unit(vectors: Array) -> Array:
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors
