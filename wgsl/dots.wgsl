// Integer dot products of a quad's rows.

// Half an octet's codes, centred on 0 where the format has no offset.
fn signed_codes(format: Format, stored: Packed, octet: u32, half: u32) -> vec4u {
    let unsigned = codes(format, stored, octet, half);
    if format.zero == 0u { return unsigned; }
    return (unsigned + (128u - format.zero) * 0x01010101u) ^ vec4u(0x80808080u);
}

fn dot_rows(rows: vec4u, x: u32, sum: vec4i) -> vec4i {
    return sum + vec4i(dot4I8Packed(rows.x, x), dot4I8Packed(rows.y, x), dot4I8Packed(rows.z, x), dot4I8Packed(rows.w, x));
}

// `x` is the input's scale and its sum.
fn add_scaled(format: Format, dots: vec4i, scaling: Pair, x: vec2f, sum: vec4f) -> vec4f {
    let scaled = fma(vec4f(dots) * scaling.first, x.xxxx, sum);
    if format.zero > 0u { return scaled; }
    return fma(scaling.second, x.yyyy, scaled);
}
