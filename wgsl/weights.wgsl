// Reads a matrix. A piece is a run of its quads that share a format and a buffer.
// Callers pass pieces as constants, so the compiler keeps only the branches for their format.

#include "format.wgsl"

struct Piece {
    binding: u32,
    first_quad: u32,
    quads: u32,
    stripe: u32,
    format: Format,
}

#for piece in pieces
var<storage, read> weights{{ loop.index0 }}: array<vec4u>;
const PIECE{{ loop.index0 }} = Piece({{ loop.index0 }}, {{ piece }});
#endfor

fn word(piece: Piece, index: u32) -> vec4u {
#if pieces | length > 1
    if piece.binding == 1u { return weights1[index]; }
#endif
    return weights0[index];
}

// Four rows by eight columns, as stored. Fetching apart from decoding lets a kernel have many loads under way.
struct Packed {
    planes: array<vec4u, 8>,
    high: vec4u,
    factors: vec4u,
    scales: vec4u,
}

// A quad past the piece's end reads as its last.
fn fetch(piece: Piece, quad: u32, octet: u32) -> Packed {
    let format = piece.format;
    let stripe = min(quad - piece.first_quad, piece.quads - 1u) * piece.stripe;
    var stored: Packed;
#for plane in range(8)
    if format.planes > {{ plane }}u { stored.planes[{{ plane }}] = word(piece, stripe + {{ plane }}u * OCTETS + octet); }
#endfor
    if format.high_bits > 0u { stored.high = word(piece, stripe + high_word(format, octet)); }
    if format.factor_octets > 0u { stored.factors = word(piece, stripe + factor_word(format, octet)); }
    if format.planes <= 2u { stored.scales = word(piece, stripe + scale_word(format, octet)); }
    return stored;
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

// The codes of half an octet, one byte a column.
fn codes(format: Format, stored: Packed, octet: u32, half: u32) -> vec4u {
    if format.planes == 2u { return select(stored.planes[0], stored.planes[1], half == 1u); }
    let low = (stored.planes[0] >> vec4u(4u * half)) & vec4u(0x0F0F0F0Fu);
    let high_mask = ((1u << format.high_bits) - 1u) * 0x01010101u;
    return low | (((stored.high >> vec4u(high_shift(format, octet, half))) & vec4u(high_mask)) << vec4u(4u));
}

// The scale and offset of an octet's codes.
fn scaling(format: Format, stored: Packed, octet: u32) -> Pair {
    if format.factor_octets == 0u {
        let scale = unpack_pair(stored.scales >> vec4u(octet / 4u % 2u * 16u)).first;
        return Pair(scale, -f32(format.zero) * scale);
    }
    let scales = unpack_pair(stored.scales);
    if format.zero == 0u {
        let factors = stored.factors >> vec4u(octet / 4u % 2u * 16u);
        return Pair(scales.first * vec4f(factors & vec4u(0xFFu)), -scales.second * vec4f((factors >> vec4u(8u)) & vec4u(0xFFu)));
    }
    let scale = scales.first * vec4f(bitcast<vec4i>(stored.factors << vec4u(24u - octet / 2u % 4u * 8u)) >> vec4u(24u));
    return Pair(scale, -f32(format.zero) * scale);
}

fn dequantize(codes: vec4u, scaling: Pair) -> mat4x4f {
    return mat4x4f(
#for byte in range(4)
        fma(vec4f((codes >> vec4u({{ 8 * byte }}u)) & vec4u(0xFFu)), scaling.first, scaling.second),
#endfor
    );
}

// Four rows by eight columns.
struct Octet {
    low: mat4x4f,
    high: mat4x4f,
}

fn decode(format: Format, stored: Packed, octet: u32) -> Octet {
    let p = stored.planes;
    if format.planes == 8u {
        return Octet(
            mat4x4f(bitcast<vec4f>(p[0]), bitcast<vec4f>(p[1]), bitcast<vec4f>(p[2]), bitcast<vec4f>(p[3])),
            mat4x4f(bitcast<vec4f>(p[4]), bitcast<vec4f>(p[5]), bitcast<vec4f>(p[6]), bitcast<vec4f>(p[7])),
        );
    }
    if format.planes == 4u {
        let a = unpack_pair(p[0]);
        let b = unpack_pair(p[1]);
        let c = unpack_pair(p[2]);
        let d = unpack_pair(p[3]);
        return Octet(mat4x4f(a.first, a.second, b.first, b.second), mat4x4f(c.first, c.second, d.first, d.second));
    }
    let both = scaling(format, stored, octet);
    return Octet(dequantize(codes(format, stored, octet, 0u), both), dequantize(codes(format, stored, octet, 1u), both));
}
