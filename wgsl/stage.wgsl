// Readies one token's row for a product: applies the RMS norm and, if `integer`, rounds each block of 32 to int8 with
// a scale of its own, or with HALVES one for each half. A thread takes one block in each of its rounds.

#include "rounding.wgsl"
#include "rows.wgsl"

var<storage, read> input: array<vec4f>;
var<storage, read_write> staged: array<vec4u>;
#if integer
var<storage, read_write> staged_scales: array<vec2f>;  // the scale and the rounded block's sum, or two scales
#endif
#if normed
var<storage, read> norm: array<vec4f>;
var<workgroup> squares: array<f32, THREADS>;
#endif

const BLOCKS = WIDTH / 32u;
alias Block = array<vec4f, 8>;

fn store(index: u32, x: Block, factor: f32) {
#if integer
    var magnitudes: array<vec4u, 2>;
    #for i in range(8)
    magnitudes[{{ i // 4 }}] = larger_magnitudes(magnitudes[{{ i // 4 }}], x[{{ i }}]);
    #endfor
    let whole = max(magnitudes[0], magnitudes[1]);
    let peaks = select(vec2f(peak_of(whole)), vec2f(peak_of(magnitudes[0]), peak_of(magnitudes[1])), HALVES == 1u);
    var sum = 0;
    var bytes: array<vec4u, 2>;
    #for i in range(8)
    bytes[{{ i // 4 }}][{{ i % 4 }}] = round_to_bytes(x[{{ i }}], peaks[{{ i // 4 }}]);
    sum += byte_sum(bytes[{{ i // 4 }}][{{ i % 4 }}]);
    #endfor
    staged[index * 2u] = bytes[0];
    staged[index * 2u + 1u] = bytes[1];
    staged_scales[index] = factor / 127.0 * peaks * vec2f(1.0, select(f32(sum), 1.0, HALVES == 1u));
#else
    #for i in range(8)
    staged[index * 8u + {{ i }}u] = bitcast<vec4u>(x[{{ i }}] * factor);
    #endfor
#endif
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = input_row(group.x) * BLOCKS;
    var blocks: array<Block, BLOCKS / THREADS>;
    var own_squares = vec4f();
    for (var round = 0u; round < BLOCKS / THREADS; round++) {
        let block = round * THREADS + thread;
#for i in range(8)
        let x{{ i }} = input[(row + block) * 8u + {{ i }}u];
        own_squares += x{{ i }} * x{{ i }};
        blocks[round][{{ i }}] = x{{ i }}{{ " * norm[block * 8u + %du]" % i if normed }};
#endfor
    }
#if normed
    squares[thread] = dot(own_squares, vec4f(1.0));
    workgroupBarrier();
    var sum = 0.0;
    for (var i = 0u; i < THREADS; i++) { sum += squares[i]; }
    let factor = inverseSqrt(sum / f32(WIDTH) + EPSILON);
#else
    let factor = 1.0;
#endif
    for (var round = 0u; round < BLOCKS / THREADS; round++) {
        store(group.x * BLOCKS + round * THREADS + thread, blocks[round], factor);
    }
}
