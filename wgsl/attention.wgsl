// Causal attention over the paged cache, with a running softmax, for one split of one tile's context.
//
// A row is one query head of one token; the rows that share a KV head are numbered token by token. A team of LANES
// threads takes ROWS rows through KEYS keys at a time: its lanes share out the keys to score them, then the dimensions
// to sum the values. A workgroup has BANDS teams side by side on different rows, for each of SLICES runs of keys.

#include "step.wgsl"
#include "cache.wgsl"

var<storage, read> queries: array<vec4f>;
var<storage, read> cache: array<vec4u>;
var<storage, read> page_table: array<u32>;
var<storage, read_write> attended: array<vec4f>;
var<storage, read_write> split_sums: array<vec4f>;
var<storage, read_write> split_weights: array<vec2f>;  // the highest score, and the total weight relative to it

const LANES = HEAD_OCTETS;
const HEAD_QUADS = HEAD_SIZE / 4u;
const TEAMS = BANDS * SLICES;
const THREADS = TEAMS * LANES;
const GROUP = HEADS / KV_HEADS;
const MASKED = -1e30;  // finite, so that a run with no visible key gives no NaN
#set lane_keys = KEYS * 8 // HEAD_SIZE

// Padded against bank conflicts.
const WEIGHT_STRIDE = ROWS * KEYS + 16u;
const LANE_STRIDE = ROWS * LANES + 16u;
var<workgroup> key_weights: array<f32, TEAMS * WEIGHT_STRIDE>;
var<workgroup> by_lane: array<f32, TEAMS * LANE_STRIDE>;
var<workgroup> team_sums: array<vec4f, TEAMS * HEAD_QUADS>;
var<workgroup> team_weights: array<vec2f, TEAMS>;

struct Eight { low: vec4f, high: vec4f }

fn widen(halves: vec4u) -> Eight {
    return Eight(
        vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y)),
        vec4f(unpack2x16float(halves.z), unpack2x16float(halves.w)),
    );
}

// What the page's last owner left past the end may be NaN, which a weight of 0 would not cancel, so it is not read.
fn page_values(pages: u32, kv_head: u32, first_key: u32, end: u32, octet: u32) -> array<vec4u, PAGE_TOKENS> {
    let index = min(first_key, end - 1u) / PAGE_TOKENS;
    let page = page_table[pages + index];
    let last = end - 1u - index * PAGE_TOKENS;
    return array(
#for k in range(PAGE_TOKENS)
        cache[value_address(page, kv_head, min({{ k }}u, last), octet)],
#endfor
    );
}

