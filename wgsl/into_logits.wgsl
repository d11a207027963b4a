// Ends a product by storing it as it is.

var<storage, read_write> logits: array<vec4f>;

fn finish(token: u32, quad: u32, product: vec4f) {
    logits[token * ALL_QUADS + quad] = product;
}
