// Packed int8 dot products (DP4A) of a quad's four rows with an input.

// Half an octet's quants, centred on 0 where the format has no offset.
fn signed_quants(format: QuantFormat, packed: Packed, octet: u32, half: u32) -> vec4u {
    let unsigned = quants(format, packed, octet, half);
    if format.zero_point == 0u { return unsigned; }
    return (unsigned + (128u - format.zero_point) * 0x01010101u) ^ vec4u(0x80808080u);
}

fn dot_rows(rows: vec4u, x: u32, sum: vec4i) -> vec4i {
    return sum + vec4i(dot4I8Packed(rows.x, x), dot4I8Packed(rows.y, x), dot4I8Packed(rows.z, x), dot4I8Packed(rows.w, x));
}

// `x` is the input's scale and its sum.
fn add_scaled(format: QuantFormat, dots: vec4i, scale_offset: Pair, x: vec2f, sum: vec4f) -> vec4f {
    let scaled = fma(vec4f(dots) * scale_offset.first, x.xxxx, sum);
    if format.zero_point > 0u { return scaled; }
    return fma(scale_offset.second, x.yyyy, scaled);
}
