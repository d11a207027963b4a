// Merges the partial results of split-K attention for one head of one token.
// SPLIT_THREADS threads divide the splits of each quad, and then reduce four to one.

#include "step.wgsl"
#include "online_softmax.wgsl"

var<storage, read> partial_outputs: array<vec4f>;
var<storage, read> partial_stats: array<vec2f>;
var<storage, read_write> mixer_output: array<vec4f>;

const HEAD_QUADS = HEAD_SIZE / 4u;
const QUADS = 8u;  // of the head, for one workgroup

var<workgroup> states: array<SoftmaxState, SPLIT_THREADS * QUADS>;

@compute @workgroup_size(QUADS, SPLIT_THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) thread: vec3u) {
    let quad = group.x * QUADS + thread.x;
    let head = group.z * HEADS + group.y;
    let splits = batch.entries[group.z].token.position / batch.split_keys + 1u;
    var state = EMPTY_STATE;
    for (var split = thread.y; split < splits; split += SPLIT_THREADS) {
        let index = head * batch.splits + split;
        let stats = partial_stats[index];
        state = merge_states(state, SoftmaxState(partial_outputs[index * HEAD_QUADS + quad], stats.x, stats.y));
    }
    for (var stride = SPLIT_THREADS / 4u; stride > 0u; stride /= 4u) {
        if thread.y >= stride && thread.y < 4u * stride { states[thread.y * QUADS + thread.x] = state; }
        workgroupBarrier();
        if thread.y < stride {
            for (var i = 1u; i < 4u; i++) { state = merge_states(state, states[(thread.y + i * stride) * QUADS + thread.x]); }
        }
    }
    if thread.y > 0u { return; }
    mixer_output[head * HEAD_QUADS + quad] {{ "*=" if gated else "=" }} state.sum / state.row_sum;
}
