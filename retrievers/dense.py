"""Dense retrieval: each fragment becomes an embedding, and FAISS finds the nearest ones.

`DenseRetriever` comes first. It uses the user's own embeddings, or gets them from `SentenceEncoder`,
which runs a sentence-transformers model, is tuned for a CPU, and caches its results on disk.
`index_vectors` searches them: exactly in a small buffer, and through inverted lists in a large one.

faiss, torch and sentence-transformers are optional and slow to import, so they are imported late.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sqlite3
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xxhash

from retrievers.calibration import (
    attach_calibration,
    calibrate_on_random_pairs,
    calibrate_on_shuffled_words,
)
from retrievers.kernels import Array, get_cache_folder
from retrievers.protocol import Fragments, RetrieverError, Search
from retrievers.terms import normalize_spelling

_PRECISIONS = ("auto", "float32", "bfloat16")
_CHARACTERS_PER_TOKEN = 4
# This many times more text is read than fits in `max_tokens`, so that it still fills them once it
# has been condensed.
_READ_AHEAD_FACTOR = 8
_WORD = re.compile(r"[^\s!-/:-@\[-`{-~]+")  # Anything but white space and ASCII punctuation.
# The mean embedding is shrunk as if this many zero vectors were added. The mean of fewer fragments
# says more about those fragments than about the model.
_MEAN_SHRINKAGE = 32

_CPU_BATCH_TOKENS = 1024  # On a CPU, a batch should stay within the processor's cache.
_GPU_BATCH_TOKENS = 65536
_TEXTS_PER_SAVE = 4096  # An interrupted run keeps the embeddings that it has saved.
# These models were trained with a prefix, but their configuration does not say so.
_PREFIX_BY_MODEL_PATTERN = {
    r"(^|[/_-])e5-(?!mistral)(?!.*instruct)": "query: ",
    r"nomic-embed-text": "clustering: ",
}
_CACHE_SCHEMA = "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)"
_CACHE_REVISION = 3  # Raise it when the same options come to give other vectors.
_MODEL_LOCK = threading.Lock()

# At about this many vectors, building and probing inverted lists becomes faster than exact search.
_MAX_EXACT_VECTORS = 8192
# Inverted lists are tuned to this recall@10 on test queries. The aim is 0.95, and the margin covers
# the sampling error.
_TARGET_RECALL = 0.97
_TEST_QUERIES = 500


@dataclass(frozen=True, kw_only=True)
class DenseRetriever:
    """A retriever that scores two fragments by the cosine of their embeddings.

    The buffer's mean embedding is subtracted first, which puts models with very different ranges of
    cosines on one scale.
    """

    name: ClassVar[str] = "dense"
    usual_threshold: ClassVar[float] = 0.45

    #: The name or path of a sentence-transformers model.
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    #: Embeddings to use in place of a model: a record field, or a .npy file with a row per record.
    embeddings: str | os.PathLike[str] | None = None
    #: Text to put before each fragment. By default it is what the model is known to need.
    prefix: str | None = None
    #: The model reads only this many of its own tokens. A longer text is condensed first.
    max_tokens: int = 64
    #: "float32", "bfloat16", or "auto" for bfloat16 where the hardware has it.
    precision: str = "auto"
    #: A torch device. By default it is a GPU if there is one, and processes spread over several.
    device: str | None = None
    #: The folder in which embeddings are cached, True for the default folder, or False for none.
    cache: str | os.PathLike[str] | bool = True
    #: A pair is related if it scores above this. By default it is calibrated for each buffer.
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS or self.max_tokens < 4:
            message = (
                f"The precision must be one of {_PRECISIONS}, and max_tokens must be 4 or more."
            )
            raise RetrieverError(message)
        required_modules = ["faiss"]
        if not self.embeddings:
            required_modules.append("sentence_transformers")
        for module in required_modules:
            if importlib.util.find_spec(module) is None:
                raise RetrieverError(
                    f"Dense retrieval needs the module {module}. Install defrag with its 'dense' "
                    "extra."
                )

    @classmethod
    def with_embeddings(cls, **options: Any) -> "DenseRetriever":
        """Make a retriever from the command line's --embedding flags. `HybridRetriever` has this too."""
        return cls(**options)

    @property
    def fingerprint(self) -> str:
        """A string that covers all options but `cache`, and the local model or embedding files."""
        return f"{replace(self, cache=False)!r} {_stat_files(self.embeddings or self.model)}"

    @property
    def fields(self) -> tuple[str, ...]:
        """The record field that holds the embeddings, if they come from a field."""
        name = os.fspath(self.embeddings or "")
        if not name or name.lower().endswith(".npy"):
            return ()
        return (name,)

    vector_fields = fields

    def prepare(self) -> None:
        """Load the model, so that a wrong name or device fails before any input is read."""
        if not self.embeddings:
            self._make_encoder().load()

    def index(self, fragments: Fragments) -> Search:
        """Embed and index the fragments, and return the function that searches them."""
        if len(fragments) == 0:
            return index_vectors(np.zeros((0, 1), np.float32), threads=1)
        get_vectors = self._load_user_embeddings if self.embeddings else self._embed_fragments
        vectors = _centre_and_normalize(get_vectors(fragments))
        search = index_vectors(vectors, fragments.threads)

        def score_all_pairs(rows: Array) -> Array:
            return np.asarray(vectors[rows] @ vectors[rows].T)

        def calibrate() -> Array:
            if self.embeddings:
                return calibrate_on_random_pairs(fragments, score_all_pairs)
            return calibrate_on_shuffled_words(self, fragments, search)

        return attach_calibration(search, len(fragments), calibrate)

    def _make_encoder(self) -> "SentenceEncoder":
        model = os.fspath(self.model)
        return SentenceEncoder(model, self.prefix, self.max_tokens, self.precision, self.device)

    def _embed_fragments(self, fragments: Fragments) -> Array:
        """Return the model's embedding of each fragment, or zeros for a fragment without words."""
        texts = [self._read_opening(fragments, i) for i in range(len(fragments))]
        if self.cache is False:
            cache_folder = None
        elif self.cache is True:
            cache_folder = get_cache_folder("embeddings")
        else:
            cache_folder = Path(self.cache)
        encoder = self._make_encoder()
        vectors = encoder.embed(texts, cache_folder, fragments.threads, reuse=not fragments.timed)
        vectors = vectors.astype(np.float32)
        has_words = np.array([_WORD.search(text) is not None for text in texts])
        vectors[~has_words] = 0
        return vectors

    def _read_opening(self, fragments: Fragments, i: int) -> str:
        """Return the text to embed for fragment i: its opening, condensed if it would not fit."""
        fitting_characters = self.max_tokens * _CHARACTERS_PER_TOKEN
        max_characters = fitting_characters * _READ_AHEAD_FACTOR
        # One character can take three tokens, if those are bytes.
        text = fragments.text(i, max_tokens=3 * max_characters)
        text = normalize_spelling(text)[:max_characters]
        if len(text) > fitting_characters:
            return _condense(text)
        return text

    def _load_user_embeddings(self, fragments: Fragments) -> Array:
        """Return each fragment's embedding from the user's field or file, after checking them."""
        docs = np.arange(len(fragments)) if fragments.docs is None else fragments.docs
        try:
            if self.fields:
                vectors = _stack_vectors(fragments.metadata[self.fields[0]], docs)
            else:
                stored = np.load(os.fspath(self.embeddings or ""), mmap_mode="r")
                if fragments.docs is None and len(stored) != len(fragments):
                    raise ValueError(
                        "these fragments have no record numbers, so the embeddings must come from "
                        "a field"
                    )
                vectors = np.array(stored[docs], np.float32)
            if vectors.ndim != 2 or vectors.shape[1] == 0:
                raise ValueError(f"the embeddings have the shape {vectors.shape}")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise RetrieverError(
                f"The embeddings in {self.embeddings} cannot be used ({error}). Every record needs "
                "a vector of numbers, and all vectors must have the same length."
            ) from error
        bad_docs = docs[~np.isfinite(vectors).all(axis=1)]
        if len(bad_docs) > 0:
            raise RetrieverError(
                f"The embeddings in {self.embeddings} cannot be used, because the vector of "
                f"document {bad_docs[0]} has NaN or infinity."
            )
        return vectors


