// The vision tower's input: a workgroup normalizes one patch's pixels, and starts its output from its position
// embedding.

// A patch is its RGB pixels row by row, and then a word that holds its row of the position table.
var<storage, read> patches: array<u32>;
var<storage, read> positions: array<vec4f>;
var<storage, read_write> pixels: array<f32>;
var<storage, read_write> output: array<vec4f>;

const THREADS = 64u;
const PIXELS = 14u * 14u;
const PATCH_BYTES = 3u * PIXELS + 4u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = group.x * PATCH_BYTES;
    for (var column = thread; column < PATCH_BYTES; column += THREADS) {
        // The weights take one colour after the other. Their last four columns are padding, and zero.
        let address = start + column % PIXELS * 3u + column / PIXELS;
        let byte = (patches[address / 4u] >> (address % 4u * 8u)) & 0xFFu;
        pixels[start + column] = f32(byte) / 127.5 - 1.0;
    }
    let row = patches[(start + 3u * PIXELS) / 4u];
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        output[group.x * QUADS + quad] = positions[row * QUADS + quad];
    }
}
