// Multiplies an octet of quantised weights as integers, rounding its eight inputs on the spot.
// That is less work than converting 32 codes to floats, and it needs no dispatch before it.

#include "dots.wgsl"
#include "rounding.wgsl"

struct Weights {
    low: vec4u,
    high: vec4u,
    scaling: Pair,
}

struct Input {
    low: u32,
    high: u32,
    scale_and_sum: vec2f,
}

fn to_weights(format: Format, stored: Packed, octet: u32) -> Weights {
    return Weights(signed_codes(format, stored, octet, 0u), signed_codes(format, stored, octet, 1u), scaling(format, stored, octet));
}

fn to_input(low: vec4f, high: vec4f) -> Input {
    let peak = peak_of(larger_magnitudes(larger_magnitudes(vec4u(), low), high));
    let bytes = vec2u(round_to_bytes(low, peak), round_to_bytes(high, peak));
    return Input(bytes.x, bytes.y, peak * (1.0 / 127.0) * vec2f(1.0, f32(byte_sum(bytes.x) + byte_sum(bytes.y))));
}

fn multiply_add(format: Format, w: Weights, x: Input, sum: vec4f) -> vec4f {
    return add_scaled(format, dot_rows(w.high, x.high, dot_rows(w.low, x.low, vec4i())), w.scaling, x.scale_and_sum, sum);
}
