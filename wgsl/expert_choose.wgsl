// Chooses each token's USED_EXPERTS best experts, weighs them by a softmax, and counts each expert's rows.

#include "step.wgsl"
#include "expert_rows.wgsl"

var<storage, read> router_logits: array<vec4f>;
var<storage, read_write> expert_counts: array<atomic<u32>>;  // 0 between layers
var<storage, read_write> choices: array<Choice>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let token = id.x;
    if token >= batch.tokens { return; }
#for k in range(USED_EXPERTS)
    var best{{ k }} = vec2f(-1e30, 0.0);  // a logit and its expert, in falling order
#endfor
    for (var quad = 0u; quad < EXPERTS / 4u; quad++) {
        let logits = router_logits[token * (EXPERTS / 4u) + quad];
#for i in range(4)
        {
            var sinking = vec2f(logits[{{ i }}], f32(4u * quad + {{ i }}u));
    #for k in range(USED_EXPERTS)
            if sinking.x > best{{ k }}.x { let displaced = best{{ k }}; best{{ k }} = sinking; sinking = displaced; }
    #endfor
        }
#endfor
    }

    var total = 0.0;
#for k in range(USED_EXPERTS)
    total += exp(best{{ k }}.x - best0.x);
#endfor
#for k in range(USED_EXPERTS)
    let expert{{ k }} = u32(best{{ k }}.y);
    choices[token * USED_EXPERTS + {{ k }}u] =
        Choice(expert{{ k }}, atomicAdd(&expert_counts[expert{{ k }}], 1u), exp(best{{ k }}.x - best0.x) / total);
#endfor
}
