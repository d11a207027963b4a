// Epilogue: adds the result to the residual stream.

var<storage, read_write> residual: array<vec4f>;

fn epilogue(token: u32, quad: u32, value: vec4f) {
    residual[token * ALL_QUADS + quad] += value;
}
