// A matrix times many tokens on matrix cores, with f16 operands, f32 sums and a fused epilogue.
//
// A workgroup computes a tile of TILE_TOKENS by TILE_ROWS, and goes along K in stages of DEPTH. In each stage its
// threads dequantize the tile's weights into workgroup memory, and each subgroup multiplies them by activations that it
// loads straight from storage. Subgroups divide the tokens (TOKEN_SUBGROUPS) or, where there are few, each stage
// (SPLIT_K). Activations bypass workgroup memory because there is little of it: an H100 runs two workgroups on a core
// only if each takes under 28 KB.

#include "mma_common.wgsl"
#include "mma_activations.wgsl"
#include "mma_weights.wgsl"
#include "linear_tokens.wgsl"
#include "epilogue_" ~ epilogue ~ ".wgsl"

var<storage, read> activations: array<vec4u>;
var<storage, read> activation_scales: array<f32>;

#set threads = TOKEN_SUBGROUPS * SPLIT_K * SUBGROUP_SIZE
const THREADS = {{ threads }}u;
const TILE_QUADS = TILE_ROWS / 4u;
const STAGE_OCTETS = DEPTH / 8u;
const STRIP_TOKENS = TOKEN_SUBGROUPS * FRAGMENT;  // a strip of the tile has one fragment of tokens from each subgroup

// The fragments of one subgroup in one stage.
#set strips = range(TILE_TOKENS // TOKEN_SUBGROUPS // FRAGMENT)
#set row_fragments = range(TILE_ROWS // FRAGMENT)
#set depth_fragments = range(DEPTH // SPLIT_K // FRAGMENT)

// Holds a stage's weights, and at the end one strip's sums. Both are padded against bank conflicts.
const WEIGHT_STRIDE = STAGE_OCTETS + 1u;
const SUM_STRIDE = TILE_QUADS + 2u;
var<workgroup> tile: array<vec4u, max(TILE_ROWS * WEIGHT_STRIDE, SPLIT_K * STRIP_TOKENS * SUM_STRIDE)>;

// Threads share out a stage's weights as tasks of one quad by one octet.
const WEIGHT_TASKS = TILE_QUADS * STAGE_OCTETS;
#set weight_rounds = range((TILE_ROWS // 4 * DEPTH // 8 + threads - 1) // threads)
alias StageWeights = array<Packed, {{ weight_rounds | length }}>;

fn fetch_weights(shard: Shard, first_quad: u32, first_octet: u32, thread: u32) -> StageWeights {
    var packed: StageWeights;
#for i in weight_rounds
    {
        let task = thread + {{ i }}u * THREADS;
        var octet = first_octet + task % STAGE_OCTETS;
        if PADDED_WIDTH > WIDTH { octet = min(octet, OCTETS - 1u); }  // any finite weight will do against the zeros
        if {{ i + 1 }}u * THREADS <= WEIGHT_TASKS || task < WEIGHT_TASKS {
            packed[{{ i }}] = fetch(shard, first_quad + task / STAGE_OCTETS, octet);
        }
    }
#endfor
    return packed;
}

fn store_weights(format: QuantFormat, packed: StageWeights, first_octet: u32, thread: u32) {
#for i in weight_rounds
    if {{ i + 1 }}u * THREADS <= WEIGHT_TASKS || thread + {{ i }}u * THREADS < WEIGHT_TASKS {
        let task = thread + {{ i }}u * THREADS;
        let rows = dequantize_rows(format, packed[{{ i }}], first_octet + task % STAGE_OCTETS);
    #for r in range(4)
        tile[(task / STAGE_OCTETS * 4u + {{ r }}u) * WEIGHT_STRIDE + task % STAGE_OCTETS] = rows[{{ r }}];
    #endfor
    }
#endfor
}

fn load_activations(first: u32, strip: u32, octet: u32) -> FragmentA {
    let address = first + strip * STRIP_TOKENS * PADDED_OCTETS + octet * FRAGMENT;
    return subgroupMatrixLoad<FragmentA, row_major>(&activations, address, FRAGMENT_OCTETS);
}

// Threads share out a strip's sums as tasks of one token by one quad.
const SUM_TASKS = STRIP_TOKENS * TILE_QUADS;

fn finish_task(first_token: u32, first_quad: u32, task: u32) {
    let token = task / TILE_QUADS;
    let quad = task % TILE_QUADS;
    var sum = vec4f();
    for (var split = 0u; split < SPLIT_K; split++) {
        sum += bitcast<vec4f>(tile[(split * STRIP_TOKENS + token) * SUM_STRIDE + quad]);
    }
    epilogue(first_token + token, first_quad + quad, sum * activation_scales[first_token + token]);
}

