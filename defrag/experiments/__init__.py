"""`compare` and `trial` measure what a packing is worth. No step of the pipeline imports them."""
