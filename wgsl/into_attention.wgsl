// Ends the product with Q, K and V stacked: rotates Q and K, and files K and V in the cache.

#include "cache.wgsl"

var<storage, read> rotations: array<vec4f>;
var<storage, read_write> queries: array<vec4f>;
var<storage, read_write> cache: array<vec2u>;

const HEAD_QUADS = HEAD_SIZE / 4u;
const QUERY_SCALE = 1.4426950408889634 / sqrt(f32(HEAD_SIZE));  // with log2(e), so that attention can use exp2

fn finish(token: u32, quad: u32, product: vec4f) {
    let place = batch.entries[token].token;
    let rotation = rotations[token * HEAD_QUADS + quad % HEAD_QUADS];
    // GGUF orders the rows so that neighbours rotate together.
    let rotated = product * rotation.xxzz + product.yxwz * rotation.yyww * vec4f(-1.0, 1.0, -1.0, 1.0);
    let head = quad / HEAD_QUADS;
    if head < HEADS {
        queries[token * HEADS * HEAD_QUADS + quad] = rotated * QUERY_SCALE;
        return;
    }
    let is_key = head < HEADS + KV_HEADS;
    let kv_head = (head - HEADS) % KV_HEADS;
    let octet = quad % HEAD_QUADS / 2u;
    let address = select(
        value_address(place.page, kv_head, place.position, octet),
        key_address(place.page, kv_head, place.position, octet),
        is_key,
    );
    let kept = select(product, rotated, is_key);
    cache[address * 2u + quad % 2u] = vec2u(pack2x16float(kept.xy), pack2x16float(kept.zw));
}
