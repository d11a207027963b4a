"""Models behind HTTP: a target, its client, and that client's connections."""
