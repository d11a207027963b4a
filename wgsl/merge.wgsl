// Joins the splits of attention.wgsl for one head of one token. WAYS threads share out the splits of each quad.

#include "step.wgsl"

var<storage, read> split_sums: array<vec4f>;
var<storage, read> split_weights: array<vec2f>;
var<storage, read_write> attended: array<vec4f>;

const HEAD_QUADS = HEAD_SIZE / 4u;
const QUADS = 8u;  // of the head, for one workgroup

struct Part {
    sum: vec4f,
    peak: f32,
    total: f32,
}

var<workgroup> parts: array<Part, WAYS * QUADS>;

fn join(a: Part, b: Part) -> Part {
    let peak = max(a.peak, b.peak);
    let shares = exp2(vec2f(a.peak, b.peak) - peak);
    return Part(shares.x * a.sum + shares.y * b.sum, peak, shares.x * a.total + shares.y * b.total);
}

@compute @workgroup_size(QUADS, WAYS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) thread: vec3u) {
    let quad = group.x * QUADS + thread.x;
    let head = group.z * HEADS + group.y;
    let splits = batch.entries[group.z].token.position / batch.split_keys + 1u;
    var part = Part(vec4f(), -1e30, 0.0);
    for (var split = thread.y; split < splits; split += WAYS) {
        let index = head * batch.splits + split;
        let weights = split_weights[index];
        part = join(part, Part(split_sums[index * HEAD_QUADS + quad], weights.x, weights.y));
    }
    parts[thread.y * QUADS + thread.x] = part;
    workgroupBarrier();
    if thread.y > 0u { return; }
    for (var way = 1u; way < WAYS; way++) { part = join(part, parts[way * QUADS + thread.x]); }
    attended[head * HEAD_QUADS + quad] {{ "*=" if gated else "=" }} part.sum / part.total;
}
