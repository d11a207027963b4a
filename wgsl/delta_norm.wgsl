// Norms and gates one head of one token, where delta.wgsl shared the head among workgroups.

#include "delta_ends.wgsl"

var<workgroup> squares: array<f32, QUADS>;

@compute @workgroup_size(QUADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) quad: u32) {
    let at = result_at(group.y, group.x, quad);
    let result = attended[at];
    let gate = output_gate(group.y, group.x, quad);
    squares[quad] = dot(result, result);
    workgroupBarrier();
    attended[at] = result * gate * norm_factor(0u);
}
