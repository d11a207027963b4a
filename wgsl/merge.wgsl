// Joins the splits of attention for one head of one token. WAYS threads share out the splits of each quad,
// and then join by fours.

#include "step.wgsl"
#include "part.wgsl"

var<storage, read> split_sums: array<vec4f>;
var<storage, read> split_weights: array<vec2f>;
var<storage, read_write> attended: array<vec4f>;

const HEAD_QUADS = HEAD_SIZE / 4u;
const QUADS = 8u;  // of the head, for one workgroup

var<workgroup> parts: array<Part, WAYS * QUADS>;

@compute @workgroup_size(QUADS, WAYS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) thread: vec3u) {
    let quad = group.x * QUADS + thread.x;
    let head = group.z * HEADS + group.y;
    let splits = batch.entries[group.z].token.position / batch.split_keys + 1u;
    var part = NO_KEYS;
    for (var split = thread.y; split < splits; split += WAYS) {
        let index = head * batch.splits + split;
        let weights = split_weights[index];
        part = join(part, Part(split_sums[index * HEAD_QUADS + quad], weights.x, weights.y));
    }
    for (var left = WAYS / 4u; left > 0u; left /= 4u) {
        if thread.y >= left && thread.y < 4u * left { parts[thread.y * QUADS + thread.x] = part; }
        workgroupBarrier();
        if thread.y < left {
            for (var i = 1u; i < 4u; i++) { part = join(part, parts[(thread.y + i * left) * QUADS + thread.x]); }
        }
    }
    if thread.y > 0u { return; }
    attended[head * HEAD_QUADS + quad] {{ "*=" if gated else "=" }} part.sum / part.total;
}
