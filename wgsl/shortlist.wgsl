// The quick way to a token under a small top-k: list the few that can pass, and give each a thread.

const NO_SHORTLIST = 0xFFFFFFFFu;

var<workgroup> listed_bins: array<u32, THREADS>;
var<workgroup> listed_scores: array<f32, THREADS>;
var<workgroup> listed_tokens: array<u32, THREADS>;

// At least k tokens reach the kth highest of the threads' peaks, and seldom many more.
fn lowest_listed(k: u32, own_peak: f32, thread: u32) -> f32 {
    listed_scores[thread] = own_peak;
    workgroupBarrier();
    var higher = vec4f();
    // The loop's end is hidden from the compiler, which would unroll it all.
    for (var first = 0u; first < max(THREADS, k); first += 8u) {
#for i in range(8)
        higher[{{ i % 4 }}] += f32(listed_scores[first + {{ i }}u] > own_peak);
#endfor
    }
    return max(-highest_of_all(-own_peak, dot(higher, vec4f(1.0)) < f32(k), thread), 0.5 * EXCLUDED);
}

// How many of the bins reach the bar. Past THREADS of them, the list is of no use.
fn list_bins(peaks: OwnPeaks, bar: f32, thread: u32) -> u32 {
    var reaching = array<u32, {{ (own_bins + 31) // 32 }}>();
#for i in range(own_bins)
    reaching[{{ i // 32 }}] |= u32(peaks[{{ i }}] >= bar) << {{ i % 32 }}u;
#endfor
#for word in range((own_bins + 31) // 32)
    for (var left = reaching[{{ word }}]; left != 0u; left &= left - 1u) {
        listed_bins[atomicAdd(&gathered, 1u) % THREADS] = thread + ({{ 32 * word }}u + firstTrailingBit(left)) * THREADS;
    }
#endfor
    return take_gathered(thread);
}

fn list_tokens(row: u32, bin_count: u32, bar: f32, thread: u32) -> u32 {
    for (var task = thread; task < bin_count * BIN_QUADS; task += THREADS) {
        let quad = listed_bins[task / BIN_QUADS] + task % BIN_QUADS * BINS;
        let score = score_quad(row, quad);
        for (var left = dot(vec4u(score >= vec4f(bar)), vec4u(1u, 2u, 4u, 8u)); left != 0u; left &= left - 1u) {
            let place = atomicAdd(&gathered, 1u) % THREADS;
            listed_scores[place] = score[firstTrailingBit(left)];
            listed_tokens[place] = quad * 4u + firstTrailingBit(left);
        }
    }
    return take_gathered(thread);
}

fn from_shortlist(row: u32, peaks: OwnPeaks, own_peak: f32, peak: f32, thread: u32) -> u32 {
    let choice = batch.choices[row];
    if choice.top_k == 0u || choice.top_k > THREADS / 2u { return NO_SHORTLIST; }
    let bar = lowest_listed(choice.top_k, own_peak, thread);
    let bin_count = list_bins(peaks, bar, thread);
    if bin_count > THREADS { return NO_SHORTLIST; }
    let length = list_tokens(row, bin_count, bar, thread);
    if length > THREADS { return NO_SHORTLIST; }

    let score = listed_scores[thread];
    // The list's order varies from run to run, so masses are summed as integers, which no order changes.
    var count_above = 0u;
    var mass_above = 0u;
    var mass_with_ties = 0u;
    for (var other = 0u; other < length; other++) {
        let mass = u32(exp(listed_scores[other] - peak) * 16000000.0);
        count_above += u32(listed_scores[other] > score);
        mass_above += select(0u, mass, listed_scores[other] > score);
        mass_with_ties += select(0u, mass, listed_scores[other] >= score);
    }
    let in_top_k = thread < length && count_above < choice.top_k;
    let mass = largest(mass_with_ties, in_top_k, thread);
    let in_top_p = choice.top_p >= 1.0 || f32(mass_above) < choice.top_p * f32(mass);
    let passes = in_top_k && (score >= peak || (in_top_p && score > peak + choice.log_min_p));
    let token = listed_tokens[thread];
    return best_of_all(Best(score + gumbel(choice, vec4u(token)).x, token), passes, thread).token;
}
