// The description of one step's batch, which worker/gpu/step_buffer.py writes.

// Stands for the token that the slot's previous step sampled, which the host may not have seen yet.
const LAST_SAMPLED = 0xFFFFFFFFu;

struct Token {
    id: u32,
    position: u32,
    slot: u32,  // its sequence's row of the page table
    page: u32,  // where its key and value go
}

// A query tile: consecutive tokens of one sequence, which one attention workgroup takes together.
struct Tile {
    first_token: u32,
    tokens: u32,
    first_position: u32,
    slot: u32,
}

// The step's nth token and its nth tile. They are unrelated, but a struct may end in only one runtime-sized array.
struct Entry {
    @align(16) token: Token,
    tile: Tile,
}

// How to sample the token that follows one of the step's tokens.
struct SamplingParams {
    token_row: u32,            // that token's row in the step
    slot: u32,
    noise_key: vec2u,
    inverse_temperature: f32,  // 0 is greedy
    top_k: u32,                // 0 is off
    top_p: f32,
    log_min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    penalized: u32,            // whether the slot's counts and biases apply
    masked: u32,               // whether the slot's mask applies
    logprobs: u32,             // 0 is none, 1 the sampled token's, 1 + n the n likeliest too
    draft_tokens: u32,         // how many come before this sample: they are the step's tokens up to `token_row`
}

struct Step {
    serial: u32,        // copied into each result, so that the host can tell if work was dropped
    tokens: u32,
    sample_count: u32,
    splits: u32,        // of attention's keys (split-K)
    split_keys: u32,    // in each split
    first_sample: u32,  // where this step's results start, in a multi-step decode
    @align(16) samples: array<SamplingParams, SLOTS>,
    entries: array<Entry>,
}

var<storage, read> batch: Step;
