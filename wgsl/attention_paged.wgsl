// Paged attention with an online softmax, for short contexts and as the fallback for any head size.
//
// A team of LANES threads takes ROWS rows through KEYS keys at a time. Its lanes divide the keys to compute Q.K, and then
// divide the dimensions to sum the values. A workgroup is a grid of teams: ROW_TEAMS across the rows, KEY_TEAMS across
// the keys.

#include "attention_common.wgsl"
#include "online_softmax.wgsl"

const TEAMS = ROW_TEAMS * KEY_TEAMS;
const WORKGROUP_ROWS = ROW_TEAMS * ROWS;
const THREADS = TEAMS * LANES;
#set lane_keys = KEYS * 8 // HEAD_SIZE

// The scratch space holds the teams' softmax weights, then each lane's maximum score, and at the end the teams' sums.
// When KEYS is above a page, the sums reuse the start of it, so that several workgroups fit on a core.
const WEIGHT_STRIDE = ROWS * KEYS + 16u;  // padded against bank conflicts, as is the next
const LANE_STRIDE = ROWS * LANES + 16u;
const MAXIMA_START = TEAMS * WEIGHT_STRIDE;
const MAXIMA_END = MAXIMA_START + TEAMS * LANE_STRIDE;
const SUMS_START = select(0u, MAXIMA_END, KEYS == PAGE_TOKENS);
var<workgroup> scratch: array<f32, max(MAXIMA_END, SUMS_START + TEAMS * ROWS * HEAD_SIZE)>;
var<workgroup> team_stats: array<vec2f, TEAMS * ROWS>;

fn store_sum(quad: u32, sum: vec4f) {
#for i in range(4)
    scratch[SUMS_START + 4u * quad + {{ i }}u] = sum[{{ i }}];
#endfor
}

fn load_sum(quad: u32) -> vec4f {
    let first = SUMS_START + 4u * quad;
    return vec4f(scratch[first], scratch[first + 1u], scratch[first + 2u], scratch[first + 3u]);
}

// Reads are clamped to the last key: stale values past it may be NaN, which a weight of 0 would not cancel.
fn page_values(table_start: u32, kv_head: u32, first_key: u32, end: u32, octet: u32) -> array<vec4u, PAGE_TOKENS> {
    let index = min(first_key, end - 1u) / PAGE_TOKENS;
    let page = page_table[table_start + index];
    let last = end - 1u - index * PAGE_TOKENS;
    return array(
#for k in range(PAGE_TOKENS)
        kv_cache[value_address(page, kv_head, min({{ k }}u, last), octet)],
#endfor
    );
}

