// Paged attention of a few rows over a long context (flash-decoding), which is bound by the bandwidth of the KV cache.
//
// Each round, a team of threads takes one page for all of the workgroup's ROWS rows, and prefetches its next page.
// Each lane scores four keys over 16 dimensions; four lanes a row then run the online softmax; and last, each lane sums
// the values for one quad of dimensions.

#include "attention_common.wgsl"
#include "online_softmax.wgsl"

var<storage, read> kv_cache_quads: array<vec2u>;  // the cache again, in smaller words

const TEAM_LANES = HEAD_QUADS;
const THREADS = TEAMS * TEAM_LANES;
const ROUND_KEYS = TEAMS * PAGE_TOKENS;
const SCORE_PARTS = TEAM_LANES / 4u;  // lanes that each compute a part of one score
const STRIDE = TEAM_LANES + 4u;  // padded against bank conflicts

// The next four are laid out by team and then by row. A `team_row` counts rows in that order.
var<workgroup> scratch: array<vec4f, TEAMS * ROWS * STRIDE>;  // partial scores; at the end, output sums
var<workgroup> weights: array<vec4f, TEAMS * ROWS * 4u>;
var<workgroup> quad_stats: array<f32, TEAMS * ROWS * 4u>;  // four keys' maximum score; at the end, their softmax sum
var<workgroup> row_stats: array<f32, TEAMS * ROWS>;  // the round's rescale factor; at the end, the row's maximum
var<workgroup> query_tile: array<vec4f, ROWS * HEAD_QUADS>;  // transposed, so that neighbours read neighbours

