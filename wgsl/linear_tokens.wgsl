// Maps a linear layer's rows to the step's tokens. The LM head takes only the tokens that are sampled from.
// The experts of a layer are one tall matrix, of which each tile of rows multiplies one expert's part.

#if not epilogue.startswith("expert")
#include "step.wgsl"
#endif

#if epilogue == "logits"
fn token_count() -> u32 { return batch.sample_count; }
fn input_row(token: u32) -> u32 { return batch.samples[token].token_row; }
#elif epilogue.startswith("expert")
#include "expert_rows.wgsl"
var<storage, read> expert_rows: ExpertRows;

fn token_count() -> u32 { return expert_rows.count; }
fn input_row(row: u32) -> u32 { return {{ "expert_rows.tokens[row]" if epilogue == "expert_swiglu" else "row" }}; }
fn expert_of(row: u32) -> u32 { return expert_rows.tile_experts[row / EXPERT_TILE]; }
#else
fn token_count() -> u32 { return batch.tokens; }
fn input_row(token: u32) -> u32 { return token; }
#endif
