// Ends a product by leaving it for a mixer to read.

var<storage, read_write> projected: array<vec4f>;

fn finish(token: u32, quad: u32, product: vec4f) {
    projected[token * ALL_QUADS + quad] = product;
}
