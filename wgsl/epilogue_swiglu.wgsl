// Epilogue: SiLU(gate) * up, for a matrix whose rows alternate between gate and up.

var<storage, read_write> ffn_hidden: array<vec2f>;

fn epilogue(token: u32, quad: u32, value: vec4f) {
    let gate = value.xz;
    // WGSL leaves an overflowing exp undefined.
    ffn_hidden[token * ALL_QUADS + quad] = gate / (1.0 + exp(min(-gate, vec2f(80.0)))) * value.yw;
}
