// The state of an online softmax over some of a row's keys, for one quad of output dimensions.

struct SoftmaxState {
    sum: vec4f,    // of the values, each times exp2(score - row_max)
    row_max: f32,  // the highest score
    row_sum: f32,  // of exp2(score - row_max)
}

const EMPTY_STATE = SoftmaxState(vec4f(), -1e30, 0.0);

fn merge_states(a: SoftmaxState, b: SoftmaxState) -> SoftmaxState {
    let row_max = max(a.row_max, b.row_max);
    let rescale = exp2(vec2f(a.row_max, b.row_max) - row_max);
    return SoftmaxState(rescale.x * a.sum + rescale.y * b.sum, row_max, rescale.x * a.row_sum + rescale.y * b.row_sum);
}
