// Samples one token under top-k, top-p and min-p, exactly and without sorting, by rejection sampling.
//
// It draws from the whole vocabulary, then measures the probability mass above the draw. If the draw fails the filters,
// so does every token below it, and it draws again from those above. The Gumbel noise stays the same, so the result is
// the best draw among the tokens that pass.

#include "sample_common.wgsl"
#include "sample_count.wgsl"
#include "reduce.wgsl"

var<storage, read> scores: array<vec4f>;
var<storage, read> bins: array<Bin>;
var<storage, read_write> last_sampled: array<u32>;
var<storage, read_write> sampled_tokens: array<SampledToken>;

const NEGLIGIBLE = 40.0;  // a token this far below the maximum is never drawn

fn score_quad(row: u32, quad: u32) -> vec4f {
    return scores[row * BINS * BIN_QUADS + quad];
}

// Thread t takes bins t, t + THREADS, and so on. Their loads are unrolled, so that all are in flight at once.
// One pass of the workgroup covers 256 bins of 32 tokens.
#set tokens_per_pass = 256 * 32
#set own_bins = (VOCAB + tokens_per_pass - 1) // tokens_per_pass
alias OwnMaxima = array<f32, {{ own_bins }}>;

fn own_bin(row: u32, bin: u32) -> Bin {
    if bin >= BINS { return Bin(NO_TOKEN.value, 0.0, NO_TOKEN.value, 0u); }
    return bins[row * BINS + bin];
}

#include "sample_top_k.wgsl"

// How many tokens score above the threshold, and their probability mass.
fn count_and_mass_above(row: u32, threshold: f32, max_score: f32, thread: u32) -> vec2f {
    var counts = vec4f();
    var masses = vec4f();
    for (var bin = thread; bin < BINS; bin += THREADS) {
        if bins[row * BINS + bin].max_score <= threshold { continue; }
#for i in range(8)
        let score{{ i }} = score_quad(row, bin + {{ i }}u * BINS);
        counts += vec4f(score{{ i }} > vec4f(threshold));
        masses += select(vec4f(), exp(score{{ i }} - max_score), score{{ i }} > vec4f(threshold));
#endfor
    }
    return reduce_sum(vec2f(dot(counts, vec4f(1.0)), dot(masses, vec4f(1.0))), thread);
}

fn draw_above(row: u32, threshold: f32, thread: u32) -> u32 {
    let params = batch.samples[row];
    var best = NO_TOKEN;
    for (var bin = thread; bin < BINS; bin += THREADS) {
        let summary = bins[row * BINS + bin];
        if summary.max_score <= threshold || summary.best_draw < best.value { continue; }
        if score_quad(row, summary.best_token / 4u)[summary.best_token % 4u] > threshold {
            best = argmax(best, ArgMax(summary.best_draw, summary.best_token));
            continue;
        }
        for (var quad = bin; quad < ALL_QUADS; quad += BINS) {
            let score = score_quad(row, quad);
            if max4(score) <= threshold { continue; }
            best = argmax(best, argmax_of_quad(select(vec4f(EXCLUDED), score + gumbel(params, tokens_of(quad)), score > vec4f(threshold)), quad));
        }
    }
    return reduce_argmax(best, true, thread).token;
}

// The highest threshold that k tokens exceed, found by bisection. Tokens tied with the kth stay in.
fn top_k_threshold(row: u32, k: f32, max_score: f32, thread: u32) -> f32 {
    var low = max_score - NEGLIGIBLE;
    var high = max_score;
    for (var halvings = 0u; halvings < 32u; halvings++) {
        // A low threshold skips few bins and is slow to count, so the search steps down from the maximum.
        let middle = max(0.5 * (low + high), high - max(0.5, 0.5 * (max_score - high)));
        let count = count_and_mass_above(row, middle, max_score, thread).x;
        if count < k { high = middle; } else { low = middle; }
        if count == k { break; }
    }
    return low;
}

var<workgroup> drawn_score: f32;

fn score_of(row: u32, token: u32, thread: u32) -> f32 {
    if thread == 0u { drawn_score = score_quad(row, token / 4u)[token % 4u]; }
    return workgroupUniformLoad(&drawn_score);
}

// The best draw among all tokens.
fn first_draw(row: u32, thread: u32) -> u32 {
    var best = NO_TOKEN;
#for i in range(own_bins)
    let bin{{ i }} = own_bin(row, thread + {{ i }}u * THREADS);
    best = argmax(best, ArgMax(bin{{ i }}.best_draw, bin{{ i }}.best_token));
#endfor
    return reduce_argmax(best, true, thread).token;
}

fn rejection_sample(row: u32, first: u32, max_score: f32, thread: u32) -> u32 {
    let params = batch.samples[row];
    var token = first;
    var score = score_of(row, token, thread);
    if score >= max_score { return token; }

    var threshold = EXCLUDED;
    var mass = 0.0;
    if params.top_k > 0u {
        threshold = top_k_threshold(row, f32(params.top_k), max_score, thread);
        mass = count_and_mass_above(row, threshold, max_score, thread).y;
    } else {
        for (var bin = thread; bin < BINS; bin += THREADS) {
            mass += bins[row * BINS + bin].mass * exp(bins[row * BINS + bin].max_score - max_score);
        }
        mass = reduce_sum(vec2f(mass), thread).x;
    }
    threshold = max(threshold, max_score + params.log_min_p);

    // This ends, since the threshold rises on every pass and the top token always passes.
    while score < max_score {
        if score > threshold {
            if params.top_p >= 1.0 { break; }
            if count_and_mass_above(row, score, max_score, thread).y < params.top_p * mass { break; }
            threshold = score;
        }
        // Rounding may have lifted the threshold to the maximum itself.
        token = draw_above(row, min(threshold, max_score - max(abs(max_score) * 1.2e-7, 1e-30)), thread);
        score = score_of(row, token, thread);
        if score <= threshold { break; }
    }
    return token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let params = batch.samples[row];
    var maxima: OwnMaxima;
    var own_max = NO_TOKEN.value;
#for i in range(own_bins)
    maxima[{{ i }}] = own_bin(row, thread + {{ i }}u * THREADS).max_score;
    own_max = max(own_max, maxima[{{ i }}]);
#endfor
    init_reduce(thread);
    let max_score = reduce_max(own_max, true, thread);
    let is_random = params.inverse_temperature > 0.0 && abs(max_score) < NOT_FINITE;
    var token = NOT_SAMPLED;
    if is_random { token = sample_small_top_k(row, maxima, own_max, max_score, thread); }
    if token == NOT_SAMPLED {
        token = first_draw(row, thread);
        if is_random { token = rejection_sample(row, token, max_score, thread); }
    }
    if thread > 0u { return; }

    token = min(token, VOCAB - 1u);
    last_sampled[params.slot] = token;
    let result = &sampled_tokens[batch.first_sample + row];
    result.serial = batch.serial;
    result.token = token;
    result.max_score = max_score;
    // A sample that follows a draft token is counted by sample_accept.wgsl, if that token is accepted.
    if params.draft_tokens == 0u { count_for_penalties(params, token); }
}
