// Unmasked attention among the tokens of one view of an image or, if `windowed`, within each window of four.
//
// A thread keeps one head of one query, and its online softmax, in registers. Tiles of keys and values pass through
// workgroup memory, where all threads read the same one at once.

struct View { first_patch: u32, patches: u32 }

var<storage, read> views: array<View>;
var<storage, read> input: array<vec4f>;  // each token's queries, keys and values
var<storage, read_write> output: array<vec4f>;

#set round_keys = 4
const ROUND_KEYS = {{ round_keys }}u;  // divides every view's token count
const TILE_KEYS = 16u;
const QUADS = HEADS * HEAD_QUADS;
const QUERY_SCALE = 1.4426950408889634 / sqrt(f32(4u * HEAD_QUADS));  // with log2(e), for exp2

var<workgroup> keys: array<vec4f, TILE_KEYS * HEAD_QUADS>;
var<workgroup> values: array<vec4f, TILE_KEYS * HEAD_QUADS>;

fn dot_fma(a: vec4f, b: vec4f, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let view_start = views[group.z].first_patch / PATCHES_PER_TOKEN;
    let view_end = view_start + views[group.z].patches / PATCHES_PER_TOKEN;
    let first_token = view_start + group.x * THREADS;
    if first_token >= view_end { return; }
    let token = min(first_token + thread, view_end - 1u);
    let head = group.y * HEAD_QUADS;
#if windowed
    let start = first_token;
    let end = min(first_token + THREADS, view_end);
#else
    let start = view_start;
    let end = view_end;
#endif

#for q in range(HEAD_QUADS)
    let query{{ q }} = input[token * 3u * QUADS + head + {{ q }}u] * QUERY_SCALE;
    var sum{{ q }} = vec4f();
#endfor
    var row_max = -1e30;
    var row_sum = 0.0;

    for (var tile = start; tile < end; tile += TILE_KEYS) {
        for (var task = thread; task < TILE_KEYS * HEAD_QUADS; task += THREADS) {
            let query_address = min(tile + task / HEAD_QUADS, end - 1u) * 3u * QUADS + head + task % HEAD_QUADS;
            keys[task] = input[query_address + QUADS];
            values[task] = input[query_address + 2u * QUADS];
        }
        workgroupBarrier();
        for (var key = 0u; key < min(TILE_KEYS, end - tile); key += ROUND_KEYS) {
#if windowed
            if (tile + key) / 4u != token / 4u { continue; }
#endif
            let at = key * HEAD_QUADS;
            var scores = vec4f();
#for q in range(HEAD_QUADS)
    #for k in range(round_keys)
            scores[{{ k }}] = dot_fma(query{{ q }}, keys[at + {{ k * HEAD_QUADS + q }}u], scores[{{ k }}]);
    #endfor
#endfor
            let new_max = max(max(scores.x, scores.y), max(scores.z, scores.w));
            if new_max > row_max {
                let rescale = exp2(row_max - new_max);
                row_max = new_max;
                row_sum *= rescale;
#for q in range(HEAD_QUADS)
                sum{{ q }} *= rescale;
#endfor
            }
            let weights = exp2(scores - row_max);
            row_sum += dot(weights, vec4f(1.0));
#for k in range(round_keys)
    #for q in range(HEAD_QUADS)
            sum{{ q }} = fma(vec4f(weights[{{ k }}]), values[at + {{ k * HEAD_QUADS + q }}u], sum{{ q }});
    #endfor
#endfor
        }
        workgroupBarrier();
    }

    if first_token + thread < view_end {
#for q in range(HEAD_QUADS)
        output[token * QUADS + head + {{ q }}u] = sum{{ q }} / row_sum;
#endfor
    }
}
