// Quantizes activations to int8.

// The largest magnitude, compared as bits: a NaN then wins and reaches the scale, where rounding would have hidden it.
fn max_magnitudes(so_far: vec4u, x: vec4f) -> vec4u {
    return max(so_far, bitcast<vec4u>(abs(x)));
}

fn abs_max(magnitudes: vec4u) -> f32 {
    let pair = max(magnitudes.xy, magnitudes.zw);
    return bitcast<f32>(max(max(pair.x, pair.y), bitcast<u32>(1e-30f)));
}

const ROUNDING_MAGIC = 12582912.0;  // 1.5 * 2^23

// Adding ROUNDING_MAGIC leaves the nearest integer in the low byte, which is quicker than a conversion.
fn quantize_int8(x: vec4f, amax: f32) -> u32 {
    let bytes = bitcast<vec4u>(fma(x, vec4f(127.0 / amax), vec4f(ROUNDING_MAGIC))) & vec4u(0xFFu);
    return bytes.x | (bytes.y << 8u) | (bytes.z << 16u) | (bytes.w << 24u);
}

fn byte_sum(bytes: u32) -> i32 {
    return dot4I8Packed(bytes, 0x01010101u);
}
