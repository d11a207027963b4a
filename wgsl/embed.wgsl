// Looks up each token's embedding into the residual stream, and computes its RoPE cosines and sines for all layers.
// With `learned_positions`, as in BERT, it adds the embeddings of the position and of the first token type instead.

#include "step.wgsl"
#include "weights.wgsl"

var<storage, read> last_sampled: array<u32>;
var<storage, read_write> residual: array<vec4f>;
#if learned_positions is defined
var<storage, read> positions: array<vec4f>;
var<storage, read> token_types: array<vec4f>;

fn added(position: u32, quad: u32) -> vec4f { return positions[position * 2u * OCTETS + quad] + token_types[quad]; }
#else
var<storage, read> frequencies: array<u32>;  // turns per position, in units of 2^-32
var<storage, read_write> rope_cos_sin: array<vec2f>;

fn added(position: u32, quad: u32) -> vec4f { return vec4f(); }
#endif

const PAIRS = HEAD_SIZE / 2u;
const RADIANS_PER_UNIT = 6.283185307179586 / 4294967296.0;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = batch.entries[group.x].token;
#if learned_positions is not defined
    for (var pair = thread; pair < PAIRS; pair += THREADS) {
        // Whole turns overflow away, so the angle is as exact at the end of the window as at its start.
        let angle = f32(bitcast<i32>(token.position * frequencies[pair])) * RADIANS_PER_UNIT;
        rope_cos_sin[group.x * PAIRS + pair] = vec2f(cos(angle), sin(angle));
    }
#endif

    // Skips tokens of other shards. An image token's id is in no shard: the host has written its embedding already.
    let id = select(token.id, last_sampled[token.slot], token.id == LAST_SAMPLED);
    if id / 4u - SHARD0.first_quad >= SHARD0.quads { return; }

    for (var octet = thread; octet < OCTETS; octet += THREADS) {
        let rows = dequantize_octet(SHARD0.format, fetch(SHARD0, id / 4u, octet), octet);
        residual[(group.x * OCTETS + octet) * 2u] = transpose(rows.low)[id % 4u] + added(token.position, 2u * octet);
        residual[(group.x * OCTETS + octet) * 2u + 1u] = transpose(rows.high)[id % 4u] + added(token.position, 2u * octet + 1u);
    }
}
