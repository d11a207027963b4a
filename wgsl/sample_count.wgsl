// Counts a token of the reply, for the penalties of later steps.

var<storage, read_write> penalties: array<u32>;  // for each token: its bias, and its count in the upper 16 bits

fn count_for_penalties(params: SamplingParams, token: u32) {
    let entry = params.slot * ALL_QUADS * 4u + token;
    if params.penalized != 0u && penalties[entry] < 0xFFFF0000u { penalties[entry] += 0x10000u; }
}