fn dot_add(a: vec4f, b: vec4f, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// The row's place among all the heads of all the step's tokens.
fn head_index(tile: Tile, kv_head: u32, row: u32) -> u32 {
    return (tile.first_token + min(row / GROUP, tile.tokens - 1u)) * HEADS + kv_head * GROUP + row % GROUP;
}

// Joins the slices of one row of each band, and writes the result.
fn emit(tile: Tile, kv_head: u32, split: u32, first_row: u32, thread: u32) {
    for (var task = thread; task < BANDS * HEAD_QUADS; task += THREADS) {
        let band = task / HEAD_QUADS;
        let quad = task % HEAD_QUADS;
        let row = first_row + band * ROWS;
        if row >= tile.tokens * GROUP { continue; }
        var peak = MASKED;
        for (var slice = 0u; slice < SLICES; slice++) { peak = max(peak, team_weights[slice * BANDS + band].x); }
        var sum = vec4f();
        var total = 0.0;
        for (var slice = 0u; slice < SLICES; slice++) {
            let team = slice * BANDS + band;
            let share = exp2(team_weights[team].x - peak);
            sum += share * team_sums[team * HEAD_QUADS + quad];
            total += share * team_weights[team].y;
        }
        let head = head_index(tile, kv_head, row);
        if batch.splits == 1u {
            attended[head * HEAD_QUADS + quad] {{ "*=" if gated else "=" }} sum / total;
        } else {
            split_sums[(head * batch.splits + split) * HEAD_QUADS + quad] = sum;
            if quad == 0u { split_weights[head * batch.splits + split] = vec2f(peak, total); }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    // Later tiles see more keys, so they start first.
    let tile = batch.entries[groups.y - 1u - group.y].tile;
    let kv_head = group.x % KV_HEADS;
    let group_row = group.x / KV_HEADS * BANDS * ROWS;
    let split = group.z;
    let start = split * batch.split_keys;
    let end = min(start + batch.split_keys, tile.first_position + tile.tokens);
    if start >= end { return; }

    let lane = thread % LANES;
    let team = thread / LANES;
    let first_row = group_row + team % BANDS * ROWS;
    let pages = tile.slot * TABLE_PAGES;
    var peak: array<f32, ROWS>;
    var total: array<f32, ROWS>;
    var sum: array<Eight, ROWS>;
#for r in range(ROWS)
    let query{{ r }} = head_index(tile, kv_head, first_row + {{ r }}u) * HEAD_QUADS;
    peak[{{ r }}] = MASKED;
#endfor

    for (var round_start = start; round_start < end; round_start += SLICES * KEYS) {
        let first_key = round_start + team / BANDS * KEYS;
        // Spelt out, because naga zeroes a variable without an initialiser only once, not on each pass.
        var score = array<array<f32, {{ lane_keys }}>, ROWS>();
#for k in range(lane_keys)
        let key{{ k }} = first_key + {{ k }}u * LANES + lane;
        let page{{ k }} = page_table[pages + min(key{{ k }}, end - 1u) / PAGE_TOKENS];
#endfor
#if KEYS == PAGE_TOKENS
        // With one page to a round, its values can be on their way while its keys are scored.
        let values = page_values(pages, kv_head, first_key, end, lane);
#endif
        if first_key < end {
            for (var first_octet = 0u; first_octet < HEAD_OCTETS; first_octet += UNROLL) {
#for u in range(UNROLL)
                {
                    let octet = first_octet + {{ u }}u;
    #for k in range(lane_keys)
                    let k{{ k }} = widen(cache[key_address(page{{ k }}, kv_head, key{{ k }}, octet)]);
    #endfor
    #for r in range(ROWS)
                    let q{{ r }} = Eight(queries[query{{ r }} + octet * 2u], queries[query{{ r }} + octet * 2u + 1u]);
        #for k in range(lane_keys)
                    score[{{ r }}][{{ k }}] = dot_add(q{{ r }}.high, k{{ k }}.high, dot_add(q{{ r }}.low, k{{ k }}.low, score[{{ r }}][{{ k }}]));
        #endfor
    #endfor
                }
#endfor
            }
        }
#for r in range(ROWS)
        {
            let visible = min(end, tile.first_position + (first_row + {{ r }}u) / GROUP + 1u);
            var highest = MASKED;
    #for k in range(lane_keys)
            score[{{ r }}][{{ k }}] = select(2.0 * MASKED, score[{{ r }}][{{ k }}], key{{ k }} < visible);
            highest = max(highest, score[{{ r }}][{{ k }}]);
    #endfor
            by_lane[team * LANE_STRIDE + {{ r }}u * LANES + lane] = highest;
        }
#endfor
        workgroupBarrier();

#for r in range(ROWS)
        {
            var highest = peak[{{ r }}];
            for (var i = 0u; i < LANES; i++) { highest = max(highest, by_lane[team * LANE_STRIDE + {{ r }}u * LANES + i]); }
            let decay = exp2(peak[{{ r }}] - highest);
            peak[{{ r }}] = highest;
            total[{{ r }}] *= decay;
            sum[{{ r }}] = Eight(sum[{{ r }}].low * decay, sum[{{ r }}].high * decay);
    #for k in range(lane_keys)
            let weight{{ k }} = exp2(score[{{ r }}][{{ k }}] - highest);
            total[{{ r }}] += weight{{ k }};
            key_weights[team * WEIGHT_STRIDE + {{ r }}u * KEYS + {{ k }}u * LANES + lane] = weight{{ k }};
    #endfor
        }
#endfor
        workgroupBarrier();

        for (var offset = 0u; offset < KEYS && first_key + offset < end; offset += PAGE_TOKENS) {
#if KEYS > PAGE_TOKENS
            let values = page_values(pages, kv_head, first_key + offset, end, lane);
#endif
#for k in range(PAGE_TOKENS)
            {
                let value = widen(values[{{ k }}]);
    #for r in range(ROWS)
                let w{{ r }} = vec4f(key_weights[team * WEIGHT_STRIDE + {{ r }}u * KEYS + offset + {{ k }}u]);
                sum[{{ r }}] = Eight(fma(w{{ r }}, value.low, sum[{{ r }}].low), fma(w{{ r }}, value.high, sum[{{ r }}].high));
    #endfor
            }
#endfor
        }
    }

#for r in range(ROWS)
    by_lane[team * LANE_STRIDE + {{ r }}u * LANES + lane] = total[{{ r }}];
#endfor
#for r in range(ROWS)
    workgroupBarrier();
    team_sums[team * HEAD_QUADS + lane * 2u] = sum[{{ r }}].low;
    team_sums[team * HEAD_QUADS + lane * 2u + 1u] = sum[{{ r }}].high;
    if lane == 0u {
        var all_lanes = 0.0;
        for (var i = 0u; i < LANES; i++) { all_lanes += by_lane[team * LANE_STRIDE + {{ r }}u * LANES + i]; }
        team_weights[team] = vec2f(peak[{{ r }}], all_lanes);
    }
    workgroupBarrier();
    emit(tile, kv_head, split, group_row + {{ r }}u, thread);
#endfor
}
