// A gated delta net for one head of one span: the convolution, the recurrence and, given the whole head, its output.
//
// The state has a row for each dimension of a key and a column for each of a value, and columns never meet. So a
// workgroup takes COLUMNS of them, LANES threads to each, and holds them in registers from the span's first token to
// its last. Tokens go by in chunks of CHUNK, whose inputs are first made ready side by side.

#include "delta_ends.wgsl"

const NO_CELL = 0xFFFFFFFFu;

// worker/gpu/step_buffer.py writes these.
struct Run {
    first_token: u32,
    tokens: u32,
    cell: u32,  // holds the state before the run; none at a sequence's start
}

struct Runs {
    runs: array<Run, SLOTS>,
    saves: array<u32>,  // for each token, the cell for the state after it, if any
}

var<storage, read> spans: Runs;
var<storage, read> taps: array<mat4x4f>;
var<storage, read> decays: array<vec2f>;  // a factor and a bias
// For each cell and head: the state, by quads of rows, and then the convolution's last three inputs.
var<storage, read_write> cells: array<vec4f>;

const THREADS = COLUMNS * LANES;
const COLUMN_QUADS = COLUMNS / 4u;
const CHANNELS = 2u * QUADS + COLUMN_QUADS;  // the quads of a query, a key, and this workgroup's part of a value
const STRIDE = CHANNELS + 1u;                // padded against bank conflicts
#set own_quads = SIZE // 4 // LANES
#set whole_head = COLUMNS == SIZE

struct Rates {
    decay: f32,
    strength: f32,
    save: u32,
}

var<workgroup> convolved: array<vec4f, CHUNK * STRIDE>;
var<workgroup> rates: array<Rates, CHUNK>;
var<workgroup> unit_scales: array<f32, CHUNK * 2u>;  // bring the query and the key to length 1
var<workgroup> recalls: array<f32, 2u * THREADS>;    // by turns, so that one barrier a token is enough
var<workgroup> results: array<f32, CHUNK * THREADS>;
var<workgroup> squares: array<f32, CHUNK * COLUMN_QUADS>;

fn cell_start(cell: u32, head: u32) -> u32 {
    return (cell * DELTA_HEADS + head) * (SIZE + 9u) * QUADS;
}

fn history_at(cell: u32, head: u32, age: u32, channel: u32) -> u32 {
    return cell_start(cell, head) + (SIZE + 3u * age) * QUADS + channel;
}

fn rates_of(token: u32, head: u32) -> Rates {
    let both = projected[token * TOKEN_QUADS + 4u * ALL_QUADS + head / 2u];
    let own = select(both.xy, both.zw, head % 2u == 1u);
    let x = own.x + decays[head].y;
    // The longest memories come from small u, where a GPU's log(1 + u) is too coarse.
    let u = exp(-abs(x));
    let softplus = max(x, 0.0) + select(log(1.0 + u), u * (1.0 - u * (0.5 - u / 3.0)), u < 0.01);
    return Rates(exp(decays[head].x * softplus), sigmoid(own.yyyy).x, spans.saves[token]);
}

fn unit_scale(first: u32) -> f32 {
    var sum = vec4f();
    for (var i = 0u; i < QUADS; i++) { sum = fma(convolved[first + i], convolved[first + i], sum); }
    return inverseSqrt(dot(sum, vec4f(1.0)) + 1e-6);
}

