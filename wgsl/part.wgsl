// What attention makes of some of a row's keys, for one quad of dimensions.

struct Part {
    sum: vec4f,
    peak: f32,   // the highest score
    total: f32,  // of the weights, which are relative to it
}

const NO_KEYS = Part(vec4f(), -1e30, 0.0);

fn join(a: Part, b: Part) -> Part {
    let peak = max(a.peak, b.peak);
    let shares = exp2(vec2f(a.peak, b.peak) - peak);
    return Part(shares.x * a.sum + shares.y * b.sum, peak, shares.x * a.total + shares.y * b.total);
}
