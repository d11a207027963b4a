"""The terminal chat, built on the library."""
