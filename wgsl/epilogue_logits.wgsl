// Epilogue: stores the logits.

var<storage, read_write> logits: array<vec4f>;

fn epilogue(token: u32, quad: u32, value: vec4f) {
    logits[token * ALL_QUADS + quad] = value;
}
