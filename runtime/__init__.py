"""Command line, supervisor and model store."""
