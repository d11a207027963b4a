"""llama-server as the engine, for machines with no GPU."""
