"""Worker threads plan their buffers at the same time."""

import threading

import numpy as np

import defrag


class BarrierRetriever:
    """A retriever that can build an index only while another thread is building one too."""

    threshold = 0.5
    barrier = threading.Barrier(2, timeout=60)

    def index(self, fragments):
        self.barrier.wait()
        return lambda queries, k, allowed: (
            (queries[:, None] + 1) % len(fragments),
            np.ones((len(queries), 1)),
        )


def test_two_workers_index_two_buffers_at_once(tmp_path):
    texts = [f"text number {n}" for n in range(200)]
    options = {
        "retriever": BarrierRetriever(),
        "buffer_size": 100,
        "routing": "random",
        "workers": 2,
    }
    folder = defrag.pack(
        [{"text": t} for t in texts], tmp_path / "out", tokenizer="bytes", chunk_size=64, **options
    )
    assert folder.report()["buffers"] == 2
