"""Data sets, model files and chat rendering."""
