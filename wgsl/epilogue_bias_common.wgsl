// The base of the encoders' epilogues. Each defines `activate`, which makes the output from its previous value
// and the biased result.

var<storage, read> bias: array<vec4f>;
var<storage, read_write> output: array<vec4f>;

fn epilogue(token: u32, quad: u32, value: vec4f) {
    let index = token * ALL_QUADS + quad;
    output[index] = activate(output[index], value + bias[quad]);
}
