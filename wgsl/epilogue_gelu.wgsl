// Epilogue: adds a bias, and applies the exact GELU.

#include "epilogue_bias_common.wgsl"

// WGSL has no erf. This is Abramowitz and Stegun's 7.1.26, which is right to 1.5e-7, for x >= 0.
fn erfc(x: vec4f) -> vec4f {
    let t = 1.0 / (1.0 + 0.3275911 * x);
    return t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))) * exp(-x * x);
}

fn activate(previous: vec4f, x: vec4f) -> vec4f {
    let tail = 0.5 * erfc(abs(x) * 0.70710678);
    return x * select(tail, 1.0 - tail, x > vec4f());
}
