// Ends a product by adding it to the residual stream.

var<storage, read_write> residual: array<vec4f>;

alias Context = vec4f;

fn gather(token: u32, quad: u32) -> Context {
    return residual[token * ALL_QUADS + quad];
}

fn finish(token: u32, quad: u32, product: vec4f, before: Context) {
    residual[token * ALL_QUADS + quad] = before + product;
}
