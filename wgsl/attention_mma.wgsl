// Causal attention over the paged KV cache, on matrix cores.

// The cache is only read. But compilers move a read-only load down to its first use, which would undo the prefetching.
#set kv_cache_access = "read_write"

#include "mma_common.wgsl"
#include "attention_common.wgsl"
#include "flash_attention.wgsl"

struct Work {
    tile: Tile,
    kv_head: u32,
    first_row: u32,
    split: u32,
    start: u32,
    end: u32,
}

// A task's key and octet, in the order in which they lie in the cache.
fn key_task(task: u32) -> vec2u { return vec2u(task % KEYS, task / KEYS); }
fn value_task(task: u32) -> vec2u { return vec2u(task / HEAD_OCTETS, task % HEAD_OCTETS); }

fn page_of(work: Work, key: u32) -> u32 {
    return page_table[work.tile.slot * TABLE_PAGES + key / PAGE_TOKENS];
}

fn load_key(work: Work, key: u32, octet: u32) -> vec4u {
    return kv_cache[key_address(page_of(work, key), work.kv_head, key, octet)];
}

fn load_value(work: Work, key: u32, octet: u32) -> vec4u {
    return kv_cache[value_address(page_of(work, key), work.kv_head, key, octet)];
}

fn load_query(work: Work, row: u32, octet: u32) -> vec4u {
    let quad = head_index(work.tile, work.kv_head, work.first_row + row) * HEAD_QUADS + 2u * octet;
    return pack_f16x8(queries[quad], queries[quad + 1u]);
}

fn visible_end(work: Work, row: u32) -> u32 {
    return min(work.end, work.tile.first_position + (work.first_row + row) / GQA_GROUP + 1u);
}

fn store_row(work: Work, row: u32, quad: u32, sum: vec4f, stats: vec2f) {
    if work.first_row + row < work.tile.tokens * GQA_GROUP {
        store_output(head_index(work.tile, work.kv_head, work.first_row + row), work.split, quad, sum, stats);
    }
}

@compute @workgroup_size(THREADS) {{ "@subgroup_size(SUBGROUP_SIZE)" if pin_subgroup_size }}
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let tile = tile_of(group, groups);
    let start = group.z * batch.split_keys;
    let end = min(start + batch.split_keys, tile.first_position + tile.tokens);
    if start < end {
        attend(Work(tile, group.x % KV_HEADS, group.x / KV_HEADS * TILE_ROWS, group.z, start, end), subgroup, lane);
    }
}
