"""The model as the engine and the trainer run it."""
