// A linear layer for many tokens (prefill): a GEMM tiled through workgroup memory, with a fused `epilogue`.
//
// K is taken in blocks of 32 bytes: 8 floats, or 32 int8. A thread accumulates QUADS quads of rows for TOKENS
// tokens. The main loop is pipelined: it prefetches the next stage of STAGE_BLOCKS blocks while it multiplies this one.

#include "linear_tokens.wgsl"
#include "weights.wgsl"
#include "arithmetic_" ~ arithmetic ~ ".wgsl"
#include "epilogue_" ~ epilogue ~ ".wgsl"
#set int8 = arithmetic == "int8_block"

var<storage, read> activations: array<vec4u>;

const FORMAT = SHARD0.format;
const THREADS = ROW_THREADS * TOKEN_THREADS;
const TILE_QUADS = ROW_THREADS * QUADS;
const TILE_TOKENS = TOKEN_THREADS * TOKENS;
#set block_octets = 4 if int8 else 1
const BLOCK_OCTETS = {{ block_octets }}u;
const OCTET_VALUES = 8u / BLOCK_OCTETS;
const STAGE_OCTETS = STAGE_BLOCKS * BLOCK_OCTETS;
const BLOCKS = OCTETS / BLOCK_OCTETS;
// Padded against bank conflicts.
const OCTET_STRIDE = OCTET_VALUES * TILE_QUADS + 1u;
const HALF_STRIDE = TILE_TOKENS + 1u;

var<workgroup> weight_tile: array<vec4u, STAGE_OCTETS * OCTET_STRIDE>;
var<workgroup> input_tile: array<vec4u, 2u * STAGE_BLOCKS * HALF_STRIDE>;

fn weight_at(block: u32, value: u32, quad: u32) -> vec4u {
    return weight_tile[(block * BLOCK_OCTETS + value / OCTET_VALUES) * OCTET_STRIDE + value % OCTET_VALUES * TILE_QUADS + quad];
}

#if int8
var<workgroup> weight_scales: array<Pair, STAGE_BLOCKS * TILE_QUADS>;
var<workgroup> input_scales: array<vec2f, STAGE_BLOCKS * TILE_TOKENS>;

fn store_weights(packed: Packed, first_octet: u32, octet: u32, quad: u32) {
    weight_tile[octet * OCTET_STRIDE + quad] = signed_quants(FORMAT, packed, first_octet + octet, 0u);
    weight_tile[octet * OCTET_STRIDE + TILE_QUADS + quad] = signed_quants(FORMAT, packed, first_octet + octet, 1u);
    if octet % 4u == 0u { weight_scales[octet / 4u * TILE_QUADS + quad] = block_scales(FORMAT, packed, first_octet + octet); }
}

fn block_weights(block: u32, quad: u32) -> Weights {
    var w: Weights;
    #for value in range(8)
    w.quants[{{ value }}] = weight_at(block, {{ value }}u, quad);
    #endfor
    w.scales = weight_scales[block * TILE_QUADS + quad];
    return w;
}

fn block_input(block: u32, token: u32) -> Input {
    let low = 2u * block * HALF_STRIDE + token;
    return Input(input_tile[low], input_tile[low + HALF_STRIDE], input_scales[block * TILE_TOKENS + token]);
}
#else
fn store_weights(packed: Packed, first_octet: u32, octet: u32, quad: u32) {
    let w = dequantize_octet(FORMAT, packed, first_octet + octet);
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

// Threads divide a stage's loads as tasks: weights from the first thread on, and inputs from the last.
#set threads = ROW_THREADS * TOKEN_THREADS
#set weight_rounds = (ROW_THREADS * QUADS * STAGE_BLOCKS * block_octets + threads - 1) // threads
#set input_rounds = (TOKEN_THREADS * TOKENS * STAGE_BLOCKS + threads - 1) // threads
const WEIGHT_TASKS = TILE_QUADS * STAGE_OCTETS;
const INPUT_TASKS = TILE_TOKENS * STAGE_BLOCKS;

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
            stage.weights[{{ r }}] = fetch(SHARD0, first_quad + task / STAGE_OCTETS, first_block * BLOCK_OCTETS + task % STAGE_OCTETS);
        }
    }
#endfor
#for r in range(input_rounds)
    {
        let task = THREADS - 1u - thread + {{ r }}u * THREADS;
        let block = (first_token + task / STAGE_BLOCKS) * BLOCKS + first_block + task % STAGE_BLOCKS;
        if {{ r + 1 }}u * THREADS <= INPUT_TASKS || task < INPUT_TASKS {
            stage.low[{{ r }}] = activations[block * 2u];
            stage.high[{{ r }}] = activations[block * 2u + 1u];
    #if int8
            stage.scales[{{ r }}] = activation_scales[block];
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
        let low = task % STAGE_BLOCKS * 2u * HALF_STRIDE + task / STAGE_BLOCKS;
        if {{ r + 1 }}u * THREADS <= INPUT_TASKS || task < INPUT_TASKS {
            input_tile[low] = stage.low[{{ r }}];
            input_tile[low + HALF_STRIDE] = stage.high[{{ r }}];
    #if int8
            input_scales[task % STAGE_BLOCKS * TILE_TOKENS + task / STAGE_BLOCKS] = stage.scales[{{ r }}];
    #endif
        }
    }
#endfor
}

fn epilogue_if_in_bounds(token: u32, quad: u32, value: vec4f) {
    if token < token_count() && quad < END_QUAD { epilogue(token, quad, value); }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_token = group.x * TILE_TOKENS;
#if epilogue.startswith("expert")
    if first_token >= token_count() { return; }
    let first_quad = expert_of(first_token) * EXPERT_QUADS + group.y * TILE_QUADS;
#else
    let first_quad = SHARD0.first_quad + group.y * TILE_QUADS;
#endif
    // Pairs of neighbouring threads read the same word of workgroup memory, which the GPU broadcasts.
    let own_quad = thread / 2u % ROW_THREADS;
    let own_token = thread / (2u * ROW_THREADS) * 2u + thread % 2u;
    var accumulators: array<array<vec4f, QUADS>, TOKENS>;

    var stage = fetch_stage(first_quad, first_token, 0u, thread);
    for (var first_block = 0u; first_block < BLOCKS; first_block += STAGE_BLOCKS) {
        store_stage(stage, first_block, thread);
        workgroupBarrier();
        stage = fetch_stage(first_quad, first_token, min(first_block + STAGE_BLOCKS, BLOCKS - STAGE_BLOCKS), thread);
        for (var block = 0u; block < STAGE_BLOCKS; block++) {
#for q in range(QUADS)
            let w{{ q }} = block_weights(block, own_quad + {{ q }}u * ROW_THREADS);
#endfor
#for t in range(TOKENS)
            let x{{ t }} = block_input(block, own_token + {{ t }}u * TOKEN_THREADS);
    #for q in range(QUADS)
            accumulators[{{ t }}][{{ q }}] = multiply_add(FORMAT, w{{ q }}, x{{ t }}, accumulators[{{ t }}][{{ q }}]);
    #endfor
#endfor
        }
        workgroupBarrier();
    }
#for t in range(TOKENS)
    #for q in range(QUADS)
    epilogue_if_in_bounds(
        first_token + own_token + {{ t }}u * TOKEN_THREADS, first_quad + own_quad + {{ q }}u * ROW_THREADS, accumulators[{{ t }}][{{ q }}],
    );
    #endfor
#endfor
}
