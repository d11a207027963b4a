// The log-probabilities of the sampled token and of the likeliest ones, from the raw logits.

#include "sample_common.wgsl"
#include "reduce.wgsl"

var<storage, read> logits: array<vec4f>;
var<storage, read_write> sampled_tokens: array<SampledToken>;

fn logit_quad(row: u32, quad: u32) -> vec4f {
    return select(vec4f(EXCLUDED), logits[row * ALL_QUADS + quad], tokens_of(quad) < vec4u(VOCAB));
}

// The best token that ranks after `taken`, among every `stride`th quad from `first_quad`.
fn best_after(row: u32, first_quad: u32, stride: u32, taken: ArgMax) -> ArgMax {
    var best = NO_TOKEN;
    for (var quad = first_quad; quad < ALL_QUADS; quad += stride) {
        let logit = logit_quad(row, quad);
        let later = (logit < vec4f(taken.value)) | ((logit == vec4f(taken.value)) & (tokens_of(quad) > vec4u(taken.token)));
        best = argmax(best, argmax_of_quad(select(vec4f(EXCLUDED), logit, later), quad));
    }
    return best;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let wanted = batch.samples[row].logprobs;
    if wanted == 0u { return; }
    let result = &sampled_tokens[batch.first_sample + row];
    var own = best_after(row, thread, THREADS, ArgMax(NOT_FINITE, 0u));
    init_reduce(thread);
    var best = reduce_argmax(own, true, thread);

    var masses = vec4f();
    for (var quad = thread; quad < ALL_QUADS; quad += THREADS) { masses += exp(logit_quad(row, quad) - best.value); }
    let log_total = best.value + log(reduce_sum(vec2f(dot(masses, vec4f(1.0))), thread).x);
    if thread == 0u {
        let chosen = result.token;
        result.logprob = logit_quad(row, chosen / 4u)[chosen % 4u] - log_total;
    }

    for (var rank = 0u; rank + 1u < wanted; rank++) {
        if thread == 0u {
            result.top_tokens[rank] = best.token;
            result.top_logprobs[rank] = best.value - log_total;
        }
        // Only the winner's thread needs a new best, and all threads help to find it.
        let owner = best.token / 4u % THREADS;
        let next = reduce_argmax(best_after(row, owner + thread * THREADS, THREADS * THREADS, best), true, thread);
        if thread == owner { own = next; }
        best = reduce_argmax(own, true, thread);
    }
}
