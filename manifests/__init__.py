"""The approved models."""
