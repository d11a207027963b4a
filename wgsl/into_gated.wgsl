// Ends the product whose rows alternate between gate and up with SiLU(gate) * up.

var<storage, read_write> gated: array<vec2f>;

alias Context = u32;

fn gather(token: u32, quad: u32) -> Context {
    return 0u;
}

fn finish(token: u32, quad: u32, product: vec4f, unused: Context) {
    let gate = product.xz;
    // WGSL leaves an overflowing exp undefined.
    gated[token * ALL_QUADS + quad] = gate / (1.0 + exp(min(-gate, vec2f(80.0)))) * product.yw;
}
