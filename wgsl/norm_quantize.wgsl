// Prepares one token's activations for a linear layer: applies the RMS norm and, if `int8`, quantizes each block of 32
// with its own scale, or with HALF_BLOCK_SCALES each half block. A thread takes one octet, and a workgroup part of the
// row.

#include "int8_quantize.wgsl"
#include "linear_tokens.wgsl"

const OCTETS = WIDTH / 8u;

var<storage, read> input: array<mat2x4f>;

#if rms_norm
const PARTIAL_SUMS = {{ 16 if THREADS % 16 == 0 else 4 }}u;
var<storage, read> norm: array<mat2x4f>;
var<workgroup> squares: array<f32, THREADS>;
#endif

#if int8
var<storage, read_write> activations: array<vec2u>;
var<storage, read_write> activation_scales: array<vec2f>;  // a block's scale and sum (as Q8_1), or its halves' scales
var<workgroup> amaxes: array<u32, THREADS>;
var<workgroup> sums: array<i32, THREADS>;
#else
var<storage, read_write> activations: array<mat2x4f>;
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = input_row(group.x) * OCTETS;
    let octet = group.y * THREADS + thread;
    let index = group.x * OCTETS + octet;
    var x = input[row + octet];
#if rms_norm
    var own_squares = 0.0;
    for (var first = 0u; first < OCTETS; first += THREADS) {
        let each = input[row + (first + octet) % OCTETS];
        own_squares += dot(each[0], each[0]) + dot(each[1], each[1]);
    }
    squares[thread] = own_squares;
    x = mat2x4f(x[0] * norm[octet][0], x[1] * norm[octet][1]);
#endif
#if int8
    amaxes[thread] = bitcast<u32>(abs_max(max_magnitudes(max_magnitudes(vec4u(), x[0]), x[1])));
#endif
    workgroupBarrier();

#if int8
    let block = thread / 4u * 4u;
    var half_amaxes = vec2u(max(amaxes[block], amaxes[block + 1u]), max(amaxes[block + 2u], amaxes[block + 3u]));
    if HALF_BLOCK_SCALES == 0u { half_amaxes = max(half_amaxes, half_amaxes.yx); }
    let amax = bitcast<f32>(select(half_amaxes.x, half_amaxes.y, thread % 4u >= 2u));
    let bytes = vec2u(quantize_int8(x[0], amax), quantize_int8(x[1], amax));
    activations[index] = bytes;
    sums[thread] = byte_sum(bytes.x) + byte_sum(bytes.y);
#endif
#if rms_norm
    if thread < PARTIAL_SUMS {
        for (var i = PARTIAL_SUMS; i < THREADS; i += PARTIAL_SUMS) { own_squares += squares[thread + i]; }
        squares[thread] = own_squares;
    }
#endif
    workgroupBarrier();

    var inverse_rms = 1.0;
#if rms_norm
    var all_squares = 0.0;
    for (var i = 0u; i < PARTIAL_SUMS; i++) { all_squares += squares[i]; }
    inverse_rms = inverseSqrt(all_squares / f32(WIDTH) + EPSILON);
#endif
#if int8
    if thread > block { return; }
    let sum = sums[block] + sums[block + 1u] + sums[block + 2u] + sums[block + 3u];
    activation_scales[index / 4u] = inverse_rms / 127.0 * bitcast<vec2f>(half_amaxes) * vec2f(1.0, select(f32(sum), 1.0, HALF_BLOCK_SCALES == 1u));
#else
    activations[index] = x * inverse_rms;
#endif
}
