"""This package works out what a trainer is given: the layout of rows, masking, and the order of chunks.

It uses numpy and never torch, so that the exports can share it with `defrag.training`.
"""