fn merge_key_teams(tile: Tile, kv_head: u32, split: u32, workgroup_row: u32, key_teams: u32, thread: u32) {
    for (var task = thread; task < WORKGROUP_ROWS * HEAD_QUADS; task += THREADS) {
        let row = task / HEAD_QUADS;
        if workgroup_row + row >= tile.tokens * GQA_GROUP { break; }
        var merged = EMPTY_STATE;
        for (var key_team = 0u; key_team < key_teams; key_team++) {
            let stats = team_stats[key_team * WORKGROUP_ROWS + row];
            merged = merge_states(merged, SoftmaxState(load_sum(key_team * WORKGROUP_ROWS * HEAD_QUADS + task), stats.x, stats.y));
        }
        store_output(head_index(tile, kv_head, workgroup_row + row), split, task % HEAD_QUADS, merged.sum, vec2f(merged.row_max, merged.row_sum));
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let tile = tile_of(group, groups);
    let kv_head = group.x % KV_HEADS;
    let workgroup_row = group.x / KV_HEADS * WORKGROUP_ROWS;
    let split = group.z;
    let start = split * batch.split_keys;
    let end = min(start + batch.split_keys, tile.first_position + tile.tokens);
    if start >= end { return; }

    let lane = thread % LANES;
    let team = thread / LANES;
    let first_row = workgroup_row + team % ROW_TEAMS * ROWS;
    let table_start = tile.slot * TABLE_PAGES;
    var row_max: array<f32, ROWS>;
    var row_sum: array<f32, ROWS>;
    var sum: array<Vec8, ROWS>;
#for r in range(ROWS)
    let query{{ r }} = head_index(tile, kv_head, first_row + {{ r }}u) * HEAD_QUADS;
    row_max[{{ r }}] = MASKED;
#endfor

    for (var round_start = start; round_start < end; round_start += KEY_TEAMS * KEYS) {
        let first_key = round_start + team / ROW_TEAMS * KEYS;
        // Spelt out, because naga zeroes a variable without an initialiser only once, not on each pass.
        var score = array<array<f32, {{ lane_keys }}>, ROWS>();
#for k in range(lane_keys)
        let key{{ k }} = first_key + {{ k }}u * LANES + lane;
        let page{{ k }} = page_table[table_start + min(key{{ k }}, end - 1u) / PAGE_TOKENS];
#endfor
#if KEYS == PAGE_TOKENS
        // With one page to a round, its values are prefetched while its keys are scored.
        let values = page_values(table_start, kv_head, first_key, end, lane);
#endif
        if first_key < end {
            for (var first_octet = 0u; first_octet < HEAD_OCTETS; first_octet += UNROLL) {
#for u in range(UNROLL)
                {
                    let octet = first_octet + {{ u }}u;
    #for k in range(lane_keys)
                    let k{{ k }} = unpack_f16x8(kv_cache[key_address(page{{ k }}, kv_head, key{{ k }}, octet)]);
    #endfor
    #for r in range(ROWS)
                    let q{{ r }} = Vec8(queries[query{{ r }} + octet * 2u], queries[query{{ r }} + octet * 2u + 1u]);
        #for k in range(lane_keys)
                    score[{{ r }}][{{ k }}] = dot_fma(q{{ r }}.high, k{{ k }}.high, dot_fma(q{{ r }}.low, k{{ k }}.low, score[{{ r }}][{{ k }}]));
        #endfor
    #endfor
                }
#endfor
            }
        }
#for r in range(ROWS)
        {
            let visible = min(end, tile.first_position + (first_row + {{ r }}u) / GQA_GROUP + 1u);
            var new_max = MASKED;
    #for k in range(lane_keys)
            score[{{ r }}][{{ k }}] = select(2.0 * MASKED, score[{{ r }}][{{ k }}], key{{ k }} < visible);
            new_max = max(new_max, score[{{ r }}][{{ k }}]);
    #endfor
            scratch[MAXIMA_START + team * LANE_STRIDE + {{ r }}u * LANES + lane] = new_max;
        }
#endfor
        workgroupBarrier();

#for r in range(ROWS)
        {
            var new_max = row_max[{{ r }}];
            for (var i = 0u; i < LANES; i++) { new_max = max(new_max, scratch[MAXIMA_START + team * LANE_STRIDE + {{ r }}u * LANES + i]); }
            let rescale = exp2(row_max[{{ r }}] - new_max);
            row_max[{{ r }}] = new_max;
            row_sum[{{ r }}] *= rescale;
            sum[{{ r }}] = Vec8(sum[{{ r }}].low * rescale, sum[{{ r }}].high * rescale);
    #for k in range(lane_keys)
            scratch[team * WEIGHT_STRIDE + {{ r }}u * KEYS + {{ k }}u * LANES + lane] = exp2(score[{{ r }}][{{ k }}] - new_max);
    #endfor
        }
#endfor
        workgroupBarrier();

        for (var offset = 0u; offset < KEYS && first_key + offset < end; offset += PAGE_TOKENS) {
#if KEYS > PAGE_TOKENS
            let values = page_values(table_start, kv_head, first_key + offset, end, lane);
#endif
#for k in range(PAGE_TOKENS)
            {
                let value = unpack_f16x8(values[{{ k }}]);
    #for r in range(ROWS)
                let weight{{ r }} = scratch[team * WEIGHT_STRIDE + {{ r }}u * KEYS + offset + {{ k }}u];
                sum[{{ r }}] = add_weighted(sum[{{ r }}], weight{{ r }}, value);
                row_sum[{{ r }}] += weight{{ r }};
    #endfor
            }
#endfor
        }
    }

    if SUMS_START == 0u { workgroupBarrier(); }
#for r in range(ROWS)
    store_sum((team * ROWS + {{ r }}u) * HEAD_QUADS + lane * 2u, sum[{{ r }}].low);
    store_sum((team * ROWS + {{ r }}u) * HEAD_QUADS + lane * 2u + 1u, sum[{{ r }}].high);
    if lane == 0u { team_stats[team * ROWS + {{ r }}u] = vec2f(row_max[{{ r }}], row_sum[{{ r }}]); }
#endfor
    workgroupBarrier();
    merge_key_teams(tile, kv_head, split, workgroup_row, min(KEY_TEAMS, (end - start + KEYS - 1u) / KEYS), thread);
}
