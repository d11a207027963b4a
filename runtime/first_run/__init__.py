"""The command `init`, which writes a first config."""

OTHER_PROVIDER = "other"
NO_MODEL = "none"
