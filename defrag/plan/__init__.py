"""The route and plan steps, which decide which fragments share a chunk.

`routing` divides the documents among buffers. `planner` then turns each buffer into a plan, which
is a table of spans (see `spans`). Start reading at `planner`.
"""
