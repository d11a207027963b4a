// Causal attention over the paged cache, with a running softmax, for short contexts or any head size.
//
// A team of LANES threads takes ROWS rows through KEYS keys at a time: its lanes share out the keys to score them, then
// the dimensions to sum the values. A workgroup has BANDS teams side by side on different rows, for each of SLICES runs
// of keys.

#include "attending.wgsl"
#include "part.wgsl"

const TEAMS = BANDS * SLICES;
const GROUP_ROWS = BANDS * ROWS;
const THREADS = TEAMS * LANES;
#set lane_keys = KEYS * 8 // HEAD_SIZE

// The scratch space holds the teams' key weights, then each lane's highest score, and at the end the teams' sums.
// Long runs of keys need several workgroups on a core, so there the sums take the place of the rest.
const WEIGHT_STRIDE = ROWS * KEYS + 16u;  // padded against bank conflicts, as is the next
const LANE_STRIDE = ROWS * LANES + 16u;
const HIGHEST = TEAMS * WEIGHT_STRIDE;
const HIGHEST_END = HIGHEST + TEAMS * LANE_STRIDE;
const SUMS = select(0u, HIGHEST_END, KEYS == PAGE_TOKENS);
var<workgroup> scratch: array<f32, max(HIGHEST_END, SUMS + TEAMS * ROWS * HEAD_SIZE)>;
var<workgroup> team_weights: array<vec2f, TEAMS * ROWS>;

fn store_sum(quad: u32, sum: vec4f) {
#for i in range(4)
    scratch[SUMS + 4u * quad + {{ i }}u] = sum[{{ i }}];
#endfor
}

fn stored_sum(quad: u32) -> vec4f {
    let first = SUMS + 4u * quad;
    return vec4f(scratch[first], scratch[first + 1u], scratch[first + 2u], scratch[first + 3u]);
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

fn join_slices(tile: Tile, kv_head: u32, split: u32, group_row: u32, slices: u32, thread: u32) {
    for (var task = thread; task < GROUP_ROWS * HEAD_QUADS; task += THREADS) {
        let row = task / HEAD_QUADS;
        if group_row + row >= tile.tokens * GROUP { break; }
        var joined = NO_KEYS;
        for (var slice = 0u; slice < slices; slice++) {
            let weight = team_weights[slice * GROUP_ROWS + row];
            joined = join(joined, Part(stored_sum(slice * GROUP_ROWS * HEAD_QUADS + task), weight.x, weight.y));
        }
        emit(head_index(tile, kv_head, group_row + row), split, task % HEAD_QUADS, joined.sum, vec2f(joined.peak, joined.total));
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
    let group_row = group.x / KV_HEADS * GROUP_ROWS;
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
            scratch[HIGHEST + team * LANE_STRIDE + {{ r }}u * LANES + lane] = highest;
        }
#endfor
        workgroupBarrier();

#for r in range(ROWS)
        {
            var highest = peak[{{ r }}];
            for (var i = 0u; i < LANES; i++) { highest = max(highest, scratch[HIGHEST + team * LANE_STRIDE + {{ r }}u * LANES + i]); }
            let decay = exp2(peak[{{ r }}] - highest);
            peak[{{ r }}] = highest;
            total[{{ r }}] *= decay;
            sum[{{ r }}] = Eight(sum[{{ r }}].low * decay, sum[{{ r }}].high * decay);
    #for k in range(lane_keys)
            scratch[team * WEIGHT_STRIDE + {{ r }}u * KEYS + {{ k }}u * LANES + lane] = exp2(score[{{ r }}][{{ k }}] - highest);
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
                let weight{{ r }} = scratch[team * WEIGHT_STRIDE + {{ r }}u * KEYS + offset + {{ k }}u];
                sum[{{ r }}] = add_weighted(sum[{{ r }}], weight{{ r }}, value);
                total[{{ r }}] += weight{{ r }};
    #endfor
            }
#endfor
        }
    }

    if SUMS == 0u { workgroupBarrier(); }
#for r in range(ROWS)
    store_sum((team * ROWS + {{ r }}u) * HEAD_QUADS + lane * 2u, sum[{{ r }}].low);
    store_sum((team * ROWS + {{ r }}u) * HEAD_QUADS + lane * 2u + 1u, sum[{{ r }}].high);
    if lane == 0u { team_weights[team * ROWS + {{ r }}u] = vec2f(peak[{{ r }}], total[{{ r }}]); }
#endfor
    workgroupBarrier();
    join_slices(tile, kv_head, split, group_row, min(SLICES, (end - start + KEYS - 1u) / KEYS), thread);
}
