"""`trial` trains models on several packings and compares their held-out losses.

Start with api.py, which reads a sample of the corpus and calls the rest:

- arms.py lists the packings that are compared, and divides each into optimizer steps.
- trainees.py has the two kinds of model: transformer.py's, from scratch, and a pretrained one.
- sizing.py chooses a model, a step and an amount of data that fit the time.
- corpus.py and held_out.py make the training corpus and the held-out texts from the sample.
- runs.py trains a model for each arm and seed, with training.py, and scores it with scoring.py.
- verdict.py turns the scores into confidence intervals and advice, and plot.py draws them.
"""
