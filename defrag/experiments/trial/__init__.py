"""`trial` trains small models on several packings and compares their held-out losses.

Start with api.py, which reads a sample of the corpus and calls the rest:

- data.py makes the training corpus and the held-out texts from that sample.
- model.py has the transformer and its training loop, and chooses a size that fits the time.
- runs.py lists the arms (the packings that are compared), and trains and scores a model for each.
- verdict.py turns the scores into confidence intervals, advice and a plot.
"""
