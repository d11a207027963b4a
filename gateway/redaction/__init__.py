"""Masks sensitive values in a request before it leaves, and restores them in the reply."""
