// What the kernels that choose a token share.
//
// A draw is the token whose score plus Gumbel noise is highest. The vocabulary is dealt out to BINS bins in quads, and
// a summary of each bin lets later passes skip most of it.

#include "step.wgsl"

const ALL_QUADS = (VOCAB + 3u) / 4u;
const BIN_QUADS = 8u;
const BINS = (ALL_QUADS + BIN_QUADS - 1u) / BIN_QUADS;
const EXCLUDED = -1e30;
const BROKEN = 1e30;  // the score of a logit that is not finite

struct Bin {
    @align(16) peak: f32,
    mass: f32,  // of exp(score - peak)
    best_draw: f32,
    best_token: u32,
}

struct Outcome {
    serial: u32,
    token: u32,
    peak: f32,
    logprob: f32,
    top_tokens: array<u32, TOP_LOGPROBS>,
    top_logprobs: array<f32, TOP_LOGPROBS>,
}

fn tokens_of(quad: u32) -> vec4u {
    return quad * 4u + vec4u(0u, 1u, 2u, 3u);
}

fn highest(v: vec4f) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

fn scramble(input: vec4u) -> vec4u {
    var x = (input ^ (input >> vec4u(16u))) * 0x7FEB352Du;
    x = (x ^ (x >> vec4u(15u))) * 0x846CA68Bu;
    return x ^ (x >> vec4u(16u));
}

fn gumbel(choice: Choice, tokens: vec4u) -> vec4f {
    if choice.inverse_temperature == 0.0 { return vec4f(); }
    let bits = scramble(scramble(tokens + choice.noise_key.x) ^ vec4u(choice.noise_key.y));
    let u = min((vec4f(bits) + 0.5) / 4294967296.0, vec4f(0.9999999));
    // Winners come from small u, where a GPU's log(1 - u) is too coarse.
    return -log(select(-log(1.0 - u), u * (1.0 + u * (0.5 + u / 3.0)), u < vec4f(0.03)));
}

struct Best {
    value: f32,
    token: u32,
}

fn better(a: Best, b: Best) -> Best {
    if b.value > a.value || (b.value == a.value && b.token < a.token) { return b; }
    return a;
}

fn best_of(values: vec4f, quad: u32) -> Best {
    let token = tokens_of(quad);
    return better(better(Best(values.x, token.x), Best(values.y, token.y)), better(Best(values.z, token.z), Best(values.w, token.w)));
}
