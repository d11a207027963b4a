// Bindings and helpers shared by the causal attention kernels, which read the paged KV cache.
//
// A row is one query head of one token. The rows that share a KV head (GQA) are numbered token by token. A workgroup
// takes some of a query tile's rows over one split of its keys (split-K). Scores are in base 2, so softmax uses exp2.

#include "step.wgsl"
#include "kv_cache.wgsl"

var<storage, read> queries: array<vec4f>;
var<storage, {{ kv_cache_access | default("read") }}> kv_cache: array<vec4u>;
var<storage, read> page_table: array<u32>;  // each slot's page numbers: vLLM's block table
var<storage, read_write> mixer_output: array<vec4f>;
var<storage, read_write> partial_outputs: array<vec4f>;
var<storage, read_write> partial_stats: array<vec2f>;

const LANES = HEAD_OCTETS;  // the threads of a team: one for each octet of a head
const HEAD_QUADS = HEAD_SIZE / 4u;
const GQA_GROUP = HEADS / KV_HEADS;
const MASKED = -1e30;  // finite, so that a range with no visible key gives no NaN

struct Vec8 { low: vec4f, high: vec4f }

fn unpack_f16x8(halves: vec4u) -> Vec8 {
    return Vec8(
        vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y)),
        vec4f(unpack2x16float(halves.z), unpack2x16float(halves.w)),
    );
}

fn dot_fma(a: vec4f, b: vec4f, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn add_weighted(sum: Vec8, weight: f32, value: Vec8) -> Vec8 {
    return Vec8(fma(vec4f(weight), value.low, sum.low), fma(vec4f(weight), value.high, sum.high));
}

// The workgroup's query tile. Later tiles see more keys, so they are started first.
fn tile_of(group: vec3u, groups: vec3u) -> Tile {
    return batch.entries[groups.y - 1u - group.y].tile;
}

// The row's index among all the heads of all the step's tokens.
fn head_index(tile: Tile, kv_head: u32, row: u32) -> u32 {
    return (tile.first_token + min(row / GQA_GROUP, tile.tokens - 1u)) * HEADS + kv_head * GQA_GROUP + row % GQA_GROUP;
}

// Writes a quad of the output or, under split-K, a partial result for attention_merge.wgsl.
// `stats` is the row's softmax maximum and sum.
fn store_output(head: u32, split: u32, quad: u32, sum: vec4f, stats: vec2f) {
    if batch.splits == 1u {
        mixer_output[head * HEAD_QUADS + quad] {{ "*=" if gated else "=" }} sum / stats.y;
    } else {
        partial_outputs[(head * batch.splits + split) * HEAD_QUADS + quad] = sum;
        if quad == 0u { partial_stats[head * batch.splits + split] = stats; }
    }
}
