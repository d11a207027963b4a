// The quick way to a token under a small top-k: list the few that can pass, and give each a thread.

const NO_SHORTLIST = 0xFFFFFFFFu;

var<workgroup> listed_scores: array<f32, THREADS>;
var<workgroup> listed_tokens: array<u32, THREADS>;
var<workgroup> list_length: atomic<u32>;
var<workgroup> last_ranked: atomic<u32>;
var<workgroup> settled_length: u32;
var<workgroup> list_bar: f32;

// At least k tokens reach the kth highest of the threads' peaks, and seldom many more.
fn lowest_listed(k: u32, own_peak: f32, thread: u32) -> f32 {
    listed_scores[thread] = own_peak;
    atomicStore(&list_length, 0u);
    atomicStore(&last_ranked, 0u);
    workgroupBarrier();
    var higher = vec4f();
    for (var first = 0u; first < THREADS; first += 32u) {
#for i in range(32)
        higher[{{ i % 4 }}] += f32(listed_scores[first + {{ i }}u] > own_peak);
#endfor
    }
    let rank = u32(dot(higher, vec4f(1.0)));
    if rank < k { atomicMax(&last_ranked, rank * THREADS + thread); }
    workgroupBarrier();
    if thread == 0u { list_bar = max(listed_scores[atomicLoad(&last_ranked) % THREADS], 0.5 * EXCLUDED); }
    return workgroupUniformLoad(&list_bar);
}

fn make_list(row: u32, bar: f32, own_peak: f32, thread: u32) -> u32 {
    // The bins to look into are marked first, so that threads do not take turns at waiting for memory.
    for (var first = thread; first < BINS && own_peak >= bar; first += 16u * THREADS) {
        var marked = 0u;
#for i in range(16)
        marked |= u32(first + {{ i }}u * THREADS < BINS && bins[row * BINS + min(first + {{ i }}u * THREADS, BINS - 1u)].peak >= bar) << {{ i }}u;
#endfor
        for (; marked != 0u; marked &= marked - 1u) {
            let bin = first + firstTrailingBit(marked) * THREADS;
            var reaching = 0u;
#for i in range(8)
            reaching |= dot(vec4u(score_quad(row, bin + {{ i }}u * BINS) >= vec4f(bar)), vec4u(1u, 2u, 4u, 8u)) << {{ 4 * i }}u;
#endfor
            for (; reaching != 0u; reaching &= reaching - 1u) {
                let bit = firstTrailingBit(reaching);
                let quad = bin + bit / 4u * BINS;
                let place = atomicAdd(&list_length, 1u);
                if place >= THREADS { break; }
                listed_scores[place] = score_quad(row, quad)[bit % 4u];
                listed_tokens[place] = quad * 4u + bit % 4u;
            }
        }
    }
    workgroupBarrier();
    if thread == 0u { settled_length = atomicLoad(&list_length); }
    return workgroupUniformLoad(&settled_length);
}

fn from_shortlist(row: u32, peak: f32, own_peak: f32, thread: u32) -> u32 {
    let choice = batch.choices[row];
    if choice.top_k == 0u || choice.top_k > THREADS / 2u { return NO_SHORTLIST; }
    let length = make_list(row, lowest_listed(choice.top_k, own_peak, thread), own_peak, thread);
    if length > THREADS { return NO_SHORTLIST; }

    let score = select(EXCLUDED, listed_scores[thread], thread < length);
    var above = vec2f();  // their count and their mass
    for (var other = 0u; other < length; other++) {
        above += select(vec2f(), vec2f(1.0, exp(listed_scores[other] - peak)), listed_scores[other] > score);
    }
    let in_top_k = thread < length && above.x < f32(choice.top_k);
    let mass = reduce(Tally(NOTHING.best, peak, vec2f(select(0.0, exp(score - peak), in_top_k))), thread).sums.x;

    var tally = NOTHING;
    if in_top_k && (score >= peak || (above.y < choice.top_p * mass && score > peak + choice.log_min_p)) {
        let token = listed_tokens[thread];
        tally.best = Best(score + gumbel(choice, vec4u(token)).x, token);
    }
    return reduce(tally, thread).best.token;
}