def _stack_vectors(vectors: Sequence[Any], docs: Array) -> Array:
    """Stack vectors into a matrix. A missing one becomes zeros, and so is related to nothing.

    Raise ValueError, naming its document in `docs`, if a vector's length is not the commonest one.
    """
    sizes = np.array([0 if vector is None else len(vector) for vector in vectors])
    size_counts = np.bincount(sizes, minlength=2)
    width = size_counts[1:].argmax() + 1
    odd_rows = np.flatnonzero((sizes != width) & (sizes > 0))
    if len(odd_rows) > 0:
        row = odd_rows[0]
        raise ValueError(f"document {docs[row]} has {sizes[row]} numbers, and others have {width}")
    matrix = np.zeros((len(sizes), width), np.float32)
    for row in np.flatnonzero(sizes).tolist():
        matrix[row] = vectors[row]
    return matrix


def _condense(text: str) -> str:
    """Drop punctuation, short lower-case words and repeats, so that more of the topic fits."""
    first_spellings: dict[str, str] = {}
    for word in _WORD.findall(text):
        if len(word) > 3 or not word.islower():
            first_spellings.setdefault(word.lower(), word)
    return " ".join(first_spellings.values()) or text


def _centre_and_normalize(vectors: Array) -> Array:
    """Subtract the mean direction from the vectors and scale them to unit length, in place.

    A zero vector stands for a missing embedding. It stays zero, and so matches nothing.
    """
    _normalize_in_place(vectors)
    is_present = vectors.any(axis=1, keepdims=True)
    mean = vectors.sum(axis=0) / np.float32(is_present.sum() + _MEAN_SHRINKAGE)
    np.subtract(vectors, mean, out=vectors, where=is_present)
    _normalize_in_place(vectors)
    return vectors


