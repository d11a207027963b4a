// The rows that a layer's experts multiply: one for each token and each expert that it chose.
//
// Rows are sorted by expert, and each expert's are padded to whole tiles of EXPERT_TILE. So a workgroup of a linear
// layer needs only one expert's weights. Padding rows name any token, and nothing reads their results.

struct ExpertRows {
    count: u32,
    tile_experts: array<u32, EXPERT_TILES>,
    tokens: array<u32>,
}

// One of the experts that a token chose.
struct Choice {
    expert: u32,
    row: u32,  // first among that expert's rows, and after expert_sort.wgsl among all
    weight: f32,
}
