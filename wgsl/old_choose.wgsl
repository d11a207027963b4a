// Chooses one token under top-k, top-p and min-p, exactly and without sorting.
//
// It draws from everything, then checks how much mass lies above the draw. If the draw is outside the filters, so is
// everything below it, and it draws again from what is above. The noise stays the same, so the result is the best
// draw among the tokens that pass.

#include "sampling.wgsl"
#include "old_reduce.wgsl"

var<storage, read> scores: array<vec4f>;
var<storage, read> bins: array<Bin>;
var<storage, read_write> adjustments: array<u32>;
var<storage, read_write> last_chosen: array<u32>;
var<storage, read_write> outcomes: array<Outcome>;

const NEGLIGIBLE = 40.0;  // a token this far below the peak is never drawn

fn score_quad(row: u32, quad: u32) -> vec4f {
    return scores[row * BINS * BIN_QUADS + quad];
}

#if not compact
#include "old_shortlist.wgsl"
#endif

// How many tokens score more than the bar, and their mass.
fn survey(row: u32, bar: f32, peak: f32, thread: u32) -> vec2f {
    var counts = vec4f();
    var masses = vec4f();
    for (var bin = thread; bin < BINS; bin += THREADS) {
        if bins[row * BINS + bin].peak <= bar { continue; }
#for i in range(8)
        let score{{ i }} = score_quad(row, bin + {{ i }}u * BINS);
        counts += vec4f(score{{ i }} > vec4f(bar));
        masses += select(vec4f(), exp(score{{ i }} - peak), score{{ i }} > vec4f(bar));
#endfor
    }
    return reduce(Tally(NOTHING.best, peak, vec2f(dot(counts, vec4f(1.0)), dot(masses, vec4f(1.0)))), thread).sums;
}

fn draw_above(row: u32, bar: f32, thread: u32) -> u32 {
    let choice = batch.choices[row];
    var tally = NOTHING;
    for (var bin = thread; bin < BINS; bin += THREADS) {
        let summary = bins[row * BINS + bin];
        if summary.peak <= bar || summary.best_draw < tally.best.value { continue; }
        if score_quad(row, summary.best_token / 4u)[summary.best_token % 4u] > bar {
            tally.best = better(tally.best, Best(summary.best_draw, summary.best_token));
            continue;
        }
        for (var quad = bin; quad < ALL_QUADS; quad += BINS) {
            let score = score_quad(row, quad);
            if highest(score) <= bar { continue; }
            tally.best = better(tally.best, best_of(select(vec4f(EXCLUDED), score + gumbel(choice, tokens_of(quad)), score > vec4f(bar)), quad));
        }
    }
    return reduce(tally, thread).best.token;
}

// The highest bar that k tokens clear, found by halving. Tokens tied with the kth stay in.
fn top_k_bar(row: u32, k: f32, peak: f32, thread: u32) -> f32 {
    var low = peak - NEGLIGIBLE;
    var high = peak;
    for (var halvings = 0u; halvings < 32u; halvings++) {
        // A low bar makes a slow survey, so the search feels its way down from the peak.
        let middle = max(0.5 * (low + high), high - max(0.5, 0.5 * (peak - high)));
        let count = survey(row, middle, peak, thread).x;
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

fn filtered(row: u32, first_draw: u32, peak: f32, own_peak: f32, thread: u32) -> u32 {
    let choice = batch.choices[row];
    var token = first_draw;
    var score = score_of(row, token, thread);
    if score >= peak { return token; }
#if not compact
    let listed = from_shortlist(row, peak, own_peak, thread);
    if listed != NO_SHORTLIST { return listed; }
#endif

    var bar = EXCLUDED;
    var mass: f32;
    if choice.top_k > 0u {
        bar = top_k_bar(row, f32(choice.top_k), peak, thread);
        mass = survey(row, bar, peak, thread).y;
    } else {
        var tally = NOTHING;
        for (var bin = thread; bin < BINS; bin += THREADS) {
            tally.sums.y += bins[row * BINS + bin].mass * exp(bins[row * BINS + bin].peak - peak);
        }
        mass = reduce(tally, thread).sums.y;
    }
    bar = max(bar, peak + choice.log_min_p);

    // The bar rises every time round, and the peak always passes.
    while score < peak {
        if score > bar {
            if choice.top_p >= 1.0 { break; }
            if survey(row, score, peak, thread).y < choice.top_p * mass { break; }
            bar = score;
        }
        // Rounding may have lifted the bar to the peak itself.
        token = draw_above(row, min(bar, peak - max(abs(peak) * 1.2e-7, 1e-30)), thread);
        score = score_of(row, token, thread);
        if score <= bar { break; }
    }
    return token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let choice = batch.choices[row];
    var own = NOTHING;
#set at_once = 1 if compact else 16
    for (var first = thread; first < BINS; first += {{ at_once }}u * THREADS) {
#for i in range(at_once)
        let bin{{ i }} = bins[row * BINS + select(first, first + {{ i }}u * THREADS, first + {{ i }}u * THREADS < BINS)];
        own = combine(own, Tally(Best(bin{{ i }}.best_draw, bin{{ i }}.best_token), bin{{ i }}.peak, vec2f()));
#endfor
    }
    let all = reduce(own, thread);
    var token = all.best.token;
    if choice.inverse_temperature > 0.0 && abs(all.peak) < BROKEN { token = filtered(row, token, all.peak, own.peak, thread); }
    if thread > 0u { return; }

    token = min(token, VOCAB - 1u);
    last_chosen[choice.slot] = token;
    outcomes[row].serial = batch.serial;
    outcomes[row].token = token;
    outcomes[row].peak = all.peak;
    let uses = choice.slot * ALL_QUADS * 4u + token;
    if choice.adjusted != 0u && adjustments[uses] < 0xFFFF0000u { adjustments[uses] += 0x10000u; }
}
