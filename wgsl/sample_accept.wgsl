// Follows each draft as far as it is accepted, and counts the tokens sampled on the way for later penalties.
// A thread takes the draft that starts after its sample, if there is one.

#include "sample_common.wgsl"
#include "sample_count.wgsl"

var<storage, read> sampled_tokens: array<SampledToken>;

@compute @workgroup_size(SLOTS)
fn main(@builtin(local_invocation_index) first: u32) {
    if batch.samples[first].penalized == 0u { return; }
    for (var row = first + 1u; row < batch.sample_count; row++) {
        let params = batch.samples[row];
        let in_draft = params.draft_tokens == row - first;
        if !in_draft || batch.entries[params.token_row].token.id != sampled_tokens[row - 1u].token { return; }
        count_for_penalties(params, sampled_tokens[row].token);
    }
}