fn result_of(t: u32, quad: u32) -> vec4f {
    var sum = vec4f();
    for (var lane = 0u; lane < LANES; lane++) {
        let at = t * THREADS + lane * COLUMNS + 4u * quad;
        sum += vec4f(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
    }
    return sum * (unit_scales[2u * t] / sqrt(f32(SIZE)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = group.y;
    let run = spans.runs[group.z];
    let end = run.first_token + run.tokens;
    let first_quad = group.x * COLUMN_QUADS;
    let column = thread % COLUMNS;
    let lane = thread / COLUMNS;
    let own_state = lane * SIZE + 4u * first_quad + column;

    // The first threads also convolve a quad each. `channel` counts through the head's query, key and value.
    let convolves = thread < CHANNELS;
    let channel = select(thread, min(thread, CHANNELS - 1u) + first_quad, thread >= 2u * QUADS);
    let input = channel / QUADS * ALL_QUADS + head * QUADS + channel % QUADS;
    let keeps_history = group.x == 0u || thread >= 2u * QUADS;
    let weights = transpose(taps[input]);

    var state: array<vec4f, {{ own_quads }}>;
    var window: mat4x4f;  // oldest first
    if run.cell != NO_CELL {
#for i in range(own_quads)
        state[{{ i }}] = cells[cell_start(run.cell, head) + own_state + {{ i * LANES }}u * SIZE];
#endfor
#for age in range(3)
        window[{{ 3 - age }}] = cells[history_at(run.cell, head, {{ age }}u, channel)];
#endfor
    }

    for (var first = run.first_token; first < end; first += CHUNK) {
        let count = min(CHUNK, end - first);
        if convolves {
#for t in range(CHUNK)
            let input{{ t }} = projected[min(first + {{ t }}u, end - 1u) * TOKEN_QUADS + input];
            let save{{ t }} = spans.saves[min(first + {{ t }}u, end - 1u)];
#endfor
#for t in range(CHUNK)
            window = mat4x4f(window[1], window[2], window[3], input{{ t }});
            let sum{{ t }} = weights[0] * window[0] + weights[1] * window[1] + weights[2] * window[2] + weights[3] * window[3];
            convolved[{{ t }}u * STRIDE + thread] = sum{{ t }} * sigmoid(sum{{ t }});
            if save{{ t }} != NO_CELL && {{ t }}u < count && keeps_history {
    #for age in range(3)
                cells[history_at(save{{ t }}, head, {{ age }}u, channel)] = window[{{ 3 - age }}];
    #endfor
            }
#endfor
        }
        let from_last = THREADS - 1u - thread;
        if from_last < count { rates[from_last] = rates_of(first + from_last, head); }
        workgroupBarrier();
        if thread < 2u * count { unit_scales[thread] = unit_scale(thread / 2u * STRIDE + thread % 2u * QUADS); }
        workgroupBarrier();

        for (var t = 0u; t < count; t++) {
            let rate = rates[t];
            let key_scale = unit_scales[2u * t + 1u];
            let value = convolved[t * STRIDE + 2u * QUADS + column / 4u][column % 4u];
            var along_key = vec4f();
#for i in range(own_quads)
            let key{{ i }} = convolved[t * STRIDE + QUADS + {{ i * LANES }}u + lane];
            along_key = fma(state[{{ i }}], key{{ i }}, along_key);
#endfor
            var recalled = dot(along_key, vec4f(1.0));
#if LANES > 1
            let turn = t % 2u * THREADS;
            recalls[turn + thread] = recalled;
            workgroupBarrier();
            recalled = recalls[turn + column];
    #for other in range(1, LANES)
            recalled += recalls[turn + {{ other }}u * COLUMNS + column];
    #endfor
#endif
            let change = vec4f(rate.strength * key_scale * (value - rate.decay * key_scale * recalled));
            var along_query = vec4f();
#for i in range(own_quads)
            state[{{ i }}] = fma(key{{ i }}, change, state[{{ i }}] * rate.decay);
            along_query = fma(state[{{ i }}], convolved[t * STRIDE + {{ i * LANES }}u + lane], along_query);
#endfor
            results[t * THREADS + thread] = dot(along_query, vec4f(1.0));
            if rate.save != NO_CELL {
#for i in range(own_quads)
                cells[cell_start(rate.save, head) + own_state + {{ i * LANES }}u * SIZE] = state[{{ i }}];
#endfor
            }
        }

        // A chunk has no more quads of results than the workgroup has threads.
        let t = min(thread / COLUMN_QUADS, count - 1u);
        let quad = first_quad + thread % COLUMN_QUADS;
#if whole_head
        let gate = output_gate(first + t, head, quad);
#endif
        workgroupBarrier();
        let has_result = thread < count * COLUMN_QUADS;
        var result = vec4f();
        if has_result { result = result_of(t, quad - first_quad); }
#if whole_head
        if has_result { squares[thread] = dot(result, result); }
        workgroupBarrier();
        if has_result { result *= gate * norm_factor(t * QUADS); }
#endif
        if has_result { attended[result_at(first + t, head, quad)] = result; }
    }
}
