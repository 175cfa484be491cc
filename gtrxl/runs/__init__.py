"""Runs: the host loop around the trainer, with its checkpoints, loggers and progress."""
