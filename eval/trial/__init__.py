"""The parts of eval/train_trial.py."""