// Loads two octets, number `lane / 4 * 2` and the next, of four keys, number `lane % 4` and every fourth after it.
// The keys lie four apart so that neighbouring lanes read neighbouring words.
fn page_keys(page: u32, kv_head: u32, lane: u32) -> array<vec4u, 8> {
    let first = key_address(page, kv_head, lane % 4u, lane / 4u * 2u);
    return array(
#for i in range(8)
        kv_cache[first + {{ i % 2 }}u * PAGE_TOKENS + {{ i // 2 * 4 }}u],
#endfor
    );
}

// Reads are clamped to the last key: stale values past it may be NaN, which a weight of 0 would not cancel.
fn page_values(page: u32, kv_head: u32, last: u32, lane: u32) -> array<vec2u, PAGE_TOKENS> {
    let first = value_address(page, kv_head, 0u, 0u) * 2u + lane;
    return array(
#for k in range(PAGE_TOKENS)
        kv_cache_quads[first + min({{ k }}u, last) * HEAD_QUADS],
#endfor
    );
}

fn partial_scores(keys: array<Vec8, 8>, query: u32) -> vec4f {
    var score = vec4f();
#for octet in range(2)
    let q{{ octet }} = Vec8(query_tile[query + {{ 2 * octet }}u * SCORE_PARTS], query_tile[query + {{ 2 * octet + 1 }}u * SCORE_PARTS]);
    #for k in range(4)
    score[{{ k }}] = dot_fma(q{{ octet }}.low, keys[{{ 2 * k + octet }}].low, score[{{ k }}]);
    score[{{ k }}] = dot_fma(q{{ octet }}.high, keys[{{ 2 * k + octet }}].high, score[{{ k }}]);
    #endfor
#endfor
    return score;
}

fn row_quad_stats(team_row: u32) -> vec4f {
    return vec4f(quad_stats[team_row * 4u], quad_stats[team_row * 4u + 1u], quad_stats[team_row * 4u + 2u], quad_stats[team_row * 4u + 3u]);
}

fn max4(v: vec4f) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

// Turns a page's scores into weights. `key_quad` says which of the page's four sets of four keys is this lane's.
// In `running` and in the result, x is the row's maximum and y is this lane's softmax sum.
fn online_softmax_step(running: vec2f, has_row: bool, team_row: u32, key_quad: u32, is_visible: vec4<bool>) -> vec2f {
    var scores = vec4f();
    var updated = running;
    workgroupBarrier();
    if has_row {
        for (var part = 0u; part < SCORE_PARTS; part++) { scores += scratch[team_row * STRIDE + part * 4u + key_quad]; }
        scores = select(vec4f(2.0 * MASKED), scores, is_visible);
        quad_stats[team_row * 4u + key_quad] = max4(scores);
    }
    workgroupBarrier();
    if has_row {
        let row_max = max(running.x, max4(row_quad_stats(team_row)));
        let rescale = exp2(running.x - row_max);
        let own_weights = exp2(scores - row_max);
        updated = vec2f(row_max, running.y * rescale + dot(own_weights, vec4f(1.0)));
        weights[team_row * 4u + key_quad] = own_weights;
        if key_quad == 0u { row_stats[team_row] = rescale; }
    }
    workgroupBarrier();
    return updated;
}

fn add_values(values: array<vec4f, PAGE_TOKENS>, team_row: u32, before: vec4f) -> vec4f {
    var sum = before * row_stats[team_row];
#for k in range(PAGE_TOKENS)
    sum = fma(vec4f(weights[team_row * 4u + {{ k % 4 }}u][{{ k // 4 }}]), values[{{ k }}], sum);
#endfor
    return sum;
}

fn merge_teams(row: u32, quad: u32) -> SoftmaxState {
    var merged = EMPTY_STATE;
    for (var team_row = row; team_row < TEAMS * ROWS; team_row += ROWS) {
        merged = merge_states(merged, SoftmaxState(scratch[team_row * STRIDE + quad], row_stats[team_row], dot(row_quad_stats(team_row), vec4f(1.0))));
    }
    return merged;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let tile = tile_of(group, groups);
    let kv_head = group.x % KV_HEADS;
    let workgroup_row = group.x / KV_HEADS * ROWS;
    let start = group.z * batch.split_keys;
    let end = min(start + batch.split_keys, tile.first_position + tile.tokens);
    if start >= end || workgroup_row >= tile.tokens * GQA_GROUP { return; }

    let rows = min(ROWS, tile.tokens * GQA_GROUP - workgroup_row);
    let lane = thread % TEAM_LANES;
    let team = thread / TEAM_LANES;
    let table_start = tile.slot * TABLE_PAGES;
    let first_page = min(start + team * PAGE_TOKENS, end - 1u) / PAGE_TOKENS;
    var page = page_table[table_start + first_page];
    var next_page = page_table[table_start + min(first_page + TEAMS, (end - 1u) / PAGE_TOKENS)];
    var stored_keys = page_keys(page, kv_head, lane);
    var stored_values = page_values(page, kv_head, end - 1u - first_page * PAGE_TOKENS, lane);
    for (var row = team; row < rows; row += TEAMS) {
        let query = queries[head_index(tile, kv_head, workgroup_row + row) * HEAD_QUADS + lane];
        query_tile[row * HEAD_QUADS + lane % 4u * SCORE_PARTS + lane / 4u] = query;
    }
    workgroupBarrier();

    let has_row = lane / 4u < rows;
    let own_team_row = team * ROWS + lane / 4u;
    let visible = min(end, tile.first_position + (workgroup_row + lane / 4u) / GQA_GROUP + 1u);
    var running = vec2f(MASKED, 0.0);
    var sums: array<vec4f, ROWS>;
    for (var round_start = start; round_start < end; round_start += ROUND_KEYS) {
        let first_key = round_start + team * PAGE_TOKENS;
        let next_key = first_key + ROUND_KEYS;
        let keys = array(
#for i in range(8)
            unpack_f16x8(stored_keys[{{ i }}]),
#endfor
        );
        if next_key < end {
            page = next_page;
            next_page = page_table[table_start + min(next_key + ROUND_KEYS, end - 1u) / PAGE_TOKENS];
            stored_keys = page_keys(page, kv_head, lane);
        }
        for (var row = 0u; row < rows; row++) {
            scratch[(team * ROWS + row) * STRIDE + lane] = partial_scores(keys, row * HEAD_QUADS + lane / 4u);
        }
        let own_keys = first_key + lane % 4u + vec4u(0u, 4u, 8u, 12u);
        running = online_softmax_step(running, has_row, own_team_row, lane % 4u, own_keys < vec4u(visible));

        let values = array(
#for k in range(PAGE_TOKENS)
            vec4f(unpack2x16float(stored_values[{{ k }}].x), unpack2x16float(stored_values[{{ k }}].y)),
#endfor
        );
        if next_key < end { stored_values = page_values(page, kv_head, end - 1u - next_key, lane); }
#for r in range(ROWS)
        sums[{{ r }}] = add_values(values, team * ROWS + {{ r }}u, sums[{{ r }}]);
#endfor
    }

    workgroupBarrier();
#for r in range(ROWS)
    scratch[(team * ROWS + {{ r }}u) * STRIDE + lane] = sums[{{ r }}];
#endfor
    if has_row { quad_stats[own_team_row * 4u + lane % 4u] = running.y; }
    if has_row && lane % 4u == 0u { row_stats[own_team_row] = running.x; }
    workgroupBarrier();
    for (var row = team; row < rows; row += TEAMS) {
        let merged = merge_teams(row, lane);
        store_output(head_index(tile, kv_head, workgroup_row + row), group.z, lane, merged.sum, vec2f(merged.row_max, merged.row_sum));
    }
}
