// How a matrix lies on the GPU.
//
// Four rows make a quad and eight columns an octet. A word is a vec4u with one component for each row of the quad, so a
// thread reads 16 bytes at a time and uses each input four times. A quad's stripe holds, in this order:
//   planes     a word for each octet in each plane: floats, 8-bit codes, or the low four bits of smaller codes
//   high bits  the fifth and sixth bits of codes that have them
//   scales     pairs of f16: a scale and an offset where `zero` is 0, else two successive scales

struct Format {
    planes: u32,
    high_bits: u32,
    scale_octets: u32,  // how many octets share a scale; 0 for floats
    zero: u32,          // the code that stands for 0
}

const OCTETS = WIDTH / 8u;

fn octets_per_high_word(format: Format) -> u32 {
    return 4u / max(format.high_bits, 1u);
}

fn octets_per_scale_word(format: Format) -> u32 {
    return max(format.scale_octets, 1u) * select(2u, 1u, format.zero == 0u);
}

fn high_word(format: Format, octet: u32) -> u32 {
    return format.planes * OCTETS + octet / octets_per_high_word(format);
}

fn scale_word(format: Format, octet: u32) -> u32 {
    return format.planes * OCTETS + format.high_bits * OCTETS / 4u + octet / octets_per_scale_word(format);
}

// Where, in each byte of a high word, the bits for half an octet lie.
fn high_shift(format: Format, octet: u32, half: u32) -> u32 {
    return (octet % octets_per_high_word(format) * 2u + half) * format.high_bits;
}
