// Multiply-accumulate in int8 (DP4A), quantizing each octet of inputs as it is read.
// That is less work than converting 32 quants to floats, and it needs no quantizing dispatch before it.

#include "int8_dot.wgsl"
#include "int8_quantize.wgsl"

struct Weights {
    low: vec4u,
    high: vec4u,
    scale_offset: Pair,
}

struct Input {
    low: u32,
    high: u32,
    scale_and_sum: vec2f,
}

fn to_weights(format: QuantFormat, packed: Packed, octet: u32) -> Weights {
    return Weights(signed_quants(format, packed, octet, 0u), signed_quants(format, packed, octet, 1u), unpack_scales(format, packed, octet));
}

fn to_input(low: vec4f, high: vec4f) -> Input {
    let amax = abs_max(max_magnitudes(max_magnitudes(vec4u(), low), high));
    let bytes = vec2u(quantize_int8(low, amax), quantize_int8(high, amax));
    return Input(bytes.x, bytes.y, amax * (1.0 / 127.0) * vec2f(1.0, f32(byte_sum(bytes.x) + byte_sum(bytes.y))));
}

fn multiply_add(format: QuantFormat, w: Weights, x: Input, sum: vec4f) -> vec4f {
    return add_scaled(format, dot_rows(w.high, x.high, dot_rows(w.low, x.low, vec4i())), w.scale_offset, x.scale_and_sum, sum);
}
