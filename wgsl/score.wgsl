// Turns logits into scores (penalties, bias, mask, temperature) and summarises them. A thread takes one bin.

#include "sampling.wgsl"

var<storage, read> logits: array<vec4f>;
var<storage, read> adjustments: array<vec4u>;  // for each token: its bias as f16, then how often the reply has used it
var<storage, read> masks: array<u32>;
var<storage, read_write> scores: array<vec4f>;
var<storage, read_write> bins: array<Bin>;

// Tested by bits, because a compiler may assume that floats are never NaN.
fn is_finite(value: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(value) & vec4u(0x7F800000u)) != vec4u(0x7F800000u);
}

fn adjusted(choice: Choice, logit: vec4f, quad: u32) -> vec4f {
    let word = adjustments[choice.slot * ALL_QUADS + quad];
    let bias = vec4f(unpack2x16float(word.x).x, unpack2x16float(word.y).x, unpack2x16float(word.z).x, unpack2x16float(word.w).x);
    let uses = vec4f(word >> vec4u(16u));
    let repeated = select(logit * choice.repetition_penalty, logit / choice.repetition_penalty, logit > vec4f());
    let penalised = repeated - choice.presence_penalty - choice.frequency_penalty * uses;
    return select(logit, penalised, uses > vec4f()) + bias;
}

fn score(choice: Choice, logit: vec4f, quad: u32) -> vec4f {
    var value = logit;
    if choice.adjusted != 0u { value = adjusted(choice, logit, quad); }
    if choice.inverse_temperature > 0.0 { value *= choice.inverse_temperature; }
    var allowed = tokens_of(quad) < vec4u(VOCAB);
    if choice.masked != 0u {
        let bits = vec4u(masks[choice.slot * BINS + quad / 8u]) >> (tokens_of(quad) % 32u);
        allowed &= (bits & vec4u(1u)) == vec4u(1u);
    }
    return select(vec4f(BROKEN), select(vec4f(EXCLUDED), value, allowed), is_finite(logit));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= BINS { return; }
    let choice = batch.choices[id.y];
    var peak = EXCLUDED;
    var best = Best(EXCLUDED, 0u);
    // Past the end of the vocabulary the last quad is read again, and excluded.
#for i in range(8)
    let quad{{ i }} = id.x + {{ i }}u * BINS;
    let logit{{ i }} = logits[id.y * ALL_QUADS + min(quad{{ i }}, ALL_QUADS - 1u)];
#endfor
#for i in range(8)
    var score{{ i }} = vec4f(EXCLUDED);
    if quad{{ i }} < ALL_QUADS { score{{ i }} = score(choice, logit{{ i }}, quad{{ i }}); }
    scores[id.y * BINS * BIN_QUADS + quad{{ i }}] = score{{ i }};
    peak = max(peak, highest(score{{ i }}));
    best = better(best, best_of(score{{ i }} + gumbel(choice, quad{{ i }}), quad{{ i }}));
#endfor
    var mass = vec4f();
#for i in range(8)
    mass += exp(score{{ i }} - peak);
#endfor
    bins[id.y * BINS + id.x] = Bin(peak, dot(mass, vec4f(1.0)), best.value, best.token);
}
