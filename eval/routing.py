"""Measure what buffers gain by being filled with similar documents, and not at random."""

from common import run_compare

sweep = "routing=random,similar"
run_compare(__doc__, {"--chunk-size": "2048", "--buffer-size": "1024", "--sweep": sweep})
