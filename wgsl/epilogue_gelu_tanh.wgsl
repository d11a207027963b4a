// Epilogue: adds a bias, and applies GELU's tanh approximation, written as the sigmoid that it equals.

#include "epilogue_bias_common.wgsl"

fn activate(previous: vec4f, x: vec4f) -> vec4f {
    let exponent = -1.5957691216 * (x + 0.044715 * x * x * x);
    // WGSL leaves an overflowing exp undefined.
    return x / (1.0 + exp(min(exponent, vec4f(80.0))));
}
