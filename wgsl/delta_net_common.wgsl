// The inputs of a gated delta net, and its gated output norm.

#include "sigmoid.wgsl"

// For each token: all heads' queries, keys, values and gates, and then each head's alpha and beta.
var<storage, read> projected: array<vec4f>;
var<storage, read> norm: array<vec4f>;
var<storage, read_write> mixer_output: array<vec4f>;

const QUADS = SIZE / 4u;
const ALL_QUADS = DELTA_HEADS * QUADS;
const TOKEN_QUADS = 4u * ALL_QUADS + (DELTA_HEADS + 1u) / 2u;

fn result_at(token: u32, head: u32, quad: u32) -> u32 {
    return token * ALL_QUADS + head * QUADS + quad;
}

fn output_gate(token: u32, head: u32, quad: u32) -> vec4f {
    let gate = projected[token * TOKEN_QUADS + 3u * ALL_QUADS + head * QUADS + quad];
    return gate * sigmoid(gate) * norm[quad];
}

// One over a head's RMS. `squares` holds its quads' sums of squares, from index `first` on.
fn inverse_rms(first: u32) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < QUADS; i++) { sum += squares[first + i]; }
    return inverseSqrt(sum / f32(SIZE) + EPSILON);
}
