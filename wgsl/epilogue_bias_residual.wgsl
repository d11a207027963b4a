// Epilogue: adds a bias, and accumulates into the output.

#include "epilogue_bias_common.wgsl"

fn activate(previous: vec4f, x: vec4f) -> vec4f { return previous + x; }
