"""The model's arithmetic on a WebGPU device."""
