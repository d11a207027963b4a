// Ends the product whose rows alternate between gate and up with SiLU(gate) * up.

var<storage, read_write> gated: array<vec2f>;

fn finish(token: u32, quad: u32, product: vec4f) {
    let gate = product.xz;
    // WGSL leaves an overflowing exp undefined.
    gated[token * ALL_QUADS + quad] = gate / (1.0 + exp(min(-gate, vec2f(80.0)))) * product.yw;
}
