// Gives each choice of an expert its row, as expert_rows.wgsl lays them out.

#include "step.wgsl"
#include "expert_rows.wgsl"

var<storage, read> expert_counts: array<u32>;
var<storage, read_write> choices: array<Choice>;
var<storage, read_write> expert_rows: ExpertRows;

fn first_row(expert: u32) -> u32 {
    var tiles = 0u;
    for (var earlier = 0u; earlier < EXPERTS; earlier++) {
        tiles += select(0u, (expert_counts[earlier] + EXPERT_TILE - 1u) / EXPERT_TILE, earlier < expert);
    }
    return tiles * EXPERT_TILE;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= batch.tokens * USED_EXPERTS { return; }
    if id.x == 0u { expert_rows.count = first_row(EXPERTS); }
    let choice = choices[id.x];
    let row = first_row(choice.expert) + choice.row;
    choices[id.x].row = row;
    expert_rows.tokens[row] = id.x / USED_EXPERTS;
    if row % EXPERT_TILE == 0u { expert_rows.tile_experts[row / EXPERT_TILE] = choice.expert; }
}
