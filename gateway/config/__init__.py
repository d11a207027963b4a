"""The config file: its tables, and the reader that names every mistake in them."""
