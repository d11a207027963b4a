// What the host says about one step. worker/gpu/step_buffer.py writes it.

// Stands for the token that the slot's previous step chose, which the host may not have seen yet.
const LAST_CHOSEN = 0xFFFFFFFFu;

struct Token {
    id: u32,
    position: u32,
    slot: u32,
    page: u32,
}

// Neighbouring tokens of one sequence, which attend together.
struct Tile {
    first_token: u32,
    tokens: u32,
    first_position: u32,
    slot: u32,
}

struct Entry {
    @align(16) token: Token,
    tile: Tile,
}

// How to choose the token that follows one of the step's tokens.
struct Choice {
    token: u32,
    slot: u32,
    noise_key: vec2u,
    inverse_temperature: f32,  // 0 is greedy
    top_k: u32,                // 0 is off
    top_p: f32,
    log_min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    adjusted: u32,             // whether the slot's counts and biases apply
    masked: u32,               // whether the slot's mask applies
    logprobs: u32,             // 0 is none, 1 the chosen token's, 1 + n the n likeliest too
}

struct Step {
    serial: u32,
    tokens: u32,
    choice_count: u32,
    splits: u32,
    split_keys: u32,
    first_outcome: u32,  // the steps of a burst put theirs one after the other
    @align(16) choices: array<Choice, SLOTS>,
    entries: array<Entry>,
}

var<storage, read> batch: Step;
