// Multiply-accumulate in f32: dequantizes an octet of weights, and multiplies it by eight f32 inputs.

alias Weights = Octet;

struct Input {
    low: vec4f,
    high: vec4f,
}

fn to_weights(format: QuantFormat, packed: Packed, octet: u32) -> Weights {
    return dequantize_octet(format, packed, octet);
}

fn to_input(low: vec4f, high: vec4f) -> Input {
    return Input(low, high);
}

fn add_half(w: mat4x4f, x: vec4f, sum: vec4f) -> vec4f {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sum))));
}

fn multiply_add(format: QuantFormat, w: Weights, x: Input, sum: vec4f) -> vec4f {
    return add_half(w.high, x.high, add_half(w.low, x.low, sum));
}
