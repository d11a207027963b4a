// Readies one token's row for gemm.wgsl: applies the RMS norm, and for quantised weights rounds each block of 32 to
// int8 with a scale of its own.

#include "finite.wgsl"

var<storage, read> input: array<vec4f>;
var<storage, read_write> staged: array<vec4u>;
#if integer
var<storage, read_write> staged_scales: array<vec2f>;  // the scale, and the block's sum after rounding
#endif

const ROW = WIDTH / 4u;

#if normed
var<storage, read> norm: array<vec4f>;
var<workgroup> squares: array<f32, THREADS>;

fn norm_factor(token: u32, thread: u32) -> f32 {
    var own = 0.0;
    for (var i = thread; i < ROW; i += THREADS) {
        let x = input[token * ROW + i];
        own += dot(x, x);
    }
    squares[thread] = own;
    workgroupBarrier();
    var sum = 0.0;
    for (var i = 0u; i < THREADS; i++) { sum += squares[i]; }
    return inverseSqrt(sum / f32(WIDTH) + EPSILON);
}

fn weighted(token: u32, i: u32) -> vec4f { return input[token * ROW + i] * norm[i]; }
#else
fn norm_factor(token: u32, thread: u32) -> f32 { return 1.0; }
fn weighted(token: u32, i: u32) -> vec4f { return input[token * ROW + i]; }
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = group.x;
    let factor = norm_factor(token, thread);
#if integer
    for (var block = thread; block < WIDTH / 32u; block += THREADS) {
        var peaks = vec4f(1e-30);
    #for i in range(8)
        let x{{ i }} = weighted(token, block * 8u + {{ i }}u);
        peaks = max(peaks, abs(x{{ i }}));
    #endfor
        let peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
        var sums = vec4f();
        var words = array<vec4u, 2>();
    #for i in range(8)
        let rounded{{ i }} = round(x{{ i }} * (127.0 / peak));
        sums += rounded{{ i }};
        words[{{ i // 4 }}][{{ i % 4 }}] = pack4xI8(vec4i(rounded{{ i }}));
    #endfor
        let index = token * (WIDTH / 32u) + block;
        staged[index * 2u] = words[0];
        staged[index * 2u + 1u] = words[1];
        // Rounding would hide a NaN, so the scale passes it on.
        let sum = dot(sums, vec4f(1.0));
        staged_scales[index] = factor * peak / 127.0 * vec2f(select(sum, 1.0, all(is_finite(sums))), sum);
    }
#else
    for (var i = thread; i < ROW; i += THREADS) {
        staged[token * ROW + i] = bitcast<vec4u>(weighted(token, i) * factor);
    }
#endif
}
