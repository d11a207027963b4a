// Runs between the steps of a multi-step decode: shifts the queued step descriptions forward by one.

var<storage, read_write> batch: array<vec4u>;

@compute @workgroup_size(STEP_VEC4S)
fn main(@builtin(local_invocation_index) word: u32) {
    for (var index = 1u; index < MAX_STEPS; index++) {
        batch[(index - 1u) * STEP_VEC4S + word] = batch[index * STEP_VEC4S + word];
    }
}
