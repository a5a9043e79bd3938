"""Measure how relatedness grows with the number of documents that may meet in a buffer."""

from common import run_compare

sweep = "buffer-size=256,1024,4096,16384"
run_compare(__doc__, {"--chunk-size": "2048", "--sweep": sweep, "--seeds": "3"})
