// Makes one embedding of a sequence's tokens: their mean or, unless `mean`, the first of them.

var<storage, read> sequences: array<vec2u>;  // each one's first token, and its count of tokens
var<storage, read> input: array<vec4f>;
var<storage, read_write> results: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let quad = id.x;
    if quad >= QUADS { return; }
    let first = sequences[id.y].x;
    let count = {{ "sequences[id.y].y" if mean else "1u" }};
    var sum = vec4f();
    for (var token = first; token < first + count; token++) { sum += input[token * QUADS + quad]; }
    results[id.y * QUADS + quad] = sum / f32(count);
}
