// Repacks GGUF rows into the layout of weight_layout.wgsl. A thread takes one octet of one quad.

#include "weight_layout.wgsl"

struct Upload {
    first_quad: u32,
    rows: array<u32>,
}

var<storage, read> upload: Upload;
var<storage, read_write> repacked: array<vec4u>;

const FORMAT = {{ format }};

// Blocks of 34 and 210 bytes start on any even address.
fn halfword(address: u32) -> u32 {
    return (upload.rows[address / 4u] >> (address % 4u * 8u)) & 0xFFFFu;
}

fn four_bytes(address: u32) -> u32 {
    return halfword(address) | (halfword(address + 2u) << 16u);
}

fn byte(address: u32) -> u32 {
    return (upload.rows[address / 4u] >> (address % 4u * 8u)) & 0xFFu;
}

// Each type defines `quants`, four columns as a byte each, and the `sub_scales` and `scales` that start at a column.
// `row` is the row's byte address. The offsets are those of ggml's block_q8_0, block_q6_K, block_q4_K and block_q5_K.
#if type == "Q8_0"
const BLOCK_BYTES = 34u;  // 32 weights: d, then the quants

fn quants(row: u32, column: u32) -> u32 {
    return four_bytes(row + column / 32u * BLOCK_BYTES + 2u + column % 32u) ^ 0x80808080u;
}

fn scales(row: u32, column: u32) -> u32 {
    let next = min(column + 32u, WIDTH - 32u);
    return halfword(row + column / 32u * BLOCK_BYTES) | (halfword(row + next / 32u * BLOCK_BYTES) << 16u);
}
#elif type == "Q6_K"
const BLOCK_BYTES = 210u;  // 256 weights: low bits, high bits at 128, sub-scales at 192, d at 208

fn quants(row: u32, column: u32) -> u32 {
    let block = row + column / 256u * BLOCK_BYTES;
    let half = column % 256u / 128u;
    let low = four_bytes(block + half * 64u + column % 64u) >> (column % 128u / 64u * 4u);
    let high = four_bytes(block + 128u + half * 32u + column % 32u) >> (column % 128u / 32u * 2u);
    return (low & 0x0F0F0F0Fu) | ((high & 0x03030303u) << 4u);
}

fn sub_scales(row: u32, column: u32) -> u32 {
    return four_bytes(row + column / 256u * BLOCK_BYTES + 192u + column % 256u / 16u);
}

fn scales(row: u32, column: u32) -> u32 {
    return halfword(row + column / 256u * BLOCK_BYTES + 208u);
}
#elif type in ("Q4_K", "Q5_K")
const BLOCK_BYTES = 144u + 32u * FORMAT.high_bits;  // 256 weights: d and dmin, sub-scales at 4, high bits at 16, low bits

fn quants(row: u32, column: u32) -> u32 {
    let block = row + column / 256u * BLOCK_BYTES;
    let sub_block = column % 256u / 32u;
    let low = four_bytes(block + BLOCK_BYTES - 128u + sub_block / 2u * 32u + column % 32u) >> (sub_block % 2u * 4u);
    let high = four_bytes(block + 16u + column % 32u) >> sub_block;
    return (low & 0x0F0F0F0Fu) | ((high & (FORMAT.high_bits * 0x01010101u)) << 4u);
}

// Of a block's eight pairs of six-bit scales and mins, the last four keep their top bits above the first four.
fn scale_min_pair(block: u32, sub_block: u32) -> u32 {
    let front = vec2u(byte(block + 4u + sub_block % 4u), byte(block + 8u + sub_block % 4u));
    let back = byte(block + 12u + sub_block % 4u);
    let late = vec2u(back & 15u, back >> 4u) | ((front >> vec2u(6u)) << vec2u(4u));
    let pair = select(front & vec2u(63u), late, sub_block >= 4u);
    return pair.x | (pair.y << 8u);
}

fn sub_scales(row: u32, column: u32) -> u32 {
    let block = row + column / 256u * BLOCK_BYTES;
    let sub_block = column % 256u / 32u;
    return scale_min_pair(block, sub_block) | (scale_min_pair(block, sub_block + 1u) << 16u);
}

fn scales(row: u32, column: u32) -> u32 {
    return four_bytes(row + column / 256u * BLOCK_BYTES);
}
#endif

fn plane_bits(row: u32, octet: u32, plane: u32) -> u32 {
#if type in ("F32", "F16")
    return upload.rows[row / 4u + octet * FORMAT.planes + plane];
#elif type == "Q8_0"
    return quants(row, octet * 8u + plane * 4u);
#else
    return (quants(row, octet * 8u) & 0x0F0F0F0Fu) | ((quants(row, octet * 8u + 4u) & 0x0F0F0F0Fu) << 4u);
#endif
}

#if type in ("Q5_K", "Q6_K")
fn high_bits(row: u32, octet: u32) -> u32 {
    var bits = 0u;
    for (var half = 0u; half < 2u * octets_per_high_word(FORMAT); half++) {
        let high = (quants(row, octet * 8u + half * 4u) >> 4u) & 0x03030303u;
        bits |= high << high_shift(FORMAT, half / 2u, half % 2u);
    }
    return bits;
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let octet = id.x;
    if octet >= OCTETS { return; }
    let rows = (id.y * 4u + vec4u(0u, 1u, 2u, 3u)) * ROW_BYTES;
    let quad_start = (upload.first_quad + id.y) * QUAD_STRIDE;
    for (var plane = 0u; plane < FORMAT.planes; plane++) {
        repacked[quad_start + plane * OCTETS + octet] = vec4u(
            plane_bits(rows.x, octet, plane), plane_bits(rows.y, octet, plane),
            plane_bits(rows.z, octet, plane), plane_bits(rows.w, octet, plane),
        );
    }
#if type in ("Q5_K", "Q6_K")
    if octet % octets_per_high_word(FORMAT) == 0u {
        repacked[quad_start + high_word(FORMAT, octet)] =
            vec4u(high_bits(rows.x, octet), high_bits(rows.y, octet), high_bits(rows.z, octet), high_bits(rows.w, octet));
    }
#endif
    let column = octet * 8u;
#if type.endswith("_K")
    if octet % 8u == 0u {
        repacked[quad_start + sub_scale_word(FORMAT, octet)] =
            vec4u(sub_scales(rows.x, column), sub_scales(rows.y, column), sub_scales(rows.z, column), sub_scales(rows.w, column));
    }
#endif
#if type not in ("F32", "F16")
    if octet % octets_per_scale_word(FORMAT) == 0u {
        repacked[quad_start + scale_word(FORMAT, octet)] =
            vec4u(scales(rows.x, column), scales(rows.y, column), scales(rows.z, column), scales(rows.w, column));
    }
#endif
}
