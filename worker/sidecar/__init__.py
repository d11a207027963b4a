"""Runs the model in llama.cpp's llama-server, for machines with no GPU."""
