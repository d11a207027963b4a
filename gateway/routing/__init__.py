"""Chooses who answers a request, makes the calls, and falls back."""
