// Dequantizes weights to f16, with the columns of an octet in the order of mma_activations.wgsl.

#include "weights.wgsl"

// Takes the quants in bytes 0 and 2. An integer that is written into the mantissa of 1024.0 needs no conversion.
fn dequantize_f16x2(format: QuantFormat, quants: u32, scale: f16, offset: f16) -> u32 {
    let values = bitcast<vec2h>((quants & 0x00FF00FFu) | 0x64006400u) - f16(1024u + format.zero_point);
    return bitcast<u32>(select(fma(values, vec2h(scale), vec2h(offset)), values * scale, format.zero_point > 0u));
}

// Four rows by eight columns, as one word for each row.
fn dequantize_rows(format: QuantFormat, packed: Packed, octet: u32) -> array<vec4u, 4> {
    var rows: array<vec4u, 4>;
    if format.planes == F32_PLANES {
        let floats = dequantize_octet(format, packed, octet);
#for r in range(4)
        rows[{{ r }}] = pack_f16x8(transpose(floats.low)[{{ r }}].xzyw, transpose(floats.high)[{{ r }}].xzyw);
#endfor
    } else if format.planes == F16_PLANES {
        let p = packed.planes;
#for r in range(4)
        rows[{{ r }}] = vec4u(
            bitcast<vec2u>(bitcast<vec4h>(vec2u(p[0][{{ r }}], p[1][{{ r }}])).xzyw),
            bitcast<vec2u>(bitcast<vec4h>(vec2u(p[2][{{ r }}], p[3][{{ r }}])).xzyw),
        );
#endfor
    } else {
        let low = quants(format, packed, octet, 0u);
        let high = quants(format, packed, octet, 1u);
        let scale_offset = unpack_scales(format, packed, octet);
        let scale = vec4h(scale_offset.first);
        let offset = vec4h(scale_offset.second);
#for r in range(4)
        rows[{{ r }}] = vec4u(
            dequantize_f16x2(format, low[{{ r }}], scale[{{ r }}], offset[{{ r }}]),
            dequantize_f16x2(format, low[{{ r }}] >> 8u, scale[{{ r }}], offset[{{ r }}]),
            dequantize_f16x2(format, high[{{ r }}], scale[{{ r }}], offset[{{ r }}]),
            dequantize_f16x2(format, high[{{ r }}] >> 8u, scale[{{ r }}], offset[{{ r }}]),
        );
#endfor
    }
    return rows;
}
