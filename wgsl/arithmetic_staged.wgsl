// Multiplies a block of 32 quantised columns as integers, with inputs that stage.wgsl has rounded.

#include "dots.wgsl"

var<storage, read> staged_scales: array<vec2f>;

struct Weights {
    codes: array<vec4u, 8>,
    scales: Pair,
}

struct Input {
    low: vec4u,
    high: vec4u,
    scale_and_sum: vec2f,
}

// The scales of the block that starts at `octet`, moved to the front of their word.
fn block_scales(format: Format, stored: Packed, octet: u32) -> vec4u {
    return stored.scales >> vec4u(octet % octets_per_scale_word(format) / 4u * 16u);
}

fn dot_half(a: vec4u, b: vec4u, c: vec4u, d: vec4u, x: vec4u, sum: vec4i) -> vec4i {
    return dot_rows(d, x.w, dot_rows(c, x.z, dot_rows(b, x.y, dot_rows(a, x.x, sum))));
}

fn multiply_add(format: Format, w: Weights, x: Input, sum: vec4f) -> vec4f {
    let c = w.codes;
    let low = dot_half(c[0], c[1], c[2], c[3], x.low, vec4i());
    if format.scale_octets == 2u {
        let high = dot_half(c[4], c[5], c[6], c[7], x.high, vec4i());
        return fma(vec4f(low) * w.scales.first + vec4f(high) * w.scales.second, x.scale_and_sum.xxxx, sum);
    }
    return add_scaled(format, dot_half(c[4], c[5], c[6], c[7], x.high, low), w.scales, x.scale_and_sum, sum);
}
