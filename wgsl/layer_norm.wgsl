// LayerNorm of one row a workgroup. With `pooling`, a row is four tokens, and their mean is stored too.

var<storage, read> input: array<vec4f>;
var<storage, read> scale: array<vec4f>;
var<storage, read> bias: array<vec4f>;
var<storage, read_write> output: array<vec4f>;
#if pooling
var<storage, read_write> pooled: array<vec4f>;
#endif

const THREADS = 32u;
var<workgroup> sums: array<f32, THREADS>;

fn row_mean(own_sum: vec4f, thread: u32) -> f32 {
    sums[thread] = dot(own_sum, vec4f(1.0));
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < THREADS; i++) { total += sums[i]; }
    workgroupBarrier();
    return total / f32(4u * QUADS);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x * QUADS;
    var sum = vec4f();
    for (var quad = thread; quad < QUADS; quad += THREADS) { sum += input[row + quad]; }
    let mean = row_mean(sum, thread);

    var squares = vec4f();
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        let centred = input[row + quad] - mean;
        squares += centred * centred;
    }
    let factor = inverseSqrt(row_mean(squares, thread) + EPSILON);

    for (var quad = thread; quad < QUADS; quad += THREADS) {
        output[row + quad] = (input[row + quad] - mean) * factor * scale[quad] + bias[quad];
    }
#if pooling
    let token = QUADS / 4u;
    for (var quad = thread; quad < token; quad += THREADS) {
        let at = row + quad;
        pooled[group.x * token + quad] = 0.25 * (input[at] + input[at + token] + input[at + 2u * token] + input[at + 3u * token]);
    }
#endif
}
