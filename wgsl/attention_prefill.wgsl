// Paged attention for prefill (FlashAttention): Q.K and P.V as tiled matrix products through workgroup memory.
//
// A round takes KEYS keys. Eight pipeline stages multiply the queries by those keys, LANES dimensions at a time. After an
// online softmax, eight more multiply the weights by the values, LANES keys at a time. Each of TEAMS teams has ROWS rows,
// and each of its lanes has eight of the keys, and then eight of the dimensions. Each stage prefetches the next.

#include "attention_common.wgsl"

#set lanes = HEAD_SIZE // 8
#set row_quads = ROWS // 4
const THREADS = TEAMS * LANES;
const KEYS = 8u * LANES;
const STAGES = 8u;
const TILE_ROWS = TEAMS * ROWS;
const ROW_QUADS = ROWS / 4u;

// The left operand is queries or softmax weights, and the right keys or values. Both are double-buffered, in two banks.
const WEIGHT_STRIDE = TILE_ROWS / 4u + 2u;  // padded against bank conflicts, as is the next
const QUERY_STRIDE = TILE_ROWS + 2u;
const LHS_SIZE = LANES * WEIGHT_STRIDE;
const RHS_SIZE = LANES * HEAD_QUADS;
var<workgroup> lhs_tile: array<vec4f, 2u * LHS_SIZE>;
var<workgroup> rhs_tile: array<vec4f, 2u * RHS_SIZE>;

// A thread's share of a stage's loads.
#set query_loads = row_quads
#set cache_loads = lanes // TEAMS
const STAGE_QUADS = LANES / 4u;
alias Queries = array<vec4f, {{ query_loads }}>;
alias KvWords = array<vec4u, {{ cache_loads }}>;
alias Rows = array<vec4f, ROW_QUADS>;

struct Workgroup {
    tile: Tile,
    kv_head: u32,
    first_row: u32,
    end: u32,
    thread: u32,
}

fn page_of(wg: Workgroup, key: u32) -> u32 {
    return page_table[wg.tile.slot * TABLE_PAGES + min(key, wg.end - 1u) / PAGE_TOKENS];
}

fn fetch_queries(wg: Workgroup, stage: u32) -> Queries {
    var fetched: Queries;
#for i in range(query_loads)
    let task{{ i }} = wg.thread + {{ i }}u * THREADS;
    let head{{ i }} = head_index(wg.tile, wg.kv_head, wg.first_row + task{{ i }} / STAGE_QUADS);
    fetched[{{ i }}] = queries[head{{ i }} * HEAD_QUADS + stage * STAGE_QUADS + task{{ i }} % STAGE_QUADS];
#endfor
    return fetched;
}

fn fetch_keys(wg: Workgroup, first_key: u32, stage: u32) -> KvWords {
    var fetched: KvWords;
#for i in range(cache_loads)
    let task{{ i }} = wg.thread + {{ i }}u * THREADS;
    let key{{ i }} = first_key + task{{ i }} % KEYS;
    fetched[{{ i }}] = kv_cache[key_address(page_of(wg, key{{ i }}), wg.kv_head, key{{ i }}, stage * LANES / 8u + task{{ i }} / KEYS)];
#endfor
    return fetched;
}

// Reads are clamped to the last key: stale values past it may be NaN, which a weight of 0 would not cancel.
fn fetch_values(wg: Workgroup, first_key: u32) -> KvWords {
    var fetched: KvWords;
#for i in range(cache_loads)
    let task{{ i }} = wg.thread + {{ i }}u * THREADS;
    let key{{ i }} = min(first_key + task{{ i }} / LANES, wg.end - 1u);
    fetched[{{ i }}] = kv_cache[value_address(page_of(wg, key{{ i }}), wg.kv_head, key{{ i }}, task{{ i }} % LANES)];
#endfor
    return fetched;
}

fn store_queries(fetched: Queries, bank: u32, thread: u32) {
#for i in range(query_loads)
    let task{{ i }} = thread + {{ i }}u * THREADS;
    lhs_tile[bank * LHS_SIZE + task{{ i }} % STAGE_QUADS * QUERY_STRIDE + task{{ i }} / STAGE_QUADS] = fetched[{{ i }}];
#endfor
}

// Unpacks f16 to f32. Every `run_length` octets are stored as all their low quads, and then all their high quads.
fn store_kv(fetched: KvWords, run_length: u32, bank: u32, thread: u32) {
#for i in range(cache_loads)
    let task{{ i }} = thread + {{ i }}u * THREADS;
    let wide{{ i }} = unpack_f16x8(fetched[{{ i }}]);
    rhs_tile[bank * RHS_SIZE + task{{ i }} + task{{ i }} / run_length * run_length] = wide{{ i }}.low;
    rhs_tile[bank * RHS_SIZE + task{{ i }} + task{{ i }} / run_length * run_length + run_length] = wide{{ i }}.high;
#endfor
}

