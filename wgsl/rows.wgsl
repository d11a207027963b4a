// Which of the step's tokens a product takes. Logits are wanted only for those that a choice follows.

#include "step.wgsl"

#if ending == "logits"
fn token_count() -> u32 { return batch.choice_count; }
fn input_row(token: u32) -> u32 { return batch.choices[token].token; }
#else
fn token_count() -> u32 { return batch.tokens; }
fn input_row(token: u32) -> u32 { return token; }
#endif
