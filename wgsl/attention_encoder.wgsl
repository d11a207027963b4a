// Bidirectional attention among the tokens of one sequence: a text, or a view of an image.
//
// If `windowed`, a token sees its window of four, and with a BAND that many tokens on each side. With `has_sinks`, each
// head has a learned score that takes part in the softmax and has no value.
//
// A thread keeps THREAD_HEADS heads of one query, which share their keys, and their online softmax in registers. Tiles
// of keys and values pass through workgroup memory, where all threads read the same one at once.

struct Sequence { first: u32, count: u32 }  // in patches, which in a text are tokens

var<storage, read> sequences: array<Sequence>;
var<storage, read> input: array<vec4f>;  // each token's queries, keys and values
var<storage, read_write> output: array<vec4f>;
#if has_sinks
var<storage, read> sinks: array<f32>;
#endif

#set heads = range(THREAD_HEADS)
#set quads = range(HEAD_QUADS)
#set round_keys = 4
const ROUND_KEYS = {{ round_keys }}u;
const TILE_KEYS = 16u;
const QUADS = HEADS * HEAD_QUADS;
const KV_QUADS = KV_HEADS * HEAD_QUADS;
const TOKEN_QUADS = QUADS + 2u * KV_QUADS;
const LOG2_E = 1.4426950408889634;  // scores are in base 2, for exp2
const QUERY_SCALE = LOG2_E / sqrt(f32(4u * HEAD_QUADS));
const NO_SCORE = -1e30;

var<workgroup> keys: array<vec4f, TILE_KEYS * HEAD_QUADS>;
var<workgroup> values: array<vec4f, TILE_KEYS * HEAD_QUADS>;

fn dot_fma(a: vec4f, b: vec4f, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let sequence_start = sequences[group.z].first / PATCHES_PER_TOKEN;
    let sequence_end = sequence_start + sequences[group.z].count / PATCHES_PER_TOKEN;
    let first_token = sequence_start + group.x * THREADS;
    if first_token >= sequence_end { return; }
    let token = min(first_token + thread, sequence_end - 1u);
    let first_head = group.y * THREAD_HEADS;
    let head = first_head * HEAD_QUADS;
    let key_head = QUADS + first_head / (HEADS / KV_HEADS) * HEAD_QUADS;
#if windowed
    let start = first_token;
    let end = min(first_token + THREADS, sequence_end);
#elif BAND
    let start = max(first_token, sequence_start + BAND) - BAND;
    let end = min(first_token + THREADS + BAND, sequence_end);
#else
    let start = sequence_start;
    let end = sequence_end;
#endif

#for h in heads
    #for q in quads
    let query{{ h }}_{{ q }} = input[token * TOKEN_QUADS + head + {{ h * HEAD_QUADS + q }}u] * QUERY_SCALE;
    var sum{{ h }}_{{ q }} = vec4f();
    #endfor
    var row_max{{ h }} = {{ "sinks[first_head + %du] * LOG2_E" % h if has_sinks else "NO_SCORE" }};
    var row_sum{{ h }} = {{ 1.0 if has_sinks else 0.0 }};
#endfor

    for (var tile = start; tile < end; tile += TILE_KEYS) {
        for (var task = thread; task < TILE_KEYS * HEAD_QUADS; task += THREADS) {
            let address = min(tile + task / HEAD_QUADS, end - 1u) * TOKEN_QUADS + key_head + task % HEAD_QUADS;
            keys[task] = input[address];
            values[task] = input[address + KV_QUADS];
        }
        workgroupBarrier();
        for (var key = 0u; key < min(TILE_KEYS, end - tile); key += ROUND_KEYS) {
#if windowed
            if (tile + key) / 4u != token / 4u { continue; }
#endif
            let at = key * HEAD_QUADS;
#for h in heads
            var scores{{ h }} = vec4f();
#endfor
#for q in quads
    #for k in range(round_keys)
            let key{{ k }}_{{ q }} = keys[at + {{ k * HEAD_QUADS + q }}u];
        #for h in heads
            scores{{ h }}[{{ k }}] = dot_fma(query{{ h }}_{{ q }}, key{{ k }}_{{ q }}, scores{{ h }}[{{ k }}]);
        #endfor
    #endfor
#endfor
            let indices = tile + key + vec4u(0u, 1u, 2u, 3u);
            let visible = (indices < vec4u(end)){{ " & (indices + BAND - token <= vec4u(2u * BAND))" if BAND }};
#for h in heads
            scores{{ h }} = select(vec4f(2.0 * NO_SCORE), scores{{ h }}, visible);
            let new_max{{ h }} = max(max(scores{{ h }}.x, scores{{ h }}.y), max(scores{{ h }}.z, scores{{ h }}.w));
            if new_max{{ h }} > row_max{{ h }} {
                let rescale = exp2(row_max{{ h }} - new_max{{ h }});
                row_max{{ h }} = new_max{{ h }};
                row_sum{{ h }} *= rescale;
    #for q in quads
                sum{{ h }}_{{ q }} *= rescale;
    #endfor
            }
            let weights{{ h }} = exp2(scores{{ h }} - row_max{{ h }});
            row_sum{{ h }} += dot(weights{{ h }}, vec4f(1.0));
#endfor
#for k in range(round_keys)
    #for q in quads
            let value{{ k }}_{{ q }} = values[at + {{ k * HEAD_QUADS + q }}u];
        #for h in heads
            sum{{ h }}_{{ q }} = fma(vec4f(weights{{ h }}[{{ k }}]), value{{ k }}_{{ q }}, sum{{ h }}_{{ q }});
        #endfor
    #endfor
#endfor
        }
        workgroupBarrier();
    }

    if first_token + thread < sequence_end {
#for h in heads
    #for q in quads
        output[token * QUADS + head + {{ h * HEAD_QUADS + q }}u] = sum{{ h }}_{{ q }} / row_sum{{ h }};
    #endfor
#endfor
    }
}
