"""The engine and the agent loop, in the caller's process."""
