// Flash attention on matrix cores, with an exact softmax. The including kernel defines `Work`, a workgroup's share of the
// problem, whose `start` and `end` bound its keys. It also defines load_query, load_key, load_value, key_task, value_task,
// visible_end and store_row.
//
// A workgroup takes TILE_ROWS rows of queries, and KEYS keys in each stage. Scores (S = QK^T) and their unnormalised
// probabilities (P) pass through workgroup memory, where each row belongs to ROW_THREADS threads. The loop is pipelined:
// it takes the softmax of one stage while it multiplies the next stage's keys and the previous stage's values.
//
// Rescaling the output is slow, since its fragments must go through workgroup memory. So P = exp2(S - softmax_base),
// where the base may trail the row's maximum, and moves only when P would overflow f16.

#set threads = ROW_SUBGROUPS * COLUMN_SUBGROUPS * SUBGROUP_SIZE
#set row_threads = SUBGROUP_SIZE // FRAGMENT
const THREADS = {{ threads }}u;
const SUBGROUP_ROWS = COLUMN_SUBGROUPS * FRAGMENT;  // subgroups that share rows divide the keys, and then the dimensions
const TILE_ROWS = ROW_SUBGROUPS * SUBGROUP_ROWS;
const ROW_THREADS = SUBGROUP_SIZE / FRAGMENT;
const THREAD_KEYS = KEYS / ROW_THREADS;
const PADDED_OCTETS = PADDED_HEAD_SIZE / 8u;

// In base 2. The maximum first gets a P well above 1, which keeps the small ones clear of the subnormals.
const FIRST_EXPONENT = 4.0;
const MAX_EXPONENT = 15.0;
const NO_SCORE = -1e30;  // finite, so that a row with no visible key gives no NaN

// Queries and outputs pass through `probs` and `scores`, in chunks of KEYS dimensions. Strides are odd, against bank
// conflicts.
const KV_STRIDE = PADDED_OCTETS + 1u;
const SCORE_STRIDE = KEYS / 4u + 1u;
const PROB_STRIDE = KEYS / 8u + 1u;
var<workgroup> keys: array<vec4u, KEYS * KV_STRIDE>;
var<workgroup> values: array<vec4u, KEYS * KV_STRIDE>;
var<workgroup> scores: array<vec4f, TILE_ROWS * SCORE_STRIDE>;
var<workgroup> probs: array<vec4u, TILE_ROWS * PROB_STRIDE>;
var<workgroup> rescaled_stage: atomic<u32>;  // the first key of the last stage in which a row's softmax_base moved

#set chunks = range(PADDED_HEAD_SIZE // KEYS)
#set row_fragments = range(COLUMN_SUBGROUPS)
#set key_fragments = range(KEYS // FRAGMENT)
#set subgroup_columns = range(KEYS // FRAGMENT // COLUMN_SUBGROUPS)
#set thread_octets = range(KEYS // 8 // row_threads)
#set thread_quads = range(KEYS // 4 // row_threads)

// Threads share out a stage's keys, and its values, as tasks of one octet. A key past the end reads as the last one.
const KV_TASKS = KEYS * PADDED_OCTETS;
#set kv_rounds = range((KEYS * PADDED_HEAD_SIZE // 8 + threads - 1) // threads)
alias Loaded = array<vec4u, {{ kv_rounds | length }}>;

#for name in ["key", "value"]
fn fetch_{{ name }}s(work: Work, first_key: u32, thread: u32) -> Loaded {
    var loaded: Loaded;
    #for i in kv_rounds
    let task{{ i }} = {{ name }}_task((thread + {{ i }}u * THREADS) % KV_TASKS);
    loaded[{{ i }}] = load_{{ name }}(work, min(first_key + task{{ i }}.x, work.end - 1u), task{{ i }}.y);
    #endfor
    return loaded;
}

fn store_{{ name }}s(loaded: Loaded, thread: u32) {
    #for i in kv_rounds
    if {{ i + 1 }}u * THREADS <= KV_TASKS || thread + {{ i }}u * THREADS < KV_TASKS {
        let task = {{ name }}_task(thread + {{ i }}u * THREADS);
        {{ name }}s[task.x * KV_STRIDE + task.y] = loaded[{{ i }}];
    }
    #endfor
}
#endfor

