// Maps a linear layer's rows to the step's tokens. The LM head takes only the tokens that are sampled from.

#include "step.wgsl"

#if epilogue == "logits"
fn token_count() -> u32 { return batch.sample_count; }
fn input_row(token: u32) -> u32 { return batch.samples[token].token; }
#else
fn token_count() -> u32 { return batch.tokens; }
fn input_row(token: u32) -> u32 { return token; }
#endif
