// The layout of a weight matrix on the GPU.
//
// Four rows make a quad, and eight columns an octet. A word is a vec4u with one component for each row of the quad, so
// a thread reads 16 bytes at a time and uses each input four times. Each quad is stored whole, in this order:
//   planes      a word for each octet in each plane: floats, 8-bit quants, or the low four bits of smaller quants
//   high bits   the fifth and sixth bits of quants that have them
//   sub-scales  for K-quants, four bytes to eight octets: the sub-blocks' integer scales and mins
//   scales      pairs of f16: for K-quants a super-block's d and dmin (32 octets); for Q8_0 two successive blocks' d
// Every number is the GGUF file's own, so nothing is rounded.

struct QuantFormat {
    planes: u32,            // 1 for quants of 4 to 6 bits; the others are named below
    high_bits: u32,
    sub_scale_octets: u32,  // how many octets share a sub-scale; 0 where there are none
    zero_point: u32,        // the quant that stands for 0. Where this is 0, sub-scales alternate between scale and min
}

const F32_PLANES = 8u;
const F16_PLANES = 4u;
const Q8_0_PLANES = 2u;
const OCTETS = WIDTH / 8u;

fn octets_per_high_word(format: QuantFormat) -> u32 {
    return 4u / max(format.high_bits, 1u);
}

fn octets_per_scale_word(format: QuantFormat) -> u32 {
    return select(8u, 32u, format.sub_scale_octets > 0u);
}

fn high_word(format: QuantFormat, octet: u32) -> u32 {
    return format.planes * OCTETS + octet / octets_per_high_word(format);
}

fn sub_scale_word(format: QuantFormat, octet: u32) -> u32 {
    return format.planes * OCTETS + format.high_bits * OCTETS / 4u + octet / 8u;
}

fn scale_word(format: QuantFormat, octet: u32) -> u32 {
    return sub_scale_word(format, select(0u, OCTETS, format.sub_scale_octets > 0u)) + octet / octets_per_scale_word(format);
}

// Where, in each byte of a high word, the bits for half an octet lie.
fn high_shift(format: QuantFormat, octet: u32, half: u32) -> u32 {
    return (octet % octets_per_high_word(format) * 2u + half) * format.high_bits;
}
