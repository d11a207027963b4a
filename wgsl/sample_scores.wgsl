// Turns logits into scores (penalties, logit bias, token mask, temperature), and summarises each bin of them.
// A thread takes one quad of the vocabulary.

#include "sample_common.wgsl"

var<storage, read> logits: array<vec4f>;
var<storage, read> penalties: array<vec4u>;  // for each token: its bias as f16, then how often the reply has used it
var<storage, read> token_masks: array<u32>;
var<storage, read_write> scores: array<vec4f>;
var<storage, read_write> bins: array<Bin>;

// Tested by bits, because a compiler may assume that floats are never NaN.
fn is_finite(value: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(value) & vec4u(0x7F800000u)) != vec4u(0x7F800000u);
}

fn apply_penalties(params: SamplingParams, logit: vec4f, quad: u32) -> vec4f {
    let word = penalties[params.slot * ALL_QUADS + quad];
    let bias = vec4f(unpack2x16float(word.x).x, unpack2x16float(word.y).x, unpack2x16float(word.z).x, unpack2x16float(word.w).x);
    var count = vec4f(word >> vec4u(16u));
    // This sample is used only if the draft tokens before it are accepted, so they count as part of the reply.
    for (var back = 0u; back < params.draft_tokens; back++) {
        count += vec4f(tokens_of(quad) == vec4u(batch.entries[params.token_row - back].token.id));
    }
    let repeated = select(logit * params.repetition_penalty, logit / params.repetition_penalty, logit > vec4f());
    let repeated_logit = repeated - params.presence_penalty - params.frequency_penalty * count;
    return select(logit, repeated_logit, count > vec4f()) + bias;
}

fn score(params: SamplingParams, logit: vec4f, quad: u32) -> vec4f {
    var value = logit;
    if params.penalized != 0u { value = apply_penalties(params, logit, quad); }
    if params.inverse_temperature > 0.0 { value *= params.inverse_temperature; }
    var allowed = tokens_of(quad) < vec4u(VOCAB);
    if params.masked != 0u {
        let bits = vec4u(token_masks[params.slot * BINS + quad / 8u]) >> (tokens_of(quad) % 32u);
        allowed &= (bits & vec4u(1u)) == vec4u(1u);
    }
    return select(vec4f(NOT_FINITE), select(vec4f(EXCLUDED), value, allowed), is_finite(logit));
}

var<workgroup> quads: array<Bin, GROUP_BINS * BIN_QUADS>;

@compute @workgroup_size(GROUP_BINS, BIN_QUADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = id.z;
    let params = batch.samples[row];
    let quad = id.x + id.y * BINS;
    var own = vec4f(EXCLUDED);
    if quad < ALL_QUADS { own = score(params, logits[row * ALL_QUADS + quad], quad); }
    if id.x < BINS { scores[row * BINS * BIN_QUADS + quad] = own; }
    let draw = argmax_of_quad(own + gumbel(params, tokens_of(quad)), quad);
    quads[thread] = Bin(max4(own), dot(exp(own - max4(own)), vec4f(1.0)), draw.value, draw.token);
    workgroupBarrier();
    if id.y > 0u || id.x >= BINS { return; }

    var bin = quads[thread];
    for (var i = 1u; i < BIN_QUADS; i++) {
        let other = quads[thread + i * GROUP_BINS];
        let max_score = max(bin.max_score, other.max_score);
        let best = argmax(ArgMax(bin.best_draw, bin.best_token), ArgMax(other.best_draw, other.best_token));
        bin = Bin(max_score, bin.mass * exp(bin.max_score - max_score) + other.mass * exp(other.max_score - max_score), best.value, best.token);
    }
    bins[row * BINS + id.x] = bin;
}
