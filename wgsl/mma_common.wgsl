// Shared by the kernels for matrix cores (MMA: matrix multiply-accumulate), which only Dawn compiles.
//
// A fragment is a square of FRAGMENT x FRAGMENT values that the threads of a subgroup hold between them. No thread can
// reach its elements, so for anything but a multiplication it goes through workgroup memory. The offsets and strides of
// its loads and stores count the array's own elements. Those arrays must have elements of 16 bytes: NVIDIA's driver
// reads others wrongly.

enable f16;
enable subgroups;
enable chromium_experimental_subgroup_matrix;
#if pin_subgroup_size
enable subgroup_size_control;
#endif
// The compiler does not know that a subgroup's index is the same for all its threads.
diagnostic(off, chromium.subgroup_matrix_uniformity);
diagnostic(off, subgroup_uniformity);

alias FragmentA = subgroup_matrix_left<f16, FRAGMENT, FRAGMENT>;
alias FragmentB = subgroup_matrix_right<f16, FRAGMENT, FRAGMENT>;
alias Accumulator = subgroup_matrix_result<f32, FRAGMENT, FRAGMENT>;

const FRAGMENT_OCTETS = FRAGMENT / 8u;  // a fragment's side in 16-byte words, if it is f16
const FRAGMENT_QUADS = FRAGMENT / 4u;   // and if it is f32

fn pack_f16x8(low: vec4f, high: vec4f) -> vec4u {
    return vec4u(bitcast<vec2u>(vec4h(low)), bitcast<vec2u>(vec4h(high)));
}

// Hides a loop's stride from the compiler behind any positive number that only the running kernel knows. NVIDIA's would
// unroll these loops eight times, which makes them slow to compile and to load.
fn not_unrolled(stride: u32, positive: u32) -> u32 {
    return stride * min(positive, 1u);
}
