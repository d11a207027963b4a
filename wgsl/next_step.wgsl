// Between the steps of a burst: moves each step's description up by one place.

var<storage, read_write> batch: array<vec4u>;

@compute @workgroup_size(PLACE_WORDS)
fn main(@builtin(local_invocation_index) word: u32) {
    for (var place = 1u; place < PLACES; place++) {
        batch[(place - 1u) * PLACE_WORDS + word] = batch[place * PLACE_WORDS + word];
    }
}
