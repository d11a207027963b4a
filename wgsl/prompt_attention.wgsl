// Attention as in attention.wgsl, for the many rows of a prompt, as two matrix products through workgroup memory.
//
// A round takes KEYS keys. Eight stages multiply the queries by those keys, LANES dimensions at a time, and eight more
// multiply the weights by the values, LANES keys at a time. Each of TEAMS teams has ROWS rows, and each of its lanes
// has eight of the keys, and then eight of the dimensions. While one stage is multiplied, the next is on its way.

#include "attending.wgsl"

#set lanes = HEAD_SIZE // 8
#set row_quads = ROWS // 4
const THREADS = TEAMS * LANES;
const KEYS = 8u * LANES;
const STAGES = 8u;
const TILE_ROWS = TEAMS * ROWS;
const ROW_QUADS = ROWS / 4u;

// A stage's left side is queries or weights, and its right side keys or values. Stages take turns in two halves.
const WEIGHT_STRIDE = TILE_ROWS / 4u + 2u;  // padded against bank conflicts, as is the next
const QUERY_STRIDE = TILE_ROWS + 2u;
const LEFT = LANES * WEIGHT_STRIDE;
const RIGHT = LANES * HEAD_QUADS;
var<workgroup> left: array<vec4f, 2u * LEFT>;
var<workgroup> right: array<vec4f, 2u * RIGHT>;

// A thread's share of a stage's loads.
#set query_loads = row_quads
#set cache_loads = lanes // TEAMS
const STAGE_QUADS = LANES / 4u;
alias Queries = array<vec4f, {{ query_loads }}>;
alias Cached = array<vec4u, {{ cache_loads }}>;
alias Rows = array<vec4f, ROW_QUADS>;

struct Work {
    tile: Tile,
    kv_head: u32,
    first_row: u32,
    end: u32,
    thread: u32,
}

fn page_of(work: Work, key: u32) -> u32 {
    return page_table[work.tile.slot * TABLE_PAGES + min(key, work.end - 1u) / PAGE_TOKENS];
}

fn fetch_queries(work: Work, stage: u32) -> Queries {
    var fetched: Queries;
#for i in range(query_loads)
    let task{{ i }} = work.thread + {{ i }}u * THREADS;
    let head{{ i }} = head_index(work.tile, work.kv_head, work.first_row + task{{ i }} / STAGE_QUADS);
    fetched[{{ i }}] = queries[head{{ i }} * HEAD_QUADS + stage * STAGE_QUADS + task{{ i }} % STAGE_QUADS];
#endfor
    return fetched;
}

fn fetch_keys(work: Work, first_key: u32, stage: u32) -> Cached {
    var fetched: Cached;
#for i in range(cache_loads)
    let task{{ i }} = work.thread + {{ i }}u * THREADS;
    let key{{ i }} = first_key + task{{ i }} % KEYS;
    fetched[{{ i }}] = cache[key_address(page_of(work, key{{ i }}), work.kv_head, key{{ i }}, stage * LANES / 8u + task{{ i }} / KEYS)];
#endfor
    return fetched;
}

// What the page's last owner left past the end may be NaN, which a weight of 0 would not cancel, so it is not read.
fn fetch_values(work: Work, first_key: u32) -> Cached {
    var fetched: Cached;
#for i in range(cache_loads)
    let task{{ i }} = work.thread + {{ i }}u * THREADS;
    let key{{ i }} = min(first_key + task{{ i }} / LANES, work.end - 1u);
    fetched[{{ i }}] = cache[value_address(page_of(work, key{{ i }}), work.kv_head, key{{ i }}, task{{ i }} % LANES)];
#endfor
    return fetched;
}

fn store_queries(fetched: Queries, half: u32, thread: u32) {
#for i in range(query_loads)
    let task{{ i }} = thread + {{ i }}u * THREADS;
    left[half * LEFT + task{{ i }} % STAGE_QUADS * QUERY_STRIDE + task{{ i }} / STAGE_QUADS] = fetched[{{ i }}];
#endfor
}

// Each run of tasks becomes two: their low quads, then their high ones.
fn store_cached(fetched: Cached, run: u32, half: u32, thread: u32) {
#for i in range(cache_loads)
    let task{{ i }} = thread + {{ i }}u * THREADS;
    let wide{{ i }} = widen(fetched[{{ i }}]);
    right[half * RIGHT + task{{ i }} + task{{ i }} / run * run] = wide{{ i }}.low;
    right[half * RIGHT + task{{ i }} + task{{ i }} / run * run + run] = wide{{ i }}.high;
#endfor
}

