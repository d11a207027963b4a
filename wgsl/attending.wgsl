// What the attention kernels share. A workgroup takes one split of one tile's context, for some of its rows.
// A row is one query head of one token; the rows that share a KV head are numbered token by token.

#include "step.wgsl"
#include "cache.wgsl"

var<storage, read> queries: array<vec4f>;
var<storage, read> cache: array<vec4u>;
var<storage, read> page_table: array<u32>;
var<storage, read_write> attended: array<vec4f>;
var<storage, read_write> split_sums: array<vec4f>;
var<storage, read_write> split_weights: array<vec2f>;

const LANES = HEAD_OCTETS;
const HEAD_QUADS = HEAD_SIZE / 4u;
const GROUP = HEADS / KV_HEADS;
const MASKED = -1e30;  // finite, so that a run with no visible key gives no NaN

struct Eight { low: vec4f, high: vec4f }

fn widen(halves: vec4u) -> Eight {
    return Eight(
        vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y)),
        vec4f(unpack2x16float(halves.z), unpack2x16float(halves.w)),
    );
}

fn dot_add(a: vec4f, b: vec4f, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn add_weighted(sum: Eight, weight: f32, value: Eight) -> Eight {
    return Eight(fma(vec4f(weight), value.low, sum.low), fma(vec4f(weight), value.high, sum.high));
}

// Later tiles see more keys, so they start first.
fn tile_of(group: vec3u, groups: vec3u) -> Tile {
    return batch.entries[groups.y - 1u - group.y].tile;
}

// The row's place among all the heads of all the step's tokens.
fn head_index(tile: Tile, kv_head: u32, row: u32) -> u32 {
    return (tile.first_token + min(row / GROUP, tile.tokens - 1u)) * HEADS + kv_head * GROUP + row % GROUP;
}

// `weight` is the highest score, and the total weight relative to it.
fn emit(head: u32, split: u32, quad: u32, sum: vec4f, weight: vec2f) {
    if batch.splits == 1u {
        attended[head * HEAD_QUADS + quad] {{ "*=" if gated else "=" }} sum / weight.y;
    } else {
        split_sums[(head * batch.splits + split) * HEAD_QUADS + quad] = sum;
        if quad == 0u { split_weights[head * batch.splits + split] = weight; }
    }
}
