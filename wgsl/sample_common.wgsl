// Types and helpers shared by the sampling kernels.
//
// A draw is the token whose score plus Gumbel noise is highest (the Gumbel-max trick). Quad q of the vocabulary belongs
// to bin q % BINS, and a summary of each bin lets later passes skip most of the vocabulary.

#include "step.wgsl"

const ALL_QUADS = (VOCAB + 3u) / 4u;
const BIN_QUADS = 8u;
const BINS = (ALL_QUADS + BIN_QUADS - 1u) / BIN_QUADS;
const EXCLUDED = -1e30;  // the score of a masked token
const NOT_FINITE = 1e30;  // the score of a logit that is not finite

struct Bin {
    @align(16) max_score: f32,
    mass: f32,  // of exp(score - max_score)
    best_draw: f32,
    best_token: u32,
}

struct SampledToken {
    serial: u32,
    token: u32,
    max_score: f32,
    logprob: f32,
    top_tokens: array<u32, TOP_LOGPROBS>,
    top_logprobs: array<f32, TOP_LOGPROBS>,
}

fn tokens_of(quad: u32) -> vec4u {
    return quad * 4u + vec4u(0u, 1u, 2u, 3u);
}

fn max4(v: vec4f) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

fn hash(input: vec4u) -> vec4u {
    var x = (input ^ (input >> vec4u(16u))) * 0x7FEB352Du;
    x = (x ^ (x >> vec4u(15u))) * 0x846CA68Bu;
    return x ^ (x >> vec4u(16u));
}

fn gumbel(params: SamplingParams, tokens: vec4u) -> vec4f {
    if params.inverse_temperature == 0.0 { return vec4f(); }
    let bits = hash(hash(tokens + params.noise_key.x) ^ vec4u(params.noise_key.y));
    let u = min((vec4f(bits) + 0.5) / 4294967296.0, vec4f(0.9999999));
    // Winners come from small u, where a GPU's log(1 - u) is too coarse.
    return -log(select(-log(1.0 - u), u * (1.0 + u * (0.5 + u / 3.0)), u < vec4f(0.03)));
}

struct ArgMax {
    value: f32,
    token: u32,
}

fn argmax(a: ArgMax, b: ArgMax) -> ArgMax {
    if b.value > a.value || (b.value == a.value && b.token < a.token) { return b; }
    return a;
}

fn argmax_of_quad(values: vec4f, quad: u32) -> ArgMax {
    let token = tokens_of(quad);
    return argmax(argmax(ArgMax(values.x, token.x), ArgMax(values.y, token.y)), argmax(ArgMax(values.z, token.z), ArgMax(values.w, token.w)));
}
