// How a matrix lies on the GPU.
//
// Four rows make a quad and eight columns an octet. A word is a vec4u with one component for each row of the quad, so a
// thread reads 16 bytes at a time and uses each input four times. A quad's stripe holds, in this order:
//   planes     a word for each octet in each plane: floats, 8-bit codes, or the low four bits of smaller codes
//   high bits  the fifth and sixth bits of codes that have them
//   factors    for the K types, four bytes to eight octets, by which the scales are multiplied
//   scales     pairs of f16: for the K types a scale and an offset to 32 octets; for Q8_0 two successive scales
// Every number is the file's own, so nothing is rounded.

struct Format {
    planes: u32,
    high_bits: u32,
    factor_octets: u32,  // how many octets share a factor; 0 where there are none
    zero: u32,           // the code that stands for 0. Where this is 0, factors alternate between scale and offset
}

const OCTETS = WIDTH / 8u;

fn octets_per_high_word(format: Format) -> u32 {
    return 4u / max(format.high_bits, 1u);
}

fn octets_per_scale_word(format: Format) -> u32 {
    return select(8u, 32u, format.factor_octets > 0u);
}

fn high_word(format: Format, octet: u32) -> u32 {
    return format.planes * OCTETS + octet / octets_per_high_word(format);
}

fn factor_word(format: Format, octet: u32) -> u32 {
    return format.planes * OCTETS + format.high_bits * OCTETS / 4u + octet / 8u;
}

fn scale_word(format: Format, octet: u32) -> u32 {
    return factor_word(format, select(0u, OCTETS, format.factor_octets > 0u)) + octet / octets_per_scale_word(format);
}

// Where, in each byte of a high word, the bits for half an octet lie.
fn high_shift(format: Format, octet: u32, half: u32) -> u32 {
    return (octet % octets_per_high_word(format) * 2u + half) * format.high_bits;
}
