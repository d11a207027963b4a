// Multiply-accumulate in int8 (DP4A) over blocks of 32 columns, on inputs that norm_quantize.wgsl has quantized.

#include "int8_dot.wgsl"

var<storage, read> activation_scales: array<vec2f>;

struct Weights {
    quants: array<vec4u, 8>,
    scales: Pair,
}

struct Input {
    low: vec4u,
    high: vec4u,
    scales: vec2f,  // see activation_scales in norm_quantize.wgsl
}

// The scale and offset of the block that starts at `octet`, or the scales of its halves where those differ.
fn block_scales(format: QuantFormat, packed: Packed, octet: u32) -> Pair {
    let scale_offset = unpack_scales(format, packed, octet);
    if format.sub_scale_octets == 2u { return Pair(scale_offset.first, unpack_scales(format, packed, octet + 2u).first); }
    return scale_offset;
}

fn dot_half(a: vec4u, b: vec4u, c: vec4u, d: vec4u, x: vec4u, sum: vec4i) -> vec4i {
    return dot_rows(d, x.w, dot_rows(c, x.z, dot_rows(b, x.y, dot_rows(a, x.x, sum))));
}

fn multiply_add(format: QuantFormat, w: Weights, x: Input, sum: vec4f) -> vec4f {
    let c = w.quants;
    let low = dot_half(c[0], c[1], c[2], c[3], x.low, vec4i());
    if HALF_BLOCK_SCALES == 0u && format.sub_scale_octets != 2u {
        return add_scaled(format, dot_half(c[4], c[5], c[6], c[7], x.high, low), w.scales, x.scales, sum);
    }
    let high = dot_half(c[4], c[5], c[6], c[7], x.high, vec4i());
    if HALF_BLOCK_SCALES == 1u { return fma(vec4f(low) * x.scales.x + vec4f(high) * x.scales.y, w.scales.first, sum); }
    return fma(vec4f(low) * w.scales.first + vec4f(high) * w.scales.second, x.scales.xxxx, sum);
}
