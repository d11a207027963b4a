// A matrix times many tokens, tiled through workgroup memory, with the `ending` in the same dispatch.
//
// The width goes by in blocks of eight 32-bit values: 8 floats, or 32 int8 for quantised weights. A thread keeps the
// sums of QUADS quads for TOKENS tokens. While one stage of DEPTH blocks is multiplied, the next is on its way.

#include "step.wgsl"
#include "weights.wgsl"
#include ending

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
var<storage, read> staged_scales: array<vec2f>;
var<workgroup> weight_scales: array<vec4u, DEPTH * TILE_QUADS>;
var<workgroup> input_scales: array<vec2f, DEPTH * TILE_TOKENS>;

fn signed_codes(stored: Packed, octet: u32, half: u32) -> vec4u {
    let unsigned = codes(FORMAT, stored, octet, half);
    if FORMAT.zero == 0u { return unsigned; }
    return (unsigned + (128u - FORMAT.zero) * 0x01010101u) ^ vec4u(0x80808080u);
}

fn store_weights(stored: Packed, first_octet: u32, octet: u32, quad: u32) {
    weight_tile[octet * OCTET_STRIDE + quad] = signed_codes(stored, first_octet + octet, 0u);
    weight_tile[octet * OCTET_STRIDE + TILE_QUADS + quad] = signed_codes(stored, first_octet + octet, 1u);
    if octet % 4u == 0u {
        let earlier_blocks = (first_octet + octet) % octets_per_scale_word(FORMAT) / 4u;
        weight_scales[octet / 4u * TILE_QUADS + quad] = stored.scales >> vec4u(16u * earlier_blocks);
    }
}

fn dot_rows(rows: vec4u, x: u32, sum: vec4i) -> vec4i {
    return vec4i(dot4I8Packed(rows.x, x), dot4I8Packed(rows.y, x), dot4I8Packed(rows.z, x), dot4I8Packed(rows.w, x)) + sum;
}

fn dot_half(rows: array<vec4u, 4>, x: vec4u, sum: vec4i) -> vec4i {
    return dot_rows(rows[3], x.w, dot_rows(rows[2], x.z, dot_rows(rows[1], x.y, dot_rows(rows[0], x.x, sum))));
}

struct Weights { low: array<vec4u, 4>, high: array<vec4u, 4>, scales: Pair }
struct Input { low: vec4u, high: vec4u, scale: vec2f }

fn block_weights(block: u32, quad: u32) -> Weights {
    return Weights(
        array(weight_at(block, 0u, quad), weight_at(block, 1u, quad), weight_at(block, 2u, quad), weight_at(block, 3u, quad)),
        array(weight_at(block, 4u, quad), weight_at(block, 5u, quad), weight_at(block, 6u, quad), weight_at(block, 7u, quad)),
        unpack_pair(weight_scales[block * TILE_QUADS + quad]),
    );
}

fn block_input(block: u32, token: u32) -> Input {
    let low = 2u * block * HALF_STRIDE + token;
    return Input(input_tile[low], input_tile[low + HALF_STRIDE], input_scales[block * TILE_TOKENS + token]);
}

fn add_block(w: Weights, x: Input, sum: vec4f) -> vec4f {
    let low = dot_half(w.low, x.low, vec4i());
    if FORMAT.scale_octets == 2u {
        let both = vec4f(low) * w.scales.first + vec4f(dot_half(w.high, x.high, vec4i())) * w.scales.second;
        return fma(both, x.scale.xxxx, sum);
    }
    let scaled = fma(vec4f(dot_half(w.high, x.high, low)) * w.scales.first, x.scale.xxxx, sum);
    if FORMAT.zero > 0u { return scaled; }
    return fma(w.scales.second, x.scale.yyyy, scaled);
}
#else
fn store_weights(stored: Packed, first_octet: u32, octet: u32, quad: u32) {
    let w = decode(FORMAT, stored, first_octet + octet);
    #for column in range(4)
    weight_tile[octet * OCTET_STRIDE + {{ column }}u * TILE_QUADS + quad] = bitcast<vec4u>(w.low[{{ column }}]);
    weight_tile[octet * OCTET_STRIDE + {{ column + 4 }}u * TILE_QUADS + quad] = bitcast<vec4u>(w.high[{{ column }}]);
    #endfor
}

struct Input { low: vec4f, high: vec4f }

fn half_weights(block: u32, first: u32, quad: u32) -> mat4x4f {
    return mat4x4f(
        bitcast<vec4f>(weight_at(block, first, quad)), bitcast<vec4f>(weight_at(block, first + 1u, quad)),
        bitcast<vec4f>(weight_at(block, first + 2u, quad)), bitcast<vec4f>(weight_at(block, first + 3u, quad)),
    );
}

fn block_weights(block: u32, quad: u32) -> Octet {
    return Octet(half_weights(block, 0u, quad), half_weights(block, 4u, quad));
}

fn block_input(block: u32, token: u32) -> Input {
    let low = 2u * block * HALF_STRIDE + token;
    return Input(bitcast<vec4f>(input_tile[low]), bitcast<vec4f>(input_tile[low + HALF_STRIDE]));
}

fn add_block(w: Octet, x: Input, sum: vec4f) -> vec4f {
    return multiply_add(w.high, x.high, multiply_add(w.low, x.low, sum));
}
#endif

// Threads share out a stage's loads as tasks.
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
        let task = thread + {{ r }}u * THREADS;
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
        let task = thread + {{ r }}u * THREADS;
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
    if token < batch.tokens && quad < END_QUAD { finish(token, quad, product, gather(token, quad)); }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_token = group.x * TILE_TOKENS;
    let first_quad = PIECE0.first_quad + group.y * TILE_QUADS;
    let own_quad = thread % ROW_THREADS;
    let own_token = thread / ROW_THREADS;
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
            sums[{{ t }}][{{ q }}] = add_block(w{{ q }}, x{{ t }}, sums[{{ t }}][{{ q }}]);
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