def _normalize_in_place(vectors: Array) -> None:
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _stat_files(name: str | os.PathLike[str]) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of a file, or of every file below a folder."""
    paths = [Path(name), *sorted(Path(name).rglob("*"))]
    files = [path for path in paths if path.is_file()]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


# Embedding texts


@dataclass(frozen=True)
class SentenceEncoder:
    """A sentence-transformers model and its options, which `DenseRetriever` describes."""

    model: str
    prefix: str | None
    max_tokens: int
    precision: str
    device: str | None

    def load(self) -> None:
        """Load the model, unless this process has loaded it already."""
        with _MODEL_LOCK:
            _load_model(self)

    def embed(
        self, texts: Sequence[str], cache_folder: Path | None, threads: int, reuse: bool = True
    ) -> Array:
        """Return one float16 row for each text, and save new ones in the cache, if there is one.

        With `reuse=False` the cache is not read, so that every distinct text goes through the model.
        """
        keys = [xxhash.xxh3_128_digest(text.encode()) for text in texts]
        text_by_key = dict(zip(keys, texts, strict=True))
        with contextlib.closing(self._open_cache(cache_folder)) as cache:
            vector_by_key = _read_cached_vectors(cache, text_by_key) if reuse else {}
            missing_keys = [key for key in text_by_key if key not in vector_by_key]
            for first in range(0, len(missing_keys), _TEXTS_PER_SAVE):
                new_keys = missing_keys[first : first + _TEXTS_PER_SAVE]
                vectors = self._encode([text_by_key[key] for key in new_keys], threads)
                encoded = [vector.tobytes() for vector in vectors.astype(np.float16)]
                rows = list(zip(new_keys, encoded, strict=True))
                with cache:  # This commits the rows.
                    cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
                vector_by_key.update(rows)
        flat = np.frombuffer(b"".join(vector_by_key[key] for key in keys), np.float16)
        return flat.reshape(len(keys), -1)

    def _open_cache(self, folder: Path | None) -> sqlite3.Connection:
        """Open the SQLite file for this model and these options. Without a folder, use memory."""
        path = ":memory:"
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            identity = astuple(self), self._find_model_revision(), _CACHE_REVISION
            digest = xxhash.xxh3_64_hexdigest(repr(identity).encode())
            path = str(folder / f"{Path(self.model).name}-{digest}.sqlite")
        try:
            connection = sqlite3.connect(path, timeout=600)
            connection.execute(_CACHE_SCHEMA)
        except sqlite3.Error as error:
            raise RetrieverError(
                f"The embedding cache {path} cannot be used ({error}). If the file is damaged, "
                "delete it."
            ) from error
        return connection

    def _find_model_revision(self) -> object:
        """Return a value that changes with the model's files, if possible without loading them."""
        if os.path.isdir(self.model):
            return _stat_files(self.model)
        commit = _find_downloaded_commit(self.model)
        if commit is None:
            self.load()  # This downloads the model.
            commit = _find_downloaded_commit(self.model)
        return commit

    def _encode(self, texts: list[str], threads: int) -> Array:
        """Run the model on the texts, and return their unit-length embeddings in the same order."""
        import torch

        with _MODEL_LOCK:
            model = _load_model(self)
            prefix = self._choose_prefix(model)
            batches = _make_batches(model, [prefix + text for text in texts])

        def encode_batch(rows: Array) -> Any:
            torch.set_num_threads(1)  # One batch per core is faster than all cores on each batch.
            return model.encode(
                [texts[row] for row in rows],
                batch_size=len(rows),
                prompt=prefix,
                normalize_embeddings=True,
                show_progress_bar=False,
            )

        pool_size = threads if model.device.type == "cpu" else 1
        original_torch_threads = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(pool_size) as pool:
                batch_vectors = list(pool.map(encode_batch, batches))
        finally:
            torch.set_num_threads(original_torch_threads)
        original_order = np.argsort(np.concatenate(batches))
        return np.asarray(np.concatenate(batch_vectors)[original_order])

    def _choose_prefix(self, model: Any) -> str:
        """Return the user's prefix, or else the model's document prompt, or else a known prefix."""
        if self.prefix is not None:
            return self.prefix
        for prompt_name in (model.default_prompt_name, "document", "passage"):
            if model.prompts.get(prompt_name):
                return str(model.prompts[prompt_name])
        for pattern, prefix in _PREFIX_BY_MODEL_PATTERN.items():
            if re.search(pattern, self.model.lower()):
                return prefix
        return ""


