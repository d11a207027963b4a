// Addresses in one layer's paged KV cache, which is f16, in octets of eight dimensions (16 bytes). A page holds, for
// each head, its keys and then its values. Keys are ordered by dimension and then position, and values the other way,
// so that reads coalesce: threads divide keys by position, and values by dimension.

const HEAD_OCTETS = HEAD_SIZE / 8u;

fn head_start(page: u32, head: u32) -> u32 {
    return (page * KV_HEADS + head) * 2u * PAGE_TOKENS * HEAD_OCTETS;
}

fn key_address(page: u32, head: u32, position: u32, octet: u32) -> u32 {
    return head_start(page, head) + octet * PAGE_TOKENS + position % PAGE_TOKENS;
}

fn value_address(page: u32, head: u32, position: u32, octet: u32) -> u32 {
    return head_start(page, head) + (PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_OCTETS + octet;
}
