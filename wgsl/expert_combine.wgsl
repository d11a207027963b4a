// Adds the weighted outputs of one token's experts to the residual stream, and clears the counts for the next layer.

#include "expert_rows.wgsl"

var<storage, read> choices: array<Choice>;
var<storage, read> input: array<vec4f>;
var<storage, read_write> residual: array<vec4f>;
var<storage, read_write> expert_counts: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        var sum = vec4f();
#for k in range(USED_EXPERTS)
        let choice{{ k }} = choices[group.x * USED_EXPERTS + {{ k }}u];
        sum += choice{{ k }}.weight * input[choice{{ k }}.row * QUADS + quad];
#endfor
        residual[group.x * QUADS + quad] += sum;
    }
    if group.x == 0u {
        for (var expert = thread; expert < EXPERTS; expert += THREADS) { expert_counts[expert] = 0u; }
    }
}
