// What the endings of the vision tower's products share. Each gives `combine`, of what is stored and the new value.

var<storage, read> bias: array<vec4f>;
var<storage, read_write> output: array<vec4f>;

fn finish(token: u32, quad: u32, product: vec4f) {
    let index = token * ALL_QUADS + quad;
    output[index] = combine(output[index], product + bias[quad]);
}
