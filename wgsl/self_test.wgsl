// Sums 1 to 128 through workgroup memory, to show that barriers work on this adapter.

var<storage, read_write> result: u32;
var<workgroup> terms: array<u32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) thread: u32) {
    terms[thread] = thread + 1u;
    for (var half = 64u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if thread < half { terms[thread] += terms[thread + half]; }
    }
    if thread == 0u { result = terms[0]; }
}
