"""The two implementations of WebGPU that we run on: wgpu, which always works, and Dawn, which has matrix cores."""