fn finish_strip(first_token: u32, first_quad: u32, end_quad: u32, thread: u32) {
    let tokens = token_count();
    // A whole strip needs no checks, and so the epilogue's loads can overlap.
    if SUM_TASKS % THREADS == 0u && first_token + STRIP_TOKENS <= tokens && first_quad + TILE_QUADS <= end_quad {
#for i in range(TOKEN_SUBGROUPS * FRAGMENT * TILE_ROWS // 4 // threads)
        finish_task(first_token, first_quad, thread + {{ i }}u * THREADS);
#endfor
        return;
    }
    for (var task = thread; task < SUM_TASKS; task += THREADS) {
        if first_token + task / TILE_QUADS < tokens && first_quad + task % TILE_QUADS < end_quad {
            finish_task(first_token, first_quad, task);
        }
    }
}

fn multiply_tile(shard: Shard, first_token: u32, row_tile: u32, thread: u32, subgroup: u32) {
    let first_quad = shard.first_quad + row_tile * TILE_QUADS;
    let subgroup_token = subgroup % TOKEN_SUBGROUPS * FRAGMENT;
    let subgroup_split = subgroup / TOKEN_SUBGROUPS % SPLIT_K;
    let subgroup_octet = subgroup_split * (STAGE_OCTETS / SPLIT_K);
    let subgroup_activations = activation_address(first_token + subgroup_token, subgroup_octet);

    var weights = fetch_weights(shard, first_quad, 0u, thread);
#for s in strips
    #for k in depth_fragments
    var x{{ s }}_{{ k }} = load_activations(subgroup_activations, {{ s }}u, {{ k }}u * FRAGMENT_OCTETS);
    #endfor
    #for r in row_fragments
    var sum{{ s }}_{{ r }} = Accumulator(0.0);
    #endfor
#endfor

    // While one stage is multiplied, the next one's loads are in flight. The last stage loads itself again.
    // Only the short stages of a split gain from being unrolled.
    let stride = {{ "STAGE_OCTETS" if SPLIT_K > 1 else "not_unrolled(STAGE_OCTETS, token_count())" }};
    for (var octet = 0u; octet < PADDED_OCTETS; octet += stride) {
        let next_octet = min(octet + STAGE_OCTETS, PADDED_OCTETS - STAGE_OCTETS);
        store_weights(shard.format, weights, octet, thread);
        weights = fetch_weights(shard, first_quad, next_octet, thread);
        workgroupBarrier();
#for k in depth_fragments
    #for r in row_fragments
        {
            let address = {{ r }}u * FRAGMENT * WEIGHT_STRIDE + subgroup_octet + {{ k }}u * FRAGMENT_OCTETS;
            let w = subgroupMatrixLoad<FragmentB, col_major>(&tile, address, WEIGHT_STRIDE);
        #for s in strips
            sum{{ s }}_{{ r }} = subgroupMatrixMultiplyAccumulate(x{{ s }}_{{ k }}, w, sum{{ s }}_{{ r }});
        #endfor
        }
    #endfor
#endfor
#for k in depth_fragments
    #for s in strips
        x{{ s }}_{{ k }} = load_activations(subgroup_activations, {{ s }}u, next_octet + {{ k }}u * FRAGMENT_OCTETS);
    #endfor
#endfor
        workgroupBarrier();
    }

    let subgroup_sums = (subgroup_split * STRIP_TOKENS + subgroup_token) * SUM_STRIDE;
#for s in strips
    #for r in row_fragments
    subgroupMatrixStore<row_major>(&tile, subgroup_sums + {{ r }}u * FRAGMENT_QUADS, sum{{ s }}_{{ r }}, SUM_STRIDE);
    #endfor
    workgroupBarrier();
    finish_strip(first_token + {{ s }}u * STRIP_TOKENS, first_quad, shard.first_quad + shard.quads, thread);
    workgroupBarrier();
#endfor
}

@compute @workgroup_size(THREADS) {{ "@subgroup_size(SUBGROUP_SIZE)" if pin_subgroup_size }}
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
#if shards | length > 1
    const FIRST_SHARD_TILES = (SHARD0.quads + TILE_QUADS - 1u) / TILE_QUADS;
    if group.y >= FIRST_SHARD_TILES {
        multiply_tile(SHARD1, group.x * TILE_TOKENS, group.y - FIRST_SHARD_TILES, thread, subgroup);
        return;
    }
#endif
    let first_token = group.x * TILE_TOKENS;
#if epilogue.startswith("expert")
    if first_token >= token_count() { return; }
    multiply_tile(SHARD0, first_token, expert_of(first_token) * (EXPERT_QUADS / TILE_QUADS) + group.y, thread, subgroup);
#else
    multiply_tile(SHARD0, first_token, group.y, thread, subgroup);
#endif
}
