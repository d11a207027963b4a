// Loads and dequantizes a matrix's weights. A shard is a range of its quads that share a format and a buffer.
// Callers pass shards as constants, so the compiler keeps only the branches for their format.

#include "weight_layout.wgsl"

struct Shard {
    binding: u32,
    first_quad: u32,
    quads: u32,
    quad_stride: u32,
    format: QuantFormat,
}

#for shard in shards
var<storage, read> weights{{ loop.index0 }}: array<vec4u>;
const SHARD{{ loop.index0 }} = Shard({{ loop.index0 }}, {{ shard }});
#endfor

fn load_word(shard: Shard, index: u32) -> vec4u {
#if shards | length > 1
    if shard.binding == 1u { return weights1[index]; }
#endif
    return weights0[index];
}

// Four rows by eight columns, as stored. Fetching is apart from dequantizing, so that many loads can be in flight.
struct Packed {
    planes: array<vec4u, 8>,
    high: vec4u,
    sub_scales: vec4u,
    scales: vec4u,
}

// A quad past the shard's end reads as its last.
fn fetch(shard: Shard, quad: u32, octet: u32) -> Packed {
    let format = shard.format;
    let start = min(quad - shard.first_quad, shard.quads - 1u) * shard.quad_stride;
    var packed: Packed;
#for plane in range(8)
    if format.planes > {{ plane }}u { packed.planes[{{ plane }}] = load_word(shard, start + {{ plane }}u * OCTETS + octet); }
#endfor
    if format.high_bits > 0u { packed.high = load_word(shard, start + high_word(format, octet)); }
    if format.sub_scale_octets > 0u { packed.sub_scales = load_word(shard, start + sub_scale_word(format, octet)); }
    if format.planes <= Q8_0_PLANES { packed.scales = load_word(shard, start + scale_word(format, octet)); }
    return packed;
}

struct Pair {
    first: vec4f,
    second: vec4f,
}

fn unpack_pair(halves: vec4u) -> Pair {
    let a = unpack2x16float(halves.x);
    let b = unpack2x16float(halves.y);
    let c = unpack2x16float(halves.z);
    let d = unpack2x16float(halves.w);
    return Pair(vec4f(a.x, b.x, c.x, d.x), vec4f(a.y, b.y, c.y, d.y));
}

// The quants of half an octet, one byte a column.
fn quants(format: QuantFormat, packed: Packed, octet: u32, half: u32) -> vec4u {
    if format.planes == Q8_0_PLANES { return select(packed.planes[0], packed.planes[1], half == 1u); }
    let low = (packed.planes[0] >> vec4u(4u * half)) & vec4u(0x0F0F0F0Fu);
    let high_mask = ((1u << format.high_bits) - 1u) * 0x01010101u;
    return low | (((packed.high >> vec4u(high_shift(format, octet, half))) & vec4u(high_mask)) << vec4u(4u));
}

// The scale (`first`) and offset (`second`) of an octet's quants.
fn unpack_scales(format: QuantFormat, packed: Packed, octet: u32) -> Pair {
    if format.sub_scale_octets == 0u {
        let scale = unpack_pair(packed.scales >> vec4u(octet / 4u % 2u * 16u)).first;
        return Pair(scale, -f32(format.zero_point) * scale);
    }
    let scales = unpack_pair(packed.scales);
    if format.zero_point == 0u {
        let sub_scales = packed.sub_scales >> vec4u(octet / 4u % 2u * 16u);
        return Pair(scales.first * vec4f(sub_scales & vec4u(0xFFu)), -scales.second * vec4f((sub_scales >> vec4u(8u)) & vec4u(0xFFu)));
    }
    let scale = scales.first * vec4f(bitcast<vec4i>(packed.sub_scales << vec4u(24u - octet / 2u % 4u * 8u)) >> vec4u(24u));
    return Pair(scale, -f32(format.zero_point) * scale);
}

fn dequantize_half(quants: vec4u, scale_offset: Pair) -> mat4x4f {
    return mat4x4f(
#for byte in range(4)
        fma(vec4f((quants >> vec4u({{ 8 * byte }}u)) & vec4u(0xFFu)), scale_offset.first, scale_offset.second),
#endfor
    );
}

// Four rows by eight columns.
struct Octet {
    low: mat4x4f,
    high: mat4x4f,
}

fn dequantize_octet(format: QuantFormat, packed: Packed, octet: u32) -> Octet {
    let p = packed.planes;
    if format.planes == F32_PLANES {
        return Octet(
            mat4x4f(bitcast<vec4f>(p[0]), bitcast<vec4f>(p[1]), bitcast<vec4f>(p[2]), bitcast<vec4f>(p[3])),
            mat4x4f(bitcast<vec4f>(p[4]), bitcast<vec4f>(p[5]), bitcast<vec4f>(p[6]), bitcast<vec4f>(p[7])),
        );
    }
    if format.planes == F16_PLANES {
        let a = unpack_pair(p[0]);
        let b = unpack_pair(p[1]);
        let c = unpack_pair(p[2]);
        let d = unpack_pair(p[3]);
        return Octet(mat4x4f(a.first, a.second, b.first, b.second), mat4x4f(c.first, c.second, d.first, d.second));
    }
    let scale_offset = unpack_scales(format, packed, octet);
    return Octet(dequantize_half(quants(format, packed, octet, 0u), scale_offset), dequantize_half(quants(format, packed, octet, 1u), scale_offset));
}
