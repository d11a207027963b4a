// Epilogue for the fused QKV projection. Applies RoPE to Q and K, and writes K and V to the KV cache.

#include "kv_cache.wgsl"

var<storage, read> rope_cos_sin: array<vec4f>;
var<storage, read_write> queries: array<vec4f>;
var<storage, read_write> kv_cache: array<vec2u>;

const HEAD_QUADS = HEAD_SIZE / 4u;
const QUERY_SCALE = 1.4426950408889634 / sqrt(f32(HEAD_SIZE));  // with log2(e), so that attention can use exp2

fn epilogue(token: u32, quad: u32, value: vec4f) {
    let entry = batch.entries[token].token;
    let rotation = rope_cos_sin[token * HEAD_QUADS + quad % HEAD_QUADS];
    // GGUF orders the rows so that neighbours rotate together.
    let rotated = value * rotation.xxzz + value.yxwz * rotation.yyww * vec4f(-1.0, 1.0, -1.0, 1.0);
    let head = quad / HEAD_QUADS;
    if head < HEADS {
        queries[token * HEADS * HEAD_QUADS + quad] = rotated * QUERY_SCALE;
        return;
    }
    let is_key = head < HEADS + KV_HEADS;
    let kv_head = (head - HEADS) % KV_HEADS;
    let octet = quad % HEAD_QUADS / 2u;
    let address = select(
        value_address(entry.page, kv_head, entry.position, octet),
        key_address(entry.page, kv_head, entry.position, octet),
        is_key,
    );
    let cached = select(value, rotated, is_key);
    kv_cache[address * 2u + quad % 2u] = vec2u(pack2x16float(cached.xy), pack2x16float(cached.zw));
}
