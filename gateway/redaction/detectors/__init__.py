"""Holds the detectors, one module for each family of values."""
