// The fast path of sample.wgsl for a small top-k: lists the few candidates that can pass, and gives each a thread.

const NOT_SAMPLED = 0xFFFFFFFFu;  // the fast path does not apply
const MASS_UNITS = 16000000.0;    // fixed point: THREADS masses of at most 1 still fit a u32

var<workgroup> candidate_bins: array<u32, THREADS>;
var<workgroup> candidate_scores: array<f32, THREADS>;
var<workgroup> candidate_tokens: array<u32, THREADS>;

// The kth highest of the threads' maxima. At least k tokens reach it, and seldom many more.
fn candidate_threshold(k: u32, own_max: f32, thread: u32) -> f32 {
    candidate_scores[thread] = own_max;
    workgroupBarrier();
    var higher = vec4f();
    // The loop's end is hidden from the compiler, which would unroll it all.
    for (var first = 0u; first < max(THREADS, k); first += 8u) {
#for i in range(8)
        higher[{{ i % 4 }}] += f32(candidate_scores[first + {{ i }}u] > own_max);
#endfor
    }
    return max(-reduce_max(-own_max, dot(higher, vec4f(1.0)) < f32(k), thread), 0.5 * EXCLUDED);
}

// Lists the bins that reach the threshold, and returns their count. The list overflows past THREADS of them.
fn list_bins(maxima: OwnMaxima, threshold: f32, thread: u32) -> u32 {
    var reaching = array<u32, {{ (own_bins + 31) // 32 }}>();
#for i in range(own_bins)
    reaching[{{ i // 32 }}] |= u32(maxima[{{ i }}] >= threshold) << {{ i % 32 }}u;
#endfor
#for word in range((own_bins + 31) // 32)
    for (var left = reaching[{{ word }}]; left != 0u; left &= left - 1u) {
        candidate_bins[atomicAdd(&accumulator, 1u) % THREADS] = thread + ({{ 32 * word }}u + firstTrailingBit(left)) * THREADS;
    }
#endfor
    return take_accumulator(thread);
}

fn list_tokens(row: u32, bin_count: u32, threshold: f32, thread: u32) -> u32 {
    for (var task = thread; task < bin_count * BIN_QUADS; task += THREADS) {
        let quad = candidate_bins[task / BIN_QUADS] + task % BIN_QUADS * BINS;
        let score = score_quad(row, quad);
        for (var left = dot(vec4u(score >= vec4f(threshold)), vec4u(1u, 2u, 4u, 8u)); left != 0u; left &= left - 1u) {
            let place = atomicAdd(&accumulator, 1u) % THREADS;
            candidate_scores[place] = score[firstTrailingBit(left)];
            candidate_tokens[place] = quad * 4u + firstTrailingBit(left);
        }
    }
    return take_accumulator(thread);
}

fn sample_small_top_k(row: u32, maxima: OwnMaxima, own_max: f32, max_score: f32, thread: u32) -> u32 {
    let params = batch.samples[row];
    if params.top_k == 0u || params.top_k > THREADS / 2u { return NOT_SAMPLED; }
    let threshold = candidate_threshold(params.top_k, own_max, thread);
    let bin_count = list_bins(maxima, threshold, thread);
    if bin_count > THREADS { return NOT_SAMPLED; }
    let length = list_tokens(row, bin_count, threshold, thread);
    if length > THREADS { return NOT_SAMPLED; }

    let score = candidate_scores[thread];
    // The list's order varies from run to run, so masses are summed as integers, which no order changes.
    var count_above = 0u;
    var mass_above = 0u;
    var mass_with_ties = 0u;
    for (var other = 0u; other < length; other++) {
        let mass = u32(exp(candidate_scores[other] - max_score) * MASS_UNITS);
        count_above += u32(candidate_scores[other] > score);
        mass_above += select(0u, mass, candidate_scores[other] > score);
        mass_with_ties += select(0u, mass, candidate_scores[other] >= score);
    }
    let in_top_k = thread < length && count_above < params.top_k;
    let mass = reduce_max_u32(mass_with_ties, in_top_k, thread);
    let in_top_p = params.top_p >= 1.0 || f32(mass_above) < params.top_p * f32(mass);
    let passes = in_top_k && (score >= max_score || (in_top_p && score > max_score + params.log_min_p));
    let token = candidate_tokens[thread];
    return reduce_argmax(ArgMax(score + gumbel(params, vec4u(token)).x, token), passes, thread).token;
}
