"""Measure how related packing fares at several chunk sizes."""

from common import run_compare

run_compare(__doc__, {"--sweep": "chunk-size=1024,2048,8192,32768", "--seeds": "3"})
