// A matrix times many tokens, tiled through workgroup memory, with the `ending` in the same dispatch.
//
// The width goes by in blocks of eight 32-bit values: 8 floats, or 32 staged int8. A thread keeps the
// sums of QUADS quads for TOKENS tokens. While one stage of DEPTH blocks is multiplied, the next is on its way.

#include "rows.wgsl"
#include "weights.wgsl"
#include "arithmetic_" ~ arithmetic ~ ".wgsl"
#include "into_" ~ ending ~ ".wgsl"
#set integer = arithmetic == "staged"

var<storage, read> staged: array<vec4u>;

const FORMAT = PIECE0.format;
const THREADS = ROW_THREADS * TOKEN_THREADS;
const TILE_QUADS = ROW_THREADS * QUADS;
const TILE_TOKENS = TOKEN_THREADS * TOKENS;
#set block_octets = 4 if integer else 1
const BLOCK_OCTETS = {{ block_octets }}u;
const OCTET_VALUES = 8u / BLOCK_OCTETS;
const STAGE_OCTETS = DEPTH * BLOCK_OCTETS;
const BLOCKS = OCTETS / BLOCK_OCTETS;
// Padded against bank conflicts.
const OCTET_STRIDE = OCTET_VALUES * TILE_QUADS + 1u;
const HALF_STRIDE = TILE_TOKENS + 1u;

var<workgroup> weight_tile: array<vec4u, STAGE_OCTETS * OCTET_STRIDE>;
var<workgroup> input_tile: array<vec4u, 2u * DEPTH * HALF_STRIDE>;

fn weight_at(block: u32, value: u32, quad: u32) -> vec4u {
    return weight_tile[(block * BLOCK_OCTETS + value / OCTET_VALUES) * OCTET_STRIDE + value % OCTET_VALUES * TILE_QUADS + quad];
}

#if integer
var<workgroup> weight_scales: array<Pair, DEPTH * TILE_QUADS>;
var<workgroup> input_scales: array<vec2f, DEPTH * TILE_TOKENS>;

fn store_weights(stored: Packed, first_octet: u32, octet: u32, quad: u32) {
    weight_tile[octet * OCTET_STRIDE + quad] = signed_codes(FORMAT, stored, first_octet + octet, 0u);
    weight_tile[octet * OCTET_STRIDE + TILE_QUADS + quad] = signed_codes(FORMAT, stored, first_octet + octet, 1u);
    if octet % 4u == 0u { weight_scales[octet / 4u * TILE_QUADS + quad] = block_scales(FORMAT, stored, first_octet + octet); }
}

fn block_weights(block: u32, quad: u32) -> Weights {
    var w: Weights;
    #for value in range(8)
    w.codes[{{ value }}] = weight_at(block, {{ value }}u, quad);
    #endfor
    w.scales = weight_scales[block * TILE_QUADS + quad];
    return w;
}

fn block_input(block: u32, token: u32) -> Input {
    let low = 2u * block * HALF_STRIDE + token;
    return Input(input_tile[low], input_tile[low + HALF_STRIDE], input_scales[block * TILE_TOKENS + token]);
}
#else
fn store_weights(stored: Packed, first_octet: u32, octet: u32, quad: u32) {
    let w = decode(FORMAT, stored, first_octet + octet);
    #for column in range(4)
    weight_tile[octet * OCTET_STRIDE + {{ column }}u * TILE_QUADS + quad] = bitcast<vec4u>(w.low[{{ column }}]);
    weight_tile[octet * OCTET_STRIDE + {{ column + 4 }}u * TILE_QUADS + quad] = bitcast<vec4u>(w.high[{{ column }}]);
    #endfor
}

fn half_weights(block: u32, first: u32, quad: u32) -> mat4x4f {
    return mat4x4f(
        bitcast<vec4f>(weight_at(block, first, quad)), bitcast<vec4f>(weight_at(block, first + 1u, quad)),
        bitcast<vec4f>(weight_at(block, first + 2u, quad)), bitcast<vec4f>(weight_at(block, first + 3u, quad)),
    );
}

fn block_weights(block: u32, quad: u32) -> Weights {
    return Octet(half_weights(block, 0u, quad), half_weights(block, 4u, quad));
}

fn block_input(block: u32, token: u32) -> Input {
    let low = 2u * block * HALF_STRIDE + token;
    return Input(bitcast<vec4f>(input_tile[low]), bitcast<vec4f>(input_tile[low + HALF_STRIDE]));
}
#endif

