"""The config file: the reader that turns it into typed tables and reports every mistake."""
