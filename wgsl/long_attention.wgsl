// Causal attention of a few rows over a long context, where what counts is to read the cache without a pause.
//
// A team takes one page in each round, for all of the workgroup's ROWS rows, and asks for its next page before it
// starts. Each lane scores four keys over 16 dimensions, and later sums the values for one quad of dimensions.
// In between, four lanes to a row turn scores into weights.

#include "attending.wgsl"
#include "part.wgsl"

var<storage, read> cache_quads: array<vec2u>;  // the cache again, in smaller words

const TEAM = HEAD_QUADS;
const THREADS = TEAMS * TEAM;
const ROUND_KEYS = TEAMS * PAGE_TOKENS;
const SHARES = TEAM / 4u;  // of a score
const STRIDE = TEAM + 4u;  // padded against bank conflicts

// The next four are laid out by team and then by row. A `place` counts rows in that order.
var<workgroup> scratch: array<vec4f, TEAMS * ROWS * STRIDE>;  // each lane's share of the scores; at the end its sums
var<workgroup> weights: array<vec4f, TEAMS * ROWS * 4u>;
var<workgroup> fours: array<f32, TEAMS * ROWS * 4u>;  // of four keys, the highest score; at the end their total weight
var<workgroup> factors: array<f32, TEAMS * ROWS>;  // by which a round shrinks the sums; at the end the peaks
var<workgroup> own_queries: array<vec4f, ROWS * HEAD_QUADS>;  // transposed, so that neighbours read neighbours

