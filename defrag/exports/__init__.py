"""This package writes a packed folder in the file formats that other trainers read.

formats.py lists the formats, part.py chooses the chunks of each output, and staging.py puts the
finished files in place. separators.py marks groups for trainers that cut attention at each EOS. The
other modules hold the writers. `defrag.api.export` calls them in turn.
"""
