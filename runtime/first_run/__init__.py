"""The command `init`, which writes a first config."""
