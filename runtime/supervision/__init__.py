"""The supervisor, its children, and the pipes between them."""
