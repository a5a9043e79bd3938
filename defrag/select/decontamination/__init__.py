"""This package finds the documents that contain an item of an evaluation set (`--decontaminate`).

1. `files.py` reads the evaluation files, and `items.py` finds the items in their records.
2. `sentences.py` splits each item into sentences, and `letters.py` folds those to bare letters.
3. `index.py` weighs each sentence by its rarity among the items, and picks a few seeds of each item.
4. `search.py` scans documents for the seeds. Where it finds one, `evidence.py` measures what the
   text around it has of the item, and `verdict.py` decides whether that is a match.

`evaluation.py` joins these steps, and is all that the rest of defrag calls.
"""
