"""A private local model for agents."""