def _read_cached_vectors(cache: sqlite3.Connection, keys: Iterable[bytes]) -> dict[bytes, bytes]:
    """Return the stored vector of each key that the cache has."""
    vector_by_key = {}
    for key in keys:
        for (vector,) in cache.execute("SELECT vector FROM vectors WHERE key = ?", (key,)):
            vector_by_key[key] = vector
    return vector_by_key


def _find_downloaded_commit(model_name: str) -> str | None:
    """Return the commit of a model in the local Hugging Face cache, or None if it is not there."""
    from huggingface_hub import try_to_load_from_cache

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model_name):
        return None
    repository = model_name if "/" in model_name else f"sentence-transformers/{model_name}"
    # A static model may have no config.json, and a plain transformer has no modules.json.
    for file_name in ("config.json", "modules.json"):
        path = try_to_load_from_cache(repository, file_name)
        if isinstance(path, str):
            return Path(path).parent.name
    return None


def _is_static(model: Any) -> bool:
    """Return whether a model is a table of token vectors. It then has a bare tokenizer, and never pads."""
    return hasattr(model.tokenizer, "enable_truncation")


def _make_batches(model: Any, texts: list[str]) -> list[Array]:
    """Divide the texts into batches for the model, and return the positions of each batch's texts."""
    if _is_static(model):
        return [np.arange(len(texts))]
    # These are the settings that `model.encode` uses, so no thread has to change them later.
    tokenized = model.tokenizer(
        texts, padding=True, truncation=True, max_length=model.max_seq_length
    )
    lengths = np.sum(tokenized["attention_mask"], axis=1)
    if model.device.type != "cpu":
        return list(_batch_by_length(lengths, _GPU_BATCH_TOKENS))
    # On a CPU a batch holds texts of one length. Padding changes the rounding, so a text's vector
    # would depend on which other texts the cache lacked.
    batches = []
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        batches += [rows[batch] for batch in _batch_by_length(lengths[rows], _CPU_BATCH_TOKENS)]
    return batches