fn weights_at(half: u32, lane: u32, team: u32, row_quad: u32) -> u32 {
    return half * LEFT + lane * WEIGHT_STRIDE + row_quad * TEAMS + team;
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
    let work = Work(tile, group.x % KV_HEADS, group.x / KV_HEADS * TILE_ROWS, end, thread);

    // Neighbouring threads that read the same word of workgroup memory are served together.
    let lane = thread / 2u % LANES;
    let team = thread / (2u * LANES) * 2u + thread % 2u;
    var peak = Rows({{ "vec4f(MASKED), " * row_quads }});
    var total = Rows();
    var sum: array<Eight, ROWS>;
    var next_queries = fetch_queries(work, 0u);
    var next = fetch_keys(work, start, 0u);

    for (var first_key = start; first_key < end; first_key += KEYS) {
        var score = array<Rows, 8>();
        for (var stage = 0u; stage < STAGES; stage++) {
            let half = stage % 2u;
            store_queries(next_queries, half, thread);
            store_cached(next, KEYS, half, thread);
            workgroupBarrier();
            next_queries = fetch_queries(work, (stage + 1u) % STAGES);
            if stage + 1u < STAGES { next = fetch_keys(work, first_key, stage + 1u); } else { next = fetch_values(work, first_key); }
#for quad in range(lanes // 4)
            {
    #for r in range(ROWS)
                let q{{ r }} = left[half * LEFT + {{ quad }}u * QUERY_STRIDE + {{ r }}u * TEAMS + team];
    #endfor
    #for k in range(8)
                let k{{ k }} = right[half * RIGHT + {{ quad }}u * KEYS + {{ k }}u * LANES + lane];
        #for r in range(ROWS)
                score[{{ k }}][{{ r // 4 }}][{{ r % 4 }}] = dot_add(q{{ r }}, k{{ k }}, score[{{ k }}][{{ r // 4 }}][{{ r % 4 }}]);
        #endfor
    #endfor
            }
#endfor
        }

#for q in range(row_quads)
        {
            let rows = work.first_row + (vec4u(0u, 1u, 2u, 3u) + {{ 4 * q }}u) * TEAMS + team;
            let visible = min(vec4u(end), tile.first_position + rows / GROUP + 1u);
            var highest = peak[{{ q }}];
    #for k in range(8)
            score[{{ k }}][{{ q }}] = select(vec4f(2.0 * MASKED), score[{{ k }}][{{ q }}], vec4u(first_key + {{ k }}u * LANES + lane) < visible);
            highest = max(highest, score[{{ k }}][{{ q }}]);
    #endfor
            left[weights_at(0u, lane, team, {{ q }}u)] = highest;
        }
#endfor
        workgroupBarrier();
#for q in range(row_quads)
        {
            var highest = vec4f(MASKED);
            for (var other = 0u; other < LANES; other++) { highest = max(highest, left[weights_at(0u, other, team, {{ q }}u)]); }
            let decay = exp2(peak[{{ q }}] - highest);
            peak[{{ q }}] = highest;
            total[{{ q }}] *= decay;
    #for i in range(4)
            sum[{{ 4 * q + i }}] = Eight(sum[{{ 4 * q + i }}].low * decay[{{ i }}], sum[{{ 4 * q + i }}].high * decay[{{ i }}]);
    #endfor
        }
#endfor
        workgroupBarrier();

        for (var stage = 0u; stage < STAGES && first_key + stage * LANES < end; stage++) {
            let half = stage % 2u;
            var own = score[0];
#for k in range(1, 8)
            if stage == {{ k }}u { own = score[{{ k }}]; }
#endfor
#for q in range(row_quads)
            let weights{{ q }} = exp2(own[{{ q }}] - peak[{{ q }}]);
            total[{{ q }}] += weights{{ q }};
            left[weights_at(half, lane, team, {{ q }}u)] = weights{{ q }};
#endfor
            store_cached(next, LANES, half, thread);
            workgroupBarrier();
            let following = first_key + (stage + 1u) * LANES;
            if stage + 1u < STAGES { next = fetch_values(work, following); } else { next = fetch_keys(work, following, 0u); }
#for key in range(lanes)
            {
                let at = half * RIGHT + {{ key }}u * HEAD_QUADS + lane;
                let value = Eight(right[at], right[at + LANES]);
    #for q in range(row_quads)
                let w{{ q }} = left[weights_at(half, {{ key }}u, team, {{ q }}u)];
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
    left[weights_at(0u, lane, team, {{ q }}u)] = total[{{ q }}];
#endfor
    workgroupBarrier();
#for q in range(row_quads)
    total[{{ q }}] = vec4f();
    for (var other = 0u; other < LANES; other++) { total[{{ q }}] += left[weights_at(0u, other, team, {{ q }}u)]; }
#endfor
#for r in range(ROWS)
    {
        let row = work.first_row + {{ r }}u * TEAMS + team;
        let weight = vec2f(peak[{{ r // 4 }}][{{ r % 4 }}], total[{{ r // 4 }}][{{ r % 4 }}]);
        if row < tile.tokens * GROUP {
            emit(head_index(tile, work.kv_head, row), group.z, lane * 2u, sum[{{ r }}].low, weight);
            emit(head_index(tile, work.kv_head, row), group.z, lane * 2u + 1u, sum[{{ r }}].high, weight);
        }
    }
#endfor
}
