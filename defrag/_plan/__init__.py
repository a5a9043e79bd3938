"""The packing core: turn buffers of documents into tables of spans."""
