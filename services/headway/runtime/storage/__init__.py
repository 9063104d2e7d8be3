"""Run storage, the only durable truth about a run. Start at `run.py`."""
