// A gated delta net for one head of one span: the causal convolution, the recurrence and, if the workgroup has the
// whole head, the gated output norm.
//
// The state has a row for each key dimension and a column for each value dimension, and columns are independent. So a
// workgroup takes COLUMNS of them, with LANES threads each, and keeps them in registers for the whole span. Tokens are
// taken in chunks of CHUNK, whose convolutions and gates are first computed in parallel.

#include "delta_net_common.wgsl"

const NO_STATE = 0xFFFFFFFFu;

// worker/gpu/step_buffer.py writes these.
struct Span {
    first_token: u32,
    tokens: u32,
    state_slot: u32,  // holds the state before the span; NO_STATE at a sequence's start
}

struct StateSlots {
    spans: array<Span, SLOTS>,
    saves: array<u32>,  // for each token, the state slot that checkpoints the state after it, or NO_STATE
}

var<storage, read> state_slots: StateSlots;
var<storage, read> conv_weights: array<mat4x4f>;
var<storage, read> decays: array<vec2f>;  // each head's A and dt bias
// For each state slot and head: the state, by quads of rows, and then the convolution's last three inputs.
var<storage, read_write> states: array<vec4f>;

const STATE_ROWS = SIZE + 3u * 3u;  // the matrix, and three earlier inputs each of query, key and value
const THREADS = COLUMNS * LANES;
const COLUMN_QUADS = COLUMNS / 4u;
const CHANNELS = 2u * QUADS + COLUMN_QUADS;  // the quads of a query, a key, and this workgroup's part of a value
const STRIDE = CHANNELS + 1u;                // padded against bank conflicts
#set own_quads = SIZE // 4 // LANES
#set whole_head = COLUMNS == SIZE

struct Gates {
    decay: f32,
    beta: f32,
    save: u32,
}

var<workgroup> convolved: array<vec4f, CHUNK * STRIDE>;
var<workgroup> gates: array<Gates, CHUNK>;
var<workgroup> l2_scales: array<f32, CHUNK * 2u>;  // L2-normalize the query and the key
var<workgroup> partial_dots: array<f32, 2u * THREADS>;    // double-buffered, so that one barrier a token is enough
var<workgroup> results: array<f32, CHUNK * THREADS>;
var<workgroup> squares: array<f32, CHUNK * COLUMN_QUADS>;

fn state_start(state_slot: u32, head: u32) -> u32 {
    return (state_slot * DELTA_HEADS + head) * STATE_ROWS * QUADS;
}

fn conv_state_at(state_slot: u32, head: u32, age: u32, channel: u32) -> u32 {
    return state_start(state_slot, head) + (SIZE + 3u * age) * QUADS + channel;
}

fn gates_of(token: u32, head: u32) -> Gates {
    let both = projected[token * TOKEN_QUADS + 4u * ALL_QUADS + head / 2u];
    let own = select(both.xy, both.zw, head % 2u == 1u);
    let x = own.x + decays[head].y;
    // The longest memories come from small u, where a GPU's log(1 + u) is too coarse.
    let u = exp(-abs(x));
    let softplus = max(x, 0.0) + select(log(1.0 + u), u * (1.0 - u * (0.5 - u / 3.0)), u < 0.01);
    return Gates(exp(decays[head].x * softplus), sigmoid(own.yyyy).x, state_slots.saves[token]);
}

