// The gated output norm for one head of one token, used when delta_net.wgsl splits a head among workgroups.

#include "delta_net_common.wgsl"

var<workgroup> squares: array<f32, QUADS>;

@compute @workgroup_size(QUADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) quad: u32) {
    let at = result_at(group.y, group.x, quad);
    let result = mixer_output[at];
    let gate = output_gate(group.y, group.x, quad);
    squares[quad] = dot(result, result);
    workgroupBarrier();
    mixer_output[at] = result * gate * inverse_rms(0u);
}