def _batch_by_length(lengths: Array, batch_tokens: int) -> Iterator[Array]:
    """Yield batches of positions with about `batch_tokens` each, longest first, to limit padding."""
    order = np.argsort(-lengths, kind="stable")
    first = 0
    while first < len(order):
        longest = max(lengths[order[first]], 1)
        count = max(1, batch_tokens // longest)
        yield order[first : first + count]
        first += count


@functools.lru_cache(maxsize=2)
def _load_model(encoder: SentenceEncoder) -> Any:
    """Load an encoder's model onto its device, with its token limit and precision applied."""
    import torch
    from sentence_transformers import SentenceTransformer

    device = encoder.device or _choose_gpu(torch.cuda.device_count())
    try:
        model = SentenceTransformer(encoder.model, device=device)
    # torch asserts that it was built for the device, or fails to import that device's module.
    except (OSError, ValueError, RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"cannot be loaded on {device!r}" if device else "cannot be loaded"
        raise RetrieverError(f"The embedding model {encoder.model!r} {problem}: {cause}") from error
    if _is_static(model):
        model.tokenizer.enable_truncation(encoder.max_tokens)
        return model.float()  # It multiplies no matrices, so fewer bits would gain nothing.
    model.max_seq_length = min(model.max_seq_length or encoder.max_tokens, encoder.max_tokens)
    precision = encoder.precision
    if precision == "auto":
        precision = "bfloat16" if _has_native_bfloat16(model.device) else "float32"
    return model.to(getattr(torch, precision))


def _choose_gpu(gpu_count: int) -> str | None:
    """Return this process's device among several GPUs, or None to let sentence-transformers choose."""
    # A trainer's rank has its own GPU, and workers that start together have consecutive process ids.
    process_number = int(os.environ.get("LOCAL_RANK") or os.getpid())
    if gpu_count <= 1:
        return None
    return f"cuda:{process_number % gpu_count}"


def _has_native_bfloat16(device: Any) -> bool:
    """Return whether a torch device has bfloat16 in hardware. Emulated, it is slower than float32."""
    import torch

    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "cpu" and hasattr(torch.cpu, "_is_avx512_bf16_supported"):
        return bool(torch.cpu._is_avx512_bf16_supported())
    return False


# Searching vectors


def index_vectors(vectors: Array, threads: int, max_exact: int = _MAX_EXACT_VECTORS) -> Search:
    """Return a search over unit vectors by their cosine. It is exact for up to `max_exact` vectors."""
    import faiss

    # On macOS, faiss and torch each bring an OpenMP runtime, and crash if both start threads.
    if sys.platform == "darwin":
        threads = 1
    faiss.omp_set_num_threads(threads)
    is_exact = len(vectors) <= max_exact
    if is_exact:
        index = faiss.IndexFlatIP(vectors.shape[1])
        index.add(vectors)
    else:
        index = _build_ivf_index(vectors)

    def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        faiss.omp_set_num_threads(threads)
        parameters = None
        if allowed is not None:
            # faiss holds only a pointer to the bitmap, so it must stay alive during the search.
            bitmap = np.packbits(allowed, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
            if is_exact:
                parameters = faiss.SearchParameters(sel=selector)
            else:
                # The fewer vectors are allowed, the further away the best of them lie.
                probes = index.nprobe * len(allowed) // max(allowed.sum(), 1)
                probes = int(min(index.nlist, probes))
                parameters = faiss.SearchParametersIVF(sel=selector, nprobe=probes)
        # One more neighbour is asked for, because a query usually finds itself.
        scores, ids = index.search(vectors[queries], k + 1, params=parameters)
        return _drop_unusable_neighbours(queries, ids, scores, k)

    return search


def _drop_unusable_neighbours(
    queries: Array, ids: Array, scores: Array, k: int
) -> tuple[Array, Array]:
    """Keep the first k neighbours that score above 0 and are not the query, padded with -1 and 0."""
    is_usable = (ids >= 0) & (ids != np.asarray(queries)[:, None]) & (scores > 0)
    columns = np.argsort(~is_usable, axis=1, kind="stable")[:, :k]
    ids = np.where(is_usable, ids, -1)
    scores = np.where(is_usable, scores.clip(max=1), 0)
    return np.take_along_axis(ids, columns, axis=1), np.take_along_axis(scores, columns, axis=1)


def _build_ivf_index(vectors: Array) -> Any:
    """Build an inverted-file index that probes as many lists as it needs to reach `_TARGET_RECALL`.

    Unlike a graph index, it is built the same way every time.
    """
    import faiss

    list_count = int(len(vectors) ** 0.5)
    description = f"IVF{list_count},Flat"
    index = faiss.index_factory(vectors.shape[1], description, faiss.METRIC_INNER_PRODUCT)
    index.cp.max_points_per_centroid = 64
    index.cp.min_points_per_centroid = 1
    index.train(vectors)
    index.add(vectors)

    # Recall is judged by score and not by id, so that equal vectors count for each other. The first
    # of a test query's 11 neighbours is the query itself.
    test_queries = vectors[:: max(1, len(vectors) // _TEST_QUERIES)]
    exact_scores, _ = faiss.knn(test_queries, vectors, 11, faiss.METRIC_INNER_PRODUCT)
    tenth_best_scores = exact_scores[:, -1:] - 1e-5
    while index.nprobe < list_count:
        scores, _ = index.search(test_queries, 11)
        recall = (scores[:, 1:] >= tenth_best_scores).mean()
        if recall >= _TARGET_RECALL:
            break
        index.nprobe = min(list_count, index.nprobe * 3 // 2 + 1)
    return index