// A subgroup's first row, and which of the subgroups that share those rows it is.
struct SubgroupPlace { row: u32, column: u32 }

fn score_address(place: SubgroupPlace, row_fragment: u32, column_fragment: u32) -> u32 {
    return (place.row + row_fragment * FRAGMENT) * SCORE_STRIDE + (column_fragment * COLUMN_SUBGROUPS + place.column) * FRAGMENT_QUADS;
}

fn prob_fragment(place: SubgroupPlace, row_fragment: u32, key_fragment: u32) -> FragmentA {
    let address = (place.row + row_fragment * FRAGMENT) * PROB_STRIDE + key_fragment * FRAGMENT_OCTETS;
    return subgroupMatrixLoad<FragmentA, row_major>(&probs, address, PROB_STRIDE);
}

#macro store_fragments(name)
    #for r in row_fragments
        #for c in subgroup_columns
    subgroupMatrixStore<row_major>(&scores, score_address(place, {{ r }}u, {{ c }}u), {{ name }}_{{ r }}_{{ c }}, SCORE_STRIDE);
        #endfor
    #endfor
#endmacro

#macro multiply_keys()
    #for c in subgroup_columns
        #for d in range(PADDED_HEAD_SIZE // FRAGMENT)
    {
        let address = ({{ c }}u * COLUMN_SUBGROUPS + place.column) * FRAGMENT * KV_STRIDE + {{ d }}u * FRAGMENT_OCTETS;
        let key = subgroupMatrixLoad<FragmentB, col_major>(&keys, address, KV_STRIDE);
            #for r in row_fragments
                #set score = "score_%d_%d" % (r, c)
        {{ score }} = subgroupMatrixMultiplyAccumulate(query_{{ r }}_{{ d }}, key, {{ score if d else "Accumulator(0.0)" }});
            #endfor
    }
        #endfor
    #endfor
#endmacro

#macro multiply_values()
    #for k in key_fragments
    {
        #for r in row_fragments
        let prob{{ r }} = prob_fragment(place, {{ r }}u, {{ k }}u);
        #endfor
        #for chunk in chunks
            #for c in subgroup_columns
        {
            let octet = {{ chunk }}u * KEYS / 8u + ({{ c }}u * COLUMN_SUBGROUPS + place.column) * FRAGMENT_OCTETS;
            let value = subgroupMatrixLoad<FragmentB, row_major>(&values, {{ k }}u * FRAGMENT * KV_STRIDE + octet, KV_STRIDE);
                #for r in row_fragments
                    #set output = "output%d_%d_%d" % (chunk, r, c)
            {{ output }} = subgroupMatrixMultiplyAccumulate(prob{{ r }}, value, {{ output }});
                #endfor
        }
            #endfor
        #endfor
    }
    #endfor
#endmacro

#macro store_probs(name)
    #for o in thread_octets
    probs[thread_probs + {{ o }}u] = {{ name }}{{ o }};
    #endfor
#endmacro

