// Prepares one head of one token for gated attention: an RMS norm of each query and key, then RoPE and the KV cache
// write. A query's gate is left in `mixer_output`, where the attention kernel multiplies it by its result.

#include "step.wgsl"
#include "epilogue_rope_kv.wgsl"
#include "sigmoid.wgsl"

var<storage, read> projected: array<f32>;  // each head's query and gate, then the keys, then the values
var<storage, read> norms: array<f32>;      // for queries, then for keys
var<storage, read_write> mixer_output: array<vec4f>;

var<workgroup> squares: array<f32, HEAD_QUADS>;

fn projected_at(at: vec4u) -> vec4f {
    return vec4f(projected[at.x], projected[at.y], projected[at.z], projected[at.w]);
}

@compute @workgroup_size(HEAD_QUADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) quad: u32) {
    let head = group.x;
    let token = group.y;
    let start = (token * 2u * (HEADS + KV_HEADS) + head + min(head, HEADS)) * HEAD_SIZE;
    let in_order = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let is_value = head >= HEADS + KV_HEADS;
    // Dimensions that rotate together are made neighbours, in queries and keys alike, which changes no score.
    let dimensions = select(in_order / 2u + in_order % 2u * (ROTARY_DIM / 2u), in_order, is_value || 4u * quad >= ROTARY_DIM);
    var x = projected_at(start + dimensions);
    if head < HEADS {
        mixer_output[(token * HEADS + head) * HEAD_QUADS + quad] = sigmoid(projected_at(start + HEAD_SIZE + in_order));
    }
    if !is_value {
        let at = select(0u, HEAD_SIZE, head >= HEADS) + dimensions;
        let weights = vec4f(norms[at.x], norms[at.y], norms[at.z], norms[at.w]);
        squares[quad] = dot(x, x);
        workgroupBarrier();
        var sum = 0.0;
        for (var i = 0u; i < HEAD_QUADS; i++) { sum += squares[i]; }
        x *= weights * inverseSqrt(sum / f32(HEAD_SIZE) + EPSILON);
    }
    epilogue(token, head * HEAD_QUADS + quad, x);
}
