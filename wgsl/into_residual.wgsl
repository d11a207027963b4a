// Ends a product by adding it to the residual stream.

var<storage, read_write> residual: array<vec4f>;

fn finish(token: u32, quad: u32, product: vec4f) {
    residual[token * ALL_QUADS + quad] += product;
}