// Threads share out a stage's loads as tasks: weights from the first thread on, and inputs from the last.
#set threads = ROW_THREADS * TOKEN_THREADS
#set weight_rounds = (ROW_THREADS * QUADS * DEPTH * block_octets + threads - 1) // threads
#set input_rounds = (TOKEN_THREADS * TOKENS * DEPTH + threads - 1) // threads
const WEIGHT_TASKS = TILE_QUADS * STAGE_OCTETS;
const INPUT_TASKS = TILE_TOKENS * DEPTH;

struct Stage {
    weights: array<Packed, {{ weight_rounds }}>,
    low: array<vec4u, {{ input_rounds }}>,
    high: array<vec4u, {{ input_rounds }}>,
    scales: array<vec2f, {{ input_rounds }}>,
}

fn fetch_stage(first_quad: u32, first_token: u32, first_block: u32, thread: u32) -> Stage {
    var stage: Stage;
#for r in range(weight_rounds)
    {
        let task = thread + {{ r }}u * THREADS;
        if {{ r + 1 }}u * THREADS <= WEIGHT_TASKS || task < WEIGHT_TASKS {
            stage.weights[{{ r }}] = fetch(PIECE0, first_quad + task / STAGE_OCTETS, first_block * BLOCK_OCTETS + task % STAGE_OCTETS);
        }
    }
#endfor
#for r in range(input_rounds)
    {
        let task = THREADS - 1u - thread + {{ r }}u * THREADS;
        let block = (first_token + task / DEPTH) * BLOCKS + first_block + task % DEPTH;
        if {{ r + 1 }}u * THREADS <= INPUT_TASKS || task < INPUT_TASKS {
            stage.low[{{ r }}] = staged[block * 2u];
            stage.high[{{ r }}] = staged[block * 2u + 1u];
    #if integer
            stage.scales[{{ r }}] = staged_scales[block];
    #endif
        }
    }
#endfor
    return stage;
}

fn store_stage(stage: Stage, first_block: u32, thread: u32) {
#for r in range(weight_rounds)
    {
        let task = thread + {{ r }}u * THREADS;
        if {{ r + 1 }}u * THREADS <= WEIGHT_TASKS || task < WEIGHT_TASKS {
            store_weights(stage.weights[{{ r }}], first_block * BLOCK_OCTETS, task % STAGE_OCTETS, task / STAGE_OCTETS);
        }
    }
#endfor
#for r in range(input_rounds)
    {
        let task = THREADS - 1u - thread + {{ r }}u * THREADS;
        let low = task % DEPTH * 2u * HALF_STRIDE + task / DEPTH;
        if {{ r + 1 }}u * THREADS <= INPUT_TASKS || task < INPUT_TASKS {
            input_tile[low] = stage.low[{{ r }}];
            input_tile[low + HALF_STRIDE] = stage.high[{{ r }}];
    #if integer
            input_scales[task % DEPTH * TILE_TOKENS + task / DEPTH] = stage.scales[{{ r }}];
    #endif
        }
    }
#endfor
}

fn finish_within_bounds(token: u32, quad: u32, product: vec4f) {
    if token < token_count() && quad < END_QUAD { finish(token, quad, product); }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_token = group.x * TILE_TOKENS;
    let first_quad = PIECE0.first_quad + group.y * TILE_QUADS;
    // Neighbouring threads that read the same word of workgroup memory are served together.
    let own_quad = thread / 2u % ROW_THREADS;
    let own_token = thread / (2u * ROW_THREADS) * 2u + thread % 2u;
    var sums: array<array<vec4f, QUADS>, TOKENS>;

    var stage = fetch_stage(first_quad, first_token, 0u, thread);
    for (var first_block = 0u; first_block < BLOCKS; first_block += DEPTH) {
        store_stage(stage, first_block, thread);
        workgroupBarrier();
        stage = fetch_stage(first_quad, first_token, min(first_block + DEPTH, BLOCKS - DEPTH), thread);
        for (var block = 0u; block < DEPTH; block++) {
#for q in range(QUADS)
            let w{{ q }} = block_weights(block, own_quad + {{ q }}u * ROW_THREADS);
#endfor
#for t in range(TOKENS)
            let x{{ t }} = block_input(block, own_token + {{ t }}u * TOKEN_THREADS);
    #for q in range(QUADS)
            sums[{{ t }}][{{ q }}] = multiply_add(FORMAT, w{{ q }}, x{{ t }}, sums[{{ t }}][{{ q }}]);
    #endfor
#endfor
        }
        workgroupBarrier();
    }
#for t in range(TOKENS)
    #for q in range(QUADS)
    finish_within_bounds(
        first_token + own_token + {{ t }}u * TOKEN_THREADS, first_quad + own_quad + {{ q }}u * ROW_THREADS, sums[{{ t }}][{{ q }}],
    );
    #endfor
#endfor
}
