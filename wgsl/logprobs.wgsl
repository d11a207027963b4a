// The log-probabilities of the chosen token and of the likeliest ones, from the logits as the model gave them.

#include "sampling.wgsl"
#include "reduce.wgsl"

var<storage, read> logits: array<vec4f>;
var<storage, read_write> outcomes: array<Outcome>;

fn logit_quad(row: u32, quad: u32) -> vec4f {
    return select(vec4f(EXCLUDED), logits[row * ALL_QUADS + quad], tokens_of(quad) < vec4u(VOCAB));
}

// The best of a bin's worth of quads that ranks after `taken`.
fn best_after(row: u32, first_quad: u32, stride: u32, taken: Best) -> Best {
    var best = NOTHING;
    for (var quad = first_quad; quad < ALL_QUADS; quad += stride) {
        let logit = logit_quad(row, quad);
        let later = (logit < vec4f(taken.value)) | ((logit == vec4f(taken.value)) & (tokens_of(quad) > vec4u(taken.token)));
        best = better(best, best_of(select(vec4f(EXCLUDED), logit, later), quad));
    }
    return best;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let wanted = batch.choices[row].logprobs;
    if wanted == 0u { return; }
    let outcome = &outcomes[batch.first_outcome + row];
    var own = best_after(row, thread, THREADS, Best(BROKEN, 0u));
    begin_reducing(thread);
    var best = best_of_all(own, true, thread);

    var masses = vec4f();
    for (var quad = thread; quad < ALL_QUADS; quad += THREADS) { masses += exp(logit_quad(row, quad) - best.value); }
    let log_total = best.value + log(sum_of_all(vec2f(dot(masses, vec4f(1.0))), thread).x);
    if thread == 0u {
        let chosen = outcome.token;
        outcome.logprob = logit_quad(row, chosen / 4u)[chosen % 4u] - log_total;
    }

    for (var rank = 0u; rank + 1u < wanted; rank++) {
        if thread == 0u {
            outcome.top_tokens[rank] = best.token;
            outcome.top_logprobs[rank] = best.value - log_total;
        }
        // Only the winner's thread needs a new best, and all threads help to find it.
        let owner = best.token / 4u % THREADS;
        let next = best_of_all(best_after(row, owner + thread * THREADS, THREADS * THREADS, best), true, thread);
        if thread == owner { own = next; }
        best = best_of_all(own, true, thread);
    }
}
