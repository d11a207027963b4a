// Epilogue: adds an expert's bias.

var<storage, read> bias: array<vec4f>;
var<storage, read_write> output: array<vec4f>;

fn epilogue(row: u32, quad: u32, value: vec4f) {
    output[row * EXPERT_QUADS + quad % EXPERT_QUADS] = value + bias[quad];
}
