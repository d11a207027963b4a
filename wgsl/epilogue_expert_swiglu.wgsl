// Epilogue: an expert's bias and gpt-oss's clamped SwiGLU, for rows that alternate between gate and up.

#include "sigmoid.wgsl"

var<storage, read> bias: array<vec4f>;
var<storage, read_write> output: array<vec2f>;

fn epilogue(row: u32, quad: u32, value: vec4f) {
    let x = min(value + bias[quad], vec4f(SWIGLU_LIMIT));
    let gate = x.xz * sigmoid(SWIGLU_ALPHA * x).xz;
    output[row * EXPERT_QUADS + quad % EXPERT_QUADS] = gate * (max(x.yw, vec2f(-SWIGLU_LIMIT)) + 1.0);
}
