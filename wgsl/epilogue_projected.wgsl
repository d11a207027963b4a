// Epilogue: stores the result unchanged, for qk_norm_rope.wgsl or delta_net.wgsl to read.

var<storage, read_write> projected: array<vec4f>;

fn epilogue(token: u32, quad: u32, value: vec4f) {
    projected[token * ALL_QUADS + quad] = value;
}
