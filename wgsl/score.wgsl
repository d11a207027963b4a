// Turns logits into scores (penalties, bias, mask, temperature) and summarises them. A thread takes one quad.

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

var<workgroup> quads: array<Bin, GROUP_BINS * BIN_QUADS>;

@compute @workgroup_size(GROUP_BINS, BIN_QUADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = id.z;
    let choice = batch.choices[row];
    let quad = id.x + id.y * BINS;
    var own = vec4f(EXCLUDED);
    if quad < ALL_QUADS { own = score(choice, logits[row * ALL_QUADS + quad], quad); }
    if id.x < BINS { scores[row * BINS * BIN_QUADS + quad] = own; }
    let draw = best_of(own + gumbel(choice, tokens_of(quad)), quad);
    quads[thread] = Bin(highest(own), dot(exp(own - highest(own)), vec4f(1.0)), draw.value, draw.token);
    workgroupBarrier();
    if id.y > 0u || id.x >= BINS { return; }

    var bin = quads[thread];
    for (var i = 1u; i < BIN_QUADS; i++) {
        let other = quads[thread + i * GROUP_BINS];
        let peak = max(bin.peak, other.peak);
        let best = better(Best(bin.best_draw, bin.best_token), Best(other.best_draw, other.best_token));
        bin = Bin(peak, bin.mass * exp(bin.peak - peak) + other.mass * exp(other.peak - peak), best.value, best.token);
    }
    bins[row * BINS + id.x] = bin;
}
