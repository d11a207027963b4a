// Combines one value from each thread of a workgroup of 256, and gives every thread the result.

const THREADS = 256u;

struct Tally {
    best: Best,
    peak: f32,
    sums: vec2f,
}

const NOTHING = Tally(Best(2.0 * EXCLUDED, 0u), EXCLUDED, vec2f());

var<workgroup> tallies: array<Tally, THREADS>;
var<workgroup> combined: Tally;

fn combine(a: Tally, b: Tally) -> Tally {
    return Tally(better(a.best, b.best), max(a.peak, b.peak), a.sums + b.sums);
}

fn reduce(own: Tally, thread: u32) -> Tally {
    var tally = own;
    tallies[thread] = tally;
    workgroupBarrier();
#if compact
    if thread == 0u {
        for (var i = 1u; i < THREADS; i++) { tally = combine(tally, tallies[i]); }
        combined = tally;
    }
#else
    for (var left = THREADS / 4u; left > 0u; left /= 4u) {
        if thread < left {
            for (var i = 1u; i < 4u; i++) { tally = combine(tally, tallies[thread + i * left]); }
            tallies[thread] = tally;
        }
        workgroupBarrier();
    }
    if thread == 0u { combined = tally; }
#endif
    return workgroupUniformLoad(&combined);
}
