"""Between conversations and tokens."""
