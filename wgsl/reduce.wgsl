// Workgroup-wide reductions over 256 threads, each of which gets the result.
// These kernels run once a step, so fetching their code costs more than running it. Atomics keep the code short.

const THREADS = 256u;
const NO_TOKEN = ArgMax(2.0 * EXCLUDED, 0u);

var<workgroup> accumulator: atomic<u32>;  // 0 between uses
var<workgroup> reduced: u32;
var<workgroup> addends: array<vec2f, THREADS>;

fn init_reduce(thread: u32) {
    if thread == 0u { atomicStore(&accumulator, 0u); }
    workgroupBarrier();
}

fn take_accumulator(thread: u32) -> u32 {
    workgroupBarrier();
    if thread == 0u { reduced = atomicExchange(&accumulator, 0u); }
    return workgroupUniformLoad(&reduced);
}

fn reduce_max_u32(own: u32, included: bool, thread: u32) -> u32 {
    if included { atomicMax(&accumulator, own); }
    return take_accumulator(thread);
}

// Maps a float to an integer with the same order, so that atomicMax can compare it.
fn ordinal(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

fn reduce_max(own: f32, included: bool, thread: u32) -> f32 {
    let winner = reduce_max_u32(ordinal(own), included, thread);
    return bitcast<f32>(select(~winner, winner & 0x7FFFFFFFu, winner >= 0x80000000u));
}

fn reduce_argmax(own: ArgMax, included: bool, thread: u32) -> ArgMax {
    let value = reduce_max(own.value, included, thread);
    return ArgMax(value, ~reduce_max_u32(~own.token, included && ordinal(own.value) == ordinal(value), thread));
}

fn reduce_sum(own: vec2f, thread: u32) -> vec2f {
    addends[thread] = own;
    for (var left = THREADS / 4u; left > 0u; left /= 4u) {
        workgroupBarrier();
        if thread < left { addends[thread] += addends[thread + left] + addends[thread + 2u * left] + addends[thread + 3u * left]; }
    }
    return workgroupUniformLoad(&addends[0]);
}
