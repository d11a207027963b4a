// Converts one token's row to f16 for gemm_mma.wgsl, after an RMS norm if `rms_norm`.
//
// Activations can pass the range of f16, so each row is scaled to a largest magnitude of PEAK. The GEMM multiplies its
// sums by `activation_scales`, which undoes that and applies the norm's factor.

#include "mma_common.wgsl"
#include "mma_activations.wgsl"
#include "linear_tokens.wgsl"

const OCTETS = WIDTH / 8u;
const PEAK = 1024.0;  // high, to keep small values clear of the subnormals
#set rounds = range((PADDED_WIDTH // 8 + THREADS - 1) // THREADS)

var<storage, read> input: array<mat2x4f>;
#if rms_norm
var<storage, read> norm: array<mat2x4f>;
#endif
var<storage, read_write> activations: array<vec4u>;
var<storage, read_write> activation_scales: array<f32>;

var<workgroup> partials: array<vec2f, THREADS / SUBGROUP_SIZE>;  // each subgroup's largest magnitude and sum of squares

@compute @workgroup_size(THREADS) {{ "@subgroup_size(SUBGROUP_SIZE)" if pin_subgroup_size }}
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let token = group.x;
    let row = input_row(token) * OCTETS;
#for r in rounds
    let octet{{ r }} = thread + {{ r }}u * THREADS;
    var x{{ r }} = mat2x4f();
    if {{ r + 1 }}u * THREADS <= OCTETS || octet{{ r }} < OCTETS { x{{ r }} = input[row + octet{{ r }}]; }
#endfor

    var peaks = vec4f(1e-30);
    var squares = 0.0;
#for r in rounds
    #if rms_norm
    squares += dot(x{{ r }}[0], x{{ r }}[0]) + dot(x{{ r }}[1], x{{ r }}[1]);
    let weights{{ r }} = norm[min(octet{{ r }}, OCTETS - 1u)];
    x{{ r }} = mat2x4f(x{{ r }}[0] * weights{{ r }}[0], x{{ r }}[1] * weights{{ r }}[1]);
    #endif
    peaks = max(peaks, max(abs(x{{ r }}[0]), abs(x{{ r }}[1])));
#endfor
    let partial = vec2f(subgroupMax(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))), subgroupAdd(squares));
    if subgroupElect() { partials[subgroup] = partial; }
    workgroupBarrier();

    var peak = 0.0;
    var all_squares = 0.0;
    for (var i = 0u; i < THREADS / SUBGROUP_SIZE; i++) {
        peak = max(peak, partials[i].x);
        all_squares += partials[i].y;
    }
    if thread == 0u {
        activation_scales[token] = peak / PEAK {{ "* inverseSqrt(all_squares / f32(WIDTH) + EPSILON)" if rms_norm }};
    }
#for r in rounds
    if {{ r + 1 }}u * THREADS <= PADDED_OCTETS || octet{{ r }} < PADDED_OCTETS {
        let x = x{{ r }} * (PEAK / peak);
        activations[activation_address(token, octet{{ r }})] = pack_f16x8(x[0].xzyw, x[1].xzyw);
    }
#endfor
}