fn weights_at(bank: u32, lane: u32, team: u32, row_quad: u32) -> u32 {
    return bank * LHS_SIZE + lane * WEIGHT_STRIDE + row_quad * TEAMS + team;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let tile = tile_of(group, groups);
    let start = group.z * batch.split_keys;
    let end = min(start + batch.split_keys, tile.first_position + tile.tokens);
    if start >= end { return; }
    let wg = Workgroup(tile, group.x % KV_HEADS, group.x / KV_HEADS * TILE_ROWS, end, thread);

    // Pairs of neighbouring threads read the same word of workgroup memory, which the GPU broadcasts.
    let lane = thread / 2u % LANES;
    let team = thread / (2u * LANES) * 2u + thread % 2u;
    var row_max = Rows({{ "vec4f(MASKED), " * row_quads }});
    var row_sum = Rows();
    var sum: array<Vec8, ROWS>;
    var next_queries = fetch_queries(wg, 0u);
    var next_kv = fetch_keys(wg, start, 0u);

    for (var first_key = start; first_key < end; first_key += KEYS) {
        var score = array<Rows, 8>();
        for (var stage = 0u; stage < STAGES; stage++) {
            let bank = stage % 2u;
            store_queries(next_queries, bank, thread);
            store_kv(next_kv, KEYS, bank, thread);
            workgroupBarrier();
            next_queries = fetch_queries(wg, (stage + 1u) % STAGES);
            if stage + 1u < STAGES { next_kv = fetch_keys(wg, first_key, stage + 1u); } else { next_kv = fetch_values(wg, first_key); }
#for quad in range(lanes // 4)
            {
    #for r in range(ROWS)
                let q{{ r }} = lhs_tile[bank * LHS_SIZE + {{ quad }}u * QUERY_STRIDE + {{ r }}u * TEAMS + team];
    #endfor
    #for k in range(8)
                let k{{ k }} = rhs_tile[bank * RHS_SIZE + {{ quad }}u * KEYS + {{ k }}u * LANES + lane];
        #for r in range(ROWS)
                score[{{ k }}][{{ r // 4 }}][{{ r % 4 }}] = dot_fma(q{{ r }}, k{{ k }}, score[{{ k }}][{{ r // 4 }}][{{ r % 4 }}]);
        #endfor
    #endfor
            }
#endfor
        }

#for q in range(row_quads)
        {
            let rows = wg.first_row + (vec4u(0u, 1u, 2u, 3u) + {{ 4 * q }}u) * TEAMS + team;
            let visible = min(vec4u(end), tile.first_position + rows / GQA_GROUP + 1u);
            var new_max = row_max[{{ q }}];
    #for k in range(8)
            score[{{ k }}][{{ q }}] = select(vec4f(2.0 * MASKED), score[{{ k }}][{{ q }}], vec4u(first_key + {{ k }}u * LANES + lane) < visible);
            new_max = max(new_max, score[{{ k }}][{{ q }}]);
    #endfor
            lhs_tile[weights_at(0u, lane, team, {{ q }}u)] = new_max;
        }
#endfor
        workgroupBarrier();
#for q in range(row_quads)
        {
            var new_max = vec4f(MASKED);
            for (var other = 0u; other < LANES; other++) { new_max = max(new_max, lhs_tile[weights_at(0u, other, team, {{ q }}u)]); }
            let rescale = exp2(row_max[{{ q }}] - new_max);
            row_max[{{ q }}] = new_max;
            row_sum[{{ q }}] *= rescale;
    #for i in range(4)
            sum[{{ 4 * q + i }}] = Vec8(sum[{{ 4 * q + i }}].low * rescale[{{ i }}], sum[{{ 4 * q + i }}].high * rescale[{{ i }}]);
    #endfor
        }
#endfor
        workgroupBarrier();

        for (var stage = 0u; stage < STAGES && first_key + stage * LANES < end; stage++) {
            let bank = stage % 2u;
            var stage_scores = score[0];
#for k in range(1, 8)
            if stage == {{ k }}u { stage_scores = score[{{ k }}]; }
#endfor
#for q in range(row_quads)
            let weights{{ q }} = exp2(stage_scores[{{ q }}] - row_max[{{ q }}]);
            row_sum[{{ q }}] += weights{{ q }};
            lhs_tile[weights_at(bank, lane, team, {{ q }}u)] = weights{{ q }};
#endfor
            store_kv(next_kv, LANES, bank, thread);
            workgroupBarrier();
            let following = first_key + (stage + 1u) * LANES;
            if stage + 1u < STAGES { next_kv = fetch_values(wg, following); } else { next_kv = fetch_keys(wg, following, 0u); }
#for key in range(lanes)
            {
                let at = bank * RHS_SIZE + {{ key }}u * HEAD_QUADS + lane;
                let value = Vec8(rhs_tile[at], rhs_tile[at + LANES]);
    #for q in range(row_quads)
                let w{{ q }} = lhs_tile[weights_at(bank, {{ key }}u, team, {{ q }}u)];
        #for i in range(4)
                sum[{{ 4 * q + i }}] = add_weighted(sum[{{ 4 * q + i }}], w{{ q }}[{{ i }}], value);
        #endfor
    #endfor
            }
#endfor
        }
    }

    workgroupBarrier();
#for q in range(row_quads)
    lhs_tile[weights_at(0u, lane, team, {{ q }}u)] = row_sum[{{ q }}];
#endfor
    workgroupBarrier();
#for q in range(row_quads)
    row_sum[{{ q }}] = vec4f();
    for (var other = 0u; other < LANES; other++) { row_sum[{{ q }}] += lhs_tile[weights_at(0u, other, team, {{ q }}u)]; }
#endfor
#for r in range(ROWS)
    {
        let row = wg.first_row + {{ r }}u * TEAMS + team;
        let stats = vec2f(row_max[{{ r // 4 }}][{{ r % 4 }}], row_sum[{{ r // 4 }}][{{ r % 4 }}]);
        if row < tile.tokens * GQA_GROUP {
            store_output(head_index(tile, wg.kv_head, row), group.z, lane * 2u, sum[{{ r }}].low, stats);
            store_output(head_index(tile, wg.kv_head, row), group.z, lane * 2u + 1u, sum[{{ r }}].high, stats);
        }
    }
#endfor
}
