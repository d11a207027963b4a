// Starts each token's residual from its embedding, and works out its RoPE rotations once for all layers.

#include "step.wgsl"
#include "weights.wgsl"

var<storage, read> last_chosen: array<u32>;
var<storage, read> frequencies: array<u32>;  // turns per position, in units of 2^-32
var<storage, read_write> residual: array<vec4f>;
var<storage, read_write> rotations: array<vec2f>;

const PAIRS = HEAD_SIZE / 2u;
const RADIANS_PER_UNIT = 6.283185307179586 / 4294967296.0;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = batch.entries[group.x].token;
    for (var pair = thread; pair < PAIRS; pair += THREADS) {
        // Whole turns overflow away, so the angle is as exact at the end of the window as at its start.
        let angle = f32(bitcast<i32>(token.position * frequencies[pair])) * RADIANS_PER_UNIT;
        rotations[group.x * PAIRS + pair] = vec2f(cos(angle), sin(angle));
    }

    // The id of a token that stands for a row already in the residual lies in no piece.
    let id = select(token.id, last_chosen[token.slot], token.id == LAST_CHOSEN);
    if id / 4u - PIECE0.first_quad >= PIECE0.quads { return; }

    for (var octet = thread; octet < OCTETS; octet += THREADS) {
        let rows = decode(PIECE0.format, fetch(PIECE0, id / 4u, octet), octet);
        residual[(group.x * OCTETS + octet) * 2u] = transpose(rows.low)[id % 4u];
        residual[(group.x * OCTETS + octet) * 2u + 1u] = transpose(rows.high)[id % 4u];
    }
}