// A lane's keys lie four apart, for the same reason.
fn page_keys(page: u32, kv_head: u32, lane: u32) -> array<vec4u, 8> {
    let first = key_address(page, kv_head, lane % 4u, lane / 4u * 2u);
    return array(
#for i in range(8)
        cache[first + {{ i % 2 }}u * PAGE_TOKENS + {{ i // 2 * 4 }}u],
#endfor
    );
}

// What the page's last owner left past the end may be NaN, which a weight of 0 would not cancel, so it is not read.
fn page_values(page: u32, kv_head: u32, last: u32, lane: u32) -> array<vec2u, PAGE_TOKENS> {
    let first = value_address(page, kv_head, 0u, 0u) * 2u + lane;
    return array(
#for k in range(PAGE_TOKENS)
        cache_quads[first + min({{ k }}u, last) * HEAD_QUADS],
#endfor
    );
}

fn share_of_scores(keys: array<Eight, 8>, query: u32) -> vec4f {
    var score = vec4f();
#for octet in range(2)
    let q{{ octet }} = Eight(own_queries[query + {{ 2 * octet }}u * SHARES], own_queries[query + {{ 2 * octet + 1 }}u * SHARES]);
    #for k in range(4)
    score[{{ k }}] = dot_add(q{{ octet }}.low, keys[{{ 2 * k + octet }}].low, score[{{ k }}]);
    score[{{ k }}] = dot_add(q{{ octet }}.high, keys[{{ 2 * k + octet }}].high, score[{{ k }}]);
    #endfor
#endfor
    return score;
}

fn fours_of(place: u32) -> vec4f {
    return vec4f(fours[place * 4u], fours[place * 4u + 1u], fours[place * 4u + 2u], fours[place * 4u + 3u]);
}

fn highest(v: vec4f) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

// Takes and gives the row's highest score so far, and the total weight of this lane's keys relative to it.
fn soften(running: vec2f, has_row: bool, place: u32, four: u32, is_visible: vec4<bool>) -> vec2f {
    var scores = vec4f();
    var updated = running;
    workgroupBarrier();
    if has_row {
        for (var share = 0u; share < SHARES; share++) { scores += scratch[place * STRIDE + share * 4u + four]; }
        scores = select(vec4f(2.0 * MASKED), scores, is_visible);
        fours[place * 4u + four] = highest(scores);
    }
    workgroupBarrier();
    if has_row {
        let peak = max(running.x, highest(fours_of(place)));
        let decay = exp2(running.x - peak);
        let own_weights = exp2(scores - peak);
        updated = vec2f(peak, running.y * decay + dot(own_weights, vec4f(1.0)));
        weights[place * 4u + four] = own_weights;
        if four == 0u { factors[place] = decay; }
    }
    workgroupBarrier();
    return updated;
}

fn add_values(values: array<vec4f, PAGE_TOKENS>, place: u32, before: vec4f) -> vec4f {
    var sum = before * factors[place];
#for k in range(PAGE_TOKENS)
    sum = fma(vec4f(weights[place * 4u + {{ k % 4 }}u][{{ k // 4 }}]), values[{{ k }}], sum);
#endfor
    return sum;
}

fn join_teams(row: u32, quad: u32) -> Part {
    var joined = NO_KEYS;
    for (var place = row; place < TEAMS * ROWS; place += ROWS) {
        joined = join(joined, Part(scratch[place * STRIDE + quad], factors[place], dot(fours_of(place), vec4f(1.0))));
    }
    return joined;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let tile = tile_of(group, groups);
    let kv_head = group.x % KV_HEADS;
    let group_row = group.x / KV_HEADS * ROWS;
    let start = group.z * batch.split_keys;
    let end = min(start + batch.split_keys, tile.first_position + tile.tokens);
    if start >= end || group_row >= tile.tokens * GROUP { return; }

    let rows = min(ROWS, tile.tokens * GROUP - group_row);
    let lane = thread % TEAM;
    let team = thread / TEAM;
    let pages = tile.slot * TABLE_PAGES;
    let first_page = min(start + team * PAGE_TOKENS, end - 1u) / PAGE_TOKENS;
    var page = page_table[pages + first_page];
    var next_page = page_table[pages + min(first_page + TEAMS, (end - 1u) / PAGE_TOKENS)];
    var stored_keys = page_keys(page, kv_head, lane);
    var stored_values = page_values(page, kv_head, end - 1u - first_page * PAGE_TOKENS, lane);
    for (var row = team; row < rows; row += TEAMS) {
        let query = queries[head_index(tile, kv_head, group_row + row) * HEAD_QUADS + lane];
        own_queries[row * HEAD_QUADS + lane % 4u * SHARES + lane / 4u] = query;
    }
    workgroupBarrier();

    let has_row = lane / 4u < rows;
    let own_place = team * ROWS + lane / 4u;
    let visible = min(end, tile.first_position + (group_row + lane / 4u) / GROUP + 1u);
    var running = vec2f(MASKED, 0.0);
    var sums: array<vec4f, ROWS>;
    for (var round_start = start; round_start < end; round_start += ROUND_KEYS) {
        let first_key = round_start + team * PAGE_TOKENS;
        let next_key = first_key + ROUND_KEYS;
        let keys = array(
#for i in range(8)
            widen(stored_keys[{{ i }}]),
#endfor
        );
        if next_key < end {
            page = next_page;
            next_page = page_table[pages + min(next_key + ROUND_KEYS, end - 1u) / PAGE_TOKENS];
            stored_keys = page_keys(page, kv_head, lane);
        }
        for (var row = 0u; row < rows; row++) {
            scratch[(team * ROWS + row) * STRIDE + lane] = share_of_scores(keys, row * HEAD_QUADS + lane / 4u);
        }
        let own_keys = first_key + lane % 4u + vec4u(0u, 4u, 8u, 12u);
        running = soften(running, has_row, own_place, lane % 4u, own_keys < vec4u(visible));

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
    if has_row { fours[own_place * 4u + lane % 4u] = running.y; }
    if has_row && lane % 4u == 0u { factors[own_place] = running.x; }
    workgroupBarrier();
    for (var row = team; row < rows; row += TEAMS) {
        let joined = join_teams(row, lane);
        emit(head_index(tile, kv_head, group_row + row), group.z, lane, joined.sum, vec2f(joined.peak, joined.total));
    }
}
