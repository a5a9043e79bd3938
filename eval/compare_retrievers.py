"""Compare retrievers on one corpus."""

from importlib.util import find_spec

from common import run_compare

retrievers = "bm25,dense,hybrid" if find_spec("sentence_transformers") else "bm25"
run_compare(__doc__, {"--chunk-size": "2048", "--retriever": retrievers, "--seeds": "3"})
