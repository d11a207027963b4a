// Unmasked attention among the tokens of one view of an image, on matrix cores. Heads are padded with zeros.

#include "mma_common.wgsl"
#include "flash_attention.wgsl"

struct View { first_patch: u32, patches: u32 }

var<storage, read> views: array<View>;
// Each token's queries, keys and values. Writable only so that its loads stay ahead of their use.
var<storage, read_write> input: array<vec4f>;
var<storage, read_write> output: array<vec4f>;

const QUADS = HEADS * HEAD_QUADS;
const QUERY_SCALE = 1.4426950408889634 / sqrt(f32(4u * HEAD_QUADS));  // with log2(e), for exp2

struct Work {
    first_token: u32,
    head: u32,
    start: u32,
    end: u32,
}

fn key_task(task: u32) -> vec2u { return vec2u(task / PADDED_OCTETS, task % PADDED_OCTETS); }
fn value_task(task: u32) -> vec2u { return key_task(task); }

// `part` is 0 for queries, 1 for keys and 2 for values.
fn load_octet(work: Work, token: u32, part: u32, octet: u32, scale: f32) -> vec4u {
    let quads = 2u * octet + vec2u(0u, 1u);
    let addresses = (3u * token + part) * QUADS + work.head * HEAD_QUADS + min(quads, vec2u(HEAD_QUADS - 1u));
    let scales = select(vec2f(), vec2f(scale), quads < vec2u(HEAD_QUADS));
    return pack_f16x8(input[addresses.x] * scales.x, input[addresses.y] * scales.y);
}

fn load_query(work: Work, row: u32, octet: u32) -> vec4u {
    return load_octet(work, min(work.first_token + row, work.end - 1u), 0u, octet, QUERY_SCALE);
}

fn load_key(work: Work, key: u32, octet: u32) -> vec4u { return load_octet(work, key, 1u, octet, 1.0); }
fn load_value(work: Work, key: u32, octet: u32) -> vec4u { return load_octet(work, key, 2u, octet, 1.0); }
fn visible_end(work: Work, row: u32) -> u32 { return work.end; }

fn store_row(work: Work, row: u32, quad: u32, sum: vec4f, stats: vec2f) {
    let token = work.first_token + row;
    if token < work.end && quad < HEAD_QUADS { output[token * QUADS + work.head * HEAD_QUADS + quad] = sum / stats.y; }
}

@compute @workgroup_size(THREADS) {{ "@subgroup_size(SUBGROUP_SIZE)" if pin_subgroup_size }}
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let start = views[group.z].first_patch / PATCHES_PER_TOKEN;
    let end = start + views[group.z].patches / PATCHES_PER_TOKEN;
    let first_token = start + group.x * TILE_ROWS;
    if first_token < end { attend(Work(first_token, group.y, start, end), subgroup, lane); }
}