fn attend(work: Work, subgroup: u32, lane: u32) {
    let thread = subgroup * SUBGROUP_SIZE + lane;
    let place = SubgroupPlace(subgroup / COLUMN_SUBGROUPS * SUBGROUP_ROWS, subgroup % COLUMN_SUBGROUPS);
    // The thread's share of the softmax.
    let row = subgroup * FRAGMENT + lane % FRAGMENT;
    let thread_key = lane / FRAGMENT * THREAD_KEYS;
    let thread_scores = row * SCORE_STRIDE + thread_key / 4u;
    let thread_probs = row * PROB_STRIDE + thread_key / 8u;
    let visible = visible_end(work, row);

    var next_keys = fetch_keys(work, work.start, thread);
    var next_values = fetch_values(work, work.start, thread);  // the first stage multiplies these by zeros
#for chunk in chunks
    #for o in thread_octets
    let query{{ chunk }}_{{ o }} = load_query(work, row, ({{ chunk }}u * KEYS + thread_key) / 8u + {{ o }}u);
    #endfor
#endfor
    if thread == 0u { atomicStore(&rescaled_stage, work.end); }
    store_keys(next_keys, thread);
    next_keys = fetch_keys(work, work.start + KEYS, thread);
#for chunk in chunks
    {{ store_probs("query%d_" % chunk) }}
    workgroupBarrier();
    #for r in row_fragments
        #for k in key_fragments
    let query_{{ r }}_{{ chunk * KEYS // FRAGMENT + k }} = prob_fragment(place, {{ r }}u, {{ k }}u);
        #endfor
        #for c in subgroup_columns
    var output{{ chunk }}_{{ r }}_{{ c }} = Accumulator(0.0);
        #endfor
    #endfor
    workgroupBarrier();
#endfor

    var softmax_base = NO_SCORE;
    var row_sum = 0.0;
#for o in thread_octets
    var next_probs{{ o }} = vec4u();
#endfor
#for r in row_fragments
    #for c in subgroup_columns
    var score_{{ r }}_{{ c }}: Accumulator;
    #endfor
#endfor
    {{ multiply_keys() }}
    workgroupBarrier();

    for (var first_key = work.start; first_key < work.end; first_key += not_unrolled(KEYS, work.end)) {
        {{ store_fragments("score") }}
        {{ store_probs("next_probs") }}
        store_keys(next_keys, thread);
        store_values(next_values, thread);
        next_keys = fetch_keys(work, first_key + 2u * KEYS, thread);
        next_values = fetch_values(work, first_key, thread);
        workgroupBarrier();

#for q in thread_quads
        var s{{ q }} = scores[thread_scores + {{ q }}u];
#endfor
        if first_key + KEYS > visible {
#for q in thread_quads
            let keys{{ q }} = first_key + thread_key + {{ 4 * q }}u + vec4u(0u, 1u, 2u, 3u);
            s{{ q }} = select(vec4f(2.0 * NO_SCORE), s{{ q }}, keys{{ q }} < vec4u(visible));
#endfor
        }
        {{ multiply_keys() }}
        {{ multiply_values() }}

        var maxima = s0;
#for q in thread_quads[1:]
        maxima = max(maxima, s{{ q }});
#endfor
        var maximum = max(max(maxima.x, maxima.y), max(maxima.z, maxima.w));
        for (var distance = FRAGMENT; distance < SUBGROUP_SIZE; distance *= 2u) {
            maximum = max(maximum, subgroupShuffleXor(maximum, distance));
        }
        let overflows = maximum > softmax_base + MAX_EXPONENT;
        let previous_base = softmax_base;
        softmax_base = select(softmax_base, maximum - FIRST_EXPONENT, overflows);
        let decay = exp2(previous_base - softmax_base);
        var sums = vec4f();
#for o in thread_octets
        let low{{ o }} = exp2(s{{ 2 * o }} - softmax_base);
        let high{{ o }} = exp2(s{{ 2 * o + 1 }} - softmax_base);
        sums += low{{ o }} + high{{ o }};
        next_probs{{ o }} = pack_f16x8(low{{ o }}, high{{ o }});
#endfor
        row_sum = row_sum * decay + dot(sums, vec4f(1.0));

        // Barriers must be reached by the whole workgroup, so if one row needs rescaling, all go through it.
        if overflows && first_key > work.start { atomicStore(&rescaled_stage, first_key); }
        if workgroupUniformLoad(&rescaled_stage) == first_key {
#for chunk in chunks
            {{ store_fragments("output" ~ chunk) }}
            workgroupBarrier();
    #for q in thread_quads
            scores[thread_scores + {{ q }}u] *= decay;
    #endfor
            workgroupBarrier();
    #for r in row_fragments
        #for c in subgroup_columns
            output{{ chunk }}_{{ r }}_{{ c }} =
                subgroupMatrixLoad<Accumulator, row_major>(&scores, score_address(place, {{ r }}u, {{ c }}u), SCORE_STRIDE);
        #endfor
    #endfor
            workgroupBarrier();
#endfor
        }
    }

    {{ store_probs("next_probs") }}
    store_values(next_values, thread);
    workgroupBarrier();
    {{ multiply_values() }}
    for (var distance = FRAGMENT; distance < SUBGROUP_SIZE; distance *= 2u) {
        row_sum += subgroupShuffleXor(row_sum, distance);
    }
#for chunk in chunks
    {{ store_fragments("output" ~ chunk) }}
    workgroupBarrier();
    #for q in thread_quads
    store_row(work, row, ({{ chunk }}u * KEYS + thread_key) / 4u + {{ q }}u, scores[thread_scores + {{ q }}u], vec2f(softmax_base, row_sum));
    #endfor
    workgroupBarrier();
#endfor
}
