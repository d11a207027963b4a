// Readies one token's row for a product: applies the RMS norm and, if `integer`, rounds each block of 32 to int8 with
// a scale of its own, or with HALVES one for each half. A thread takes one octet, and a workgroup a stretch of the row.

#include "rounding.wgsl"
#include "rows.wgsl"

const OCTETS = WIDTH / 8u;

var<storage, read> input: array<mat2x4f>;

#if normed
const FAN = {{ 16 if THREADS % 16 == 0 else 4 }}u;
var<storage, read> norm: array<mat2x4f>;
var<workgroup> squares: array<f32, THREADS>;
#endif

#if integer
var<storage, read_write> staged: array<vec2u>;
var<storage, read_write> staged_scales: array<vec2f>;  // the scale and the rounded block's sum, or two scales
var<workgroup> peaks: array<u32, THREADS>;
var<workgroup> sums: array<i32, THREADS>;
#else
var<storage, read_write> staged: array<mat2x4f>;
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = input_row(group.x) * OCTETS;
    let octet = group.y * THREADS + thread;
    let index = group.x * OCTETS + octet;
    var x = input[row + octet];
#if normed
    var own_squares = 0.0;
    for (var first = 0u; first < OCTETS; first += THREADS) {
        let each = input[row + (first + octet) % OCTETS];
        own_squares += dot(each[0], each[0]) + dot(each[1], each[1]);
    }
    squares[thread] = own_squares;
    x = mat2x4f(x[0] * norm[octet][0], x[1] * norm[octet][1]);
#endif
#if integer
    peaks[thread] = bitcast<u32>(peak_of(larger_magnitudes(larger_magnitudes(vec4u(), x[0]), x[1])));
#endif
    workgroupBarrier();

#if integer
    let block = thread / 4u * 4u;
    var half_peaks = vec2u(max(peaks[block], peaks[block + 1u]), max(peaks[block + 2u], peaks[block + 3u]));
    if HALVES == 0u { half_peaks = max(half_peaks, half_peaks.yx); }
    let peak = bitcast<f32>(select(half_peaks.x, half_peaks.y, thread % 4u >= 2u));
    let bytes = vec2u(round_to_bytes(x[0], peak), round_to_bytes(x[1], peak));
    staged[index] = bytes;
    sums[thread] = byte_sum(bytes.x) + byte_sum(bytes.y);
#endif
#if normed
    if thread < FAN {
        for (var i = FAN; i < THREADS; i += FAN) { own_squares += squares[thread + i]; }
        squares[thread] = own_squares;
    }
#endif
    workgroupBarrier();

    var factor = 1.0;
#if normed
    var all_squares = 0.0;
    for (var i = 0u; i < FAN; i++) { all_squares += squares[i]; }
    factor = inverseSqrt(all_squares / f32(WIDTH) + EPSILON);
#endif
#if integer
    if thread > block { return; }
    let sum = sums[block] + sums[block + 1u] + sums[block + 2u] + sums[block + 3u];
    staged_scales[index / 4u] = factor / 127.0 * bitcast<vec2f>(half_peaks) * vec2f(1.0, select(f32(sum), 1.0, HALVES == 1u));
#else
    staged[index] = x * factor;
#endif
}
