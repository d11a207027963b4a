"""One pure codec for each HTTP protocol."""
