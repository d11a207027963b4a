// A linear layer for a few tokens (decode): a GEMV with the RMS norm and the `epilogue` fused into it.
//
// A workgroup is TEAMS teams of LANES threads. A team takes QUADS quads of rows for TOKENS tokens, and its lanes divide
// the columns (a GEMM's K) between them. The norm's factor is common to a whole token, so it is computed beside the
// product and applied to the sum.

#include "linear_tokens.wgsl"
#include "weights.wgsl"
#include "arithmetic_" ~ arithmetic ~ ".wgsl"
#include "epilogue_" ~ epilogue ~ ".wgsl"

const THREADS = TEAMS * LANES;
const OUTPUTS = TOKENS * QUADS;
// After a thread's outputs come its sums of squares, four tokens to a vector.
#set sum_count = TOKENS * QUADS + ((TOKENS + 3) // 4 if rms_norm else 0)
const SUMS = {{ sum_count }}u;
alias Sums = array<vec4f, SUMS>;

// A lane steps along K by blocks of 32 quantized inputs, or else by octets.
#if arithmetic == "int8_block"
var<storage, read> activations: array<vec4u>;

const K_STEPS = WIDTH / 32u;
alias PackedBlock = array<Packed, 4>;

fn fetch_columns(shard: Shard, quad: u32, block: u32) -> PackedBlock {
    let octet = block * 4u;
    return array(fetch(shard, quad, octet), fetch(shard, quad, octet + 1u), fetch(shard, quad, octet + 2u), fetch(shard, quad, octet + 3u));
}

fn to_weights(format: QuantFormat, packed: PackedBlock, block: u32) -> Weights {
    var w: Weights;
    #for i in range(8)
    w.quants[{{ i }}] = signed_quants(format, packed[{{ i // 2 }}], block * 4u + {{ i // 2 }}u, {{ i % 2 }}u);
    #endfor
    w.scales = block_scales(format, packed[0], block * 4u);
    return w;
}

fn read_input(token: u32, block: u32, squares: ptr<function, f32>) -> Input {
    let index = token * K_STEPS + block;
    return Input(activations[index * 2u], activations[index * 2u + 1u], activation_scales[index]);
}
#else
var<storage, read> input: array<vec4f>;
    #if rms_norm
var<storage, read> norm: array<vec4f>;
    #endif

const K_STEPS = OCTETS;

fn fetch_columns(shard: Shard, quad: u32, octet: u32) -> Packed {
    return fetch(shard, quad, octet);
}

fn read_input(token: u32, octet: u32, squares: ptr<function, f32>) -> Input {
    let index = input_row(token) * OCTETS + octet;
    let low = input[index * 2u];
    let high = input[index * 2u + 1u];
    #if rms_norm
    *squares += dot(low, low) + dot(high, high);
    return to_input(low * norm[octet * 2u], high * norm[octet * 2u + 1u]);
    #else
    return to_input(low, high);
    #endif
}
#endif

fn accumulate(shard: Shard, first_quad: u32, first_token: u32, lane: u32) -> Sums {
    var sums: Sums;
#for t in range(TOKENS)
    var squares{{ t }} = 0.0;
#endfor
    for (var start = 0u; start < K_STEPS; start += UNROLL * LANES) {
#for u in range(UNROLL)
        let k{{ u }} = start + {{ u }}u * LANES + lane;
    #for q in range(QUADS)
        let packed{{ u }}_{{ q }} = fetch_columns(shard, first_quad + {{ q }}u, k{{ u }});
    #endfor
#endfor
#for u in range(UNROLL)
        {
    #for q in range(QUADS)
            let w{{ q }} = to_weights(shard.format, packed{{ u }}_{{ q }}, k{{ u }});
    #endfor
    #for t in range(TOKENS)
            let x{{ t }} = read_input(first_token + {{ t }}u, k{{ u }}, &squares{{ t }});
        #for q in range(QUADS)
            sums[{{ t * QUADS + q }}] = multiply_add(shard.format, w{{ q }}, x{{ t }}, sums[{{ t * QUADS + q }}]);
        #endfor
    #endfor
        }
#endfor
    }
#for t in range(TOKENS) if rms_norm
    sums[OUTPUTS + {{ t // 4 }}][{{ t % 4 }}] = squares{{ t }};
#endfor
    return sums;
}

fn accumulate_in_shard(first_quad: u32, first_token: u32, lane: u32) -> Sums {
#if shards | length > 1
    if first_quad >= SHARD1.first_quad { return accumulate(SHARD1, first_quad, first_token, lane); }
#endif
    return accumulate(SHARD0, first_quad, first_token, lane);
}

#if LANES > 1
const STRIDE = THREADS + TEAMS;  // padded against bank conflicts
var<workgroup> partial: array<vec4f, SUMS * STRIDE>;

// The first round of the reduction: folds each team's LANES sums into PARTIAL_SUMS, which `lane_total` then adds.
fn reduce_lanes(sums: Sums, thread: u32) {
    #for i in range(sum_count)
    partial[{{ i }}u * STRIDE + thread] = sums[{{ i }}];
    #endfor
    workgroupBarrier();
    if PARTIAL_SUMS == LANES { return; }
    for (var task = thread; task < SUMS * PARTIAL_SUMS * TEAMS; task += THREADS) {
        let first = task / (PARTIAL_SUMS * TEAMS) * STRIDE + task % (PARTIAL_SUMS * TEAMS);
        var sum = partial[first];
    #for i in range(1, LANES // PARTIAL_SUMS)
        sum += partial[first + {{ i }}u * PARTIAL_SUMS * TEAMS];
    #endfor
        partial[first] = sum;
    }
    workgroupBarrier();
}

fn lane_total(index: u32, team: u32) -> vec4f {
    var sum = partial[index * STRIDE + team];
    #for i in range(1, PARTIAL_SUMS)
    sum += partial[index * STRIDE + team + {{ i }}u * TEAMS];
    #endfor
    return sum;
}
#else
var<private> own: Sums;

fn reduce_lanes(sums: Sums, thread: u32) { own = sums; }
fn lane_total(index: u32, team: u32) -> vec4f { return own[index]; }
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let team = thread % TEAMS;
    let lane = thread / TEAMS;
    let first_token = group.x * TOKENS;
    let tokens = token_count();
#if epilogue.startswith("expert")
    if first_token >= tokens { return; }
    let first_quad = expert_of(first_token) * EXPERT_QUADS + (group.y * TEAMS + team) * QUADS;
#else
    let first_quad = SHARD0.first_quad + (group.y * TEAMS + team) * QUADS;
#endif
#set prefetch_residual = epilogue == "residual" and TOKENS * QUADS <= LANES
#if prefetch_residual
    // Prefetched, because a read at the end would stall the whole dispatch.
    let address = (first_token + lane % OUTPUTS / QUADS) * ALL_QUADS + min(first_quad + lane % QUADS, END_QUAD - 1u);
    let old_residual = residual[address];
#endif
    reduce_lanes(accumulate_in_shard(first_quad, first_token, lane), thread);

    for (var index = lane; index < OUTPUTS; index += LANES) {
        let t = index / QUADS;
        let quad = first_quad + index % QUADS;
        if first_token + t >= tokens || quad >= END_QUAD { continue; }
        var value = lane_total(index, team);
#if rms_norm
        value *= inverseSqrt(lane_total(OUTPUTS + t / 4u, team)[t % 4u] / f32(WIDTH) + EPSILON);
#endif
#if prefetch_residual
        residual[address] = old_residual + value;
#else
        epilogue(first_token + t, quad, value);
#endif
    }
}