fn l2_scale(first: u32) -> f32 {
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
    return sum * (l2_scales[2u * t] / sqrt(f32(SIZE)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = group.y;
    let span = state_slots.spans[group.z];
    let end = span.first_token + span.tokens;
    let first_quad = group.x * COLUMN_QUADS;
    let column = thread % COLUMNS;
    let lane = thread / COLUMNS;
    let own_state = lane * SIZE + 4u * first_quad + column;

    // The first threads also convolve a quad each. `channel` counts through the head's query, key and value.
    let convolves = thread < CHANNELS;
    let channel = select(thread, min(thread, CHANNELS - 1u) + first_quad, thread >= 2u * QUADS);
    let input = channel / QUADS * ALL_QUADS + head * QUADS + channel % QUADS;
    let saves_conv_state = group.x == 0u || thread >= 2u * QUADS;
    let weights = transpose(conv_weights[input]);

    var state: array<vec4f, {{ own_quads }}>;
    var window: mat4x4f;  // oldest first
    if span.state_slot != NO_STATE {
#for i in range(own_quads)
        state[{{ i }}] = states[state_start(span.state_slot, head) + own_state + {{ i * LANES }}u * SIZE];
#endfor
#for age in range(3)
        window[{{ 3 - age }}] = states[conv_state_at(span.state_slot, head, {{ age }}u, channel)];
#endfor
    }

    for (var first = span.first_token; first < end; first += CHUNK) {
        let count = min(CHUNK, end - first);
        if convolves {
#for t in range(CHUNK)
            let input{{ t }} = projected[min(first + {{ t }}u, end - 1u) * TOKEN_QUADS + input];
            let save{{ t }} = state_slots.saves[min(first + {{ t }}u, end - 1u)];
#endfor
#for t in range(CHUNK)
            window = mat4x4f(window[1], window[2], window[3], input{{ t }});
            let sum{{ t }} = weights[0] * window[0] + weights[1] * window[1] + weights[2] * window[2] + weights[3] * window[3];
            convolved[{{ t }}u * STRIDE + thread] = sum{{ t }} * sigmoid(sum{{ t }});
            if save{{ t }} != NO_STATE && {{ t }}u < count && saves_conv_state {
    #for age in range(3)
                states[conv_state_at(save{{ t }}, head, {{ age }}u, channel)] = window[{{ 3 - age }}];
    #endfor
            }
#endfor
        }
        let from_last = THREADS - 1u - thread;
        if from_last < count { gates[from_last] = gates_of(first + from_last, head); }
        workgroupBarrier();
        if thread < 2u * count { l2_scales[thread] = l2_scale(thread / 2u * STRIDE + thread % 2u * QUADS); }
        workgroupBarrier();

        for (var t = 0u; t < count; t++) {
            let token_gates = gates[t];
            let key_scale = l2_scales[2u * t + 1u];
            let value = convolved[t * STRIDE + 2u * QUADS + column / 4u][column % 4u];
            var along_key = vec4f();
#for i in range(own_quads)
            let key{{ i }} = convolved[t * STRIDE + QUADS + {{ i * LANES }}u + lane];
            along_key = fma(state[{{ i }}], key{{ i }}, along_key);
#endfor
            var state_dot_key = dot(along_key, vec4f(1.0));
#if LANES > 1
            let bank = t % 2u * THREADS;
            partial_dots[bank + thread] = state_dot_key;
            workgroupBarrier();
            state_dot_key = partial_dots[bank + column];
    #for other in range(1, LANES)
            state_dot_key += partial_dots[bank + {{ other }}u * COLUMNS + column];
    #endfor
#endif
            let delta = vec4f(token_gates.beta * key_scale * (value - token_gates.decay * key_scale * state_dot_key));
            var along_query = vec4f();
#for i in range(own_quads)
            state[{{ i }}] = fma(key{{ i }}, delta, state[{{ i }}] * token_gates.decay);
            along_query = fma(state[{{ i }}], convolved[t * STRIDE + {{ i * LANES }}u + lane], along_query);
#endfor
            results[t * THREADS + thread] = dot(along_query, vec4f(1.0));
            if token_gates.save != NO_STATE {
#for i in range(own_quads)
                states[state_start(token_gates.save, head) + own_state + {{ i * LANES }}u * SIZE] = state[{{ i }}];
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
        if has_result { result *= gate * inverse_rms(t * QUADS); }
#endif
        if has_result { mixer_output[result_at(first + t, head, quad)] = result; }
    }
}
