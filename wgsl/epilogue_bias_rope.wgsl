// Epilogue: adds a bias to queries, keys and values, and rotates the first two by RoPE, times ROPE_SCALE.

var<storage, read> bias: array<vec4f>;
var<storage, read> rope_cos_sin: array<vec4f>;  // for two pairs of dimensions
var<storage, read_write> output: array<vec4f>;

const HEAD_QUADS = HEAD_SIZE / 4u;

fn epilogue(token: u32, quad: u32, value: vec4f) {
    let x = value + bias[quad];
    let turn = ROPE_SCALE * rope_cos_sin[token * HEAD_QUADS + quad % HEAD_QUADS];
    let rotated = x * turn.xxzz + vec4f(-x.y, x.x, -x.w, x.z) * turn.yyww;
    output[token * ALL_QUADS + quad] = select(x, rotated, quad < (HEADS + KV_HEADS) * HEAD_QUADS);
}
