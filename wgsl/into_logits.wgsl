// Ends a product by storing it as it is.

var<storage, read_write> logits: array<vec4f>;

alias Context = u32;

fn gather(token: u32, quad: u32) -> Context {
    return 0u;
}

fn finish(token: u32, quad: u32, product: vec4f, unused: Context) {
    logits[token * ALL_QUADS + quad] = product;
}
