"""Turns a request into prompt tokens, and sampled tokens into events. `generation.py` is the entry point."""
