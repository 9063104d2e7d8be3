"""The trainer: batches in, weights and checkpoints out."""
