// Tested by bits, because a compiler may assume that floats are never NaN.
fn is_finite(value: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(value) & vec4u(0x7F800000u)) != vec4u(0x7F800000u);
}
