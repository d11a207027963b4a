// Combines one value from each thread of a workgroup of 256, and gives every thread the result.
// These kernels run once a step, so fetching their code costs more than running it. Atomics keep it short.

const THREADS = 256u;
const NOTHING = Best(2.0 * EXCLUDED, 0u);

var<workgroup> gathered: atomic<u32>;  // 0 between uses
var<workgroup> settled: u32;
var<workgroup> addends: array<vec2f, THREADS>;

fn begin_reducing(thread: u32) {
    if thread == 0u { atomicStore(&gathered, 0u); }
    workgroupBarrier();
}

fn take_gathered(thread: u32) -> u32 {
    workgroupBarrier();
    if thread == 0u { settled = atomicExchange(&gathered, 0u); }
    return workgroupUniformLoad(&settled);
}

fn largest(own: u32, takes_part: bool, thread: u32) -> u32 {
    if takes_part { atomicMax(&gathered, own); }
    return take_gathered(thread);
}

// An integer that is ordered as the float is.
fn ordinal(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

fn highest_of_all(own: f32, takes_part: bool, thread: u32) -> f32 {
    let winner = largest(ordinal(own), takes_part, thread);
    return bitcast<f32>(select(~winner, winner & 0x7FFFFFFFu, winner >= 0x80000000u));
}

fn best_of_all(own: Best, takes_part: bool, thread: u32) -> Best {
    let value = highest_of_all(own.value, takes_part, thread);
    return Best(value, ~largest(~own.token, takes_part && ordinal(own.value) == ordinal(value), thread));
}

fn sum_of_all(own: vec2f, thread: u32) -> vec2f {
    addends[thread] = own;
    for (var left = THREADS / 4u; left > 0u; left /= 4u) {
        workgroupBarrier();
        if thread < left { addends[thread] += addends[thread + left] + addends[thread + 2u * left] + addends[thread + 3u * left]; }
    }
    return workgroupUniformLoad(&addends[0]);
}
