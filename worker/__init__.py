"""The engine: from a request to events, on one WebGPU device."""
