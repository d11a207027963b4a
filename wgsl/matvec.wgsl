// A matrix times a few tokens, with the RMS norm before it and the `ending` after it in the same dispatch.
//
// A workgroup is TEAMS teams of LANES threads. A team takes QUADS quads for TOKENS tokens, and its lanes share out the
// width. The norm's factor is common to a whole row, so it is found beside the product and applied to the sum.

#include "rows.wgsl"
#include "weights.wgsl"
#include "arithmetic_" ~ arithmetic ~ ".wgsl"
#include "into_" ~ ending ~ ".wgsl"

const THREADS = TEAMS * LANES;
const PRODUCTS = TOKENS * QUADS;
// After a thread's products come its sums of squares, four tokens to a vector.
#set sum_count = TOKENS * QUADS + ((TOKENS + 3) // 4 if normed else 0)
const SUMS = {{ sum_count }}u;
alias Sums = array<vec4f, SUMS>;

// A lane goes along the width by parts: a block of staged inputs, or else an octet.
#if arithmetic == "staged"
var<storage, read> staged: array<vec4u>;

const PARTS = WIDTH / 32u;
alias StoredPart = array<Packed, 4>;

fn fetch_part(piece: Piece, quad: u32, block: u32) -> StoredPart {
    let octet = block * 4u;
    return array(fetch(piece, quad, octet), fetch(piece, quad, octet + 1u), fetch(piece, quad, octet + 2u), fetch(piece, quad, octet + 3u));
}

fn to_weights(format: Format, stored: StoredPart, block: u32) -> Weights {
    var w: Weights;
    #for i in range(8)
    w.codes[{{ i }}] = signed_codes(format, stored[{{ i // 2 }}], block * 4u + {{ i // 2 }}u, {{ i % 2 }}u);
    #endfor
    w.scales = block_scales(format, stored[0], block * 4u);
    return w;
}

fn read_input(token: u32, block: u32, squares: ptr<function, f32>) -> Input {
    let index = token * PARTS + block;
    return Input(staged[index * 2u], staged[index * 2u + 1u], staged_scales[index]);
}
#else
var<storage, read> input: array<vec4f>;
    #if normed
var<storage, read> norm: array<vec4f>;
    #endif

const PARTS = OCTETS;

fn fetch_part(piece: Piece, quad: u32, octet: u32) -> Packed {
    return fetch(piece, quad, octet);
}

fn read_input(token: u32, octet: u32, squares: ptr<function, f32>) -> Input {
    let index = input_row(token) * OCTETS + octet;
    let low = input[index * 2u];
    let high = input[index * 2u + 1u];
    #if normed
    *squares += dot(low, low) + dot(high, high);
    return to_input(low * norm[octet * 2u], high * norm[octet * 2u + 1u]);
    #else
    return to_input(low, high);
    #endif
}
#endif

fn accumulate(piece: Piece, first_quad: u32, first_token: u32, lane: u32) -> Sums {
    var sums: Sums;
#for t in range(TOKENS)
    var squares{{ t }} = 0.0;
#endfor
    for (var start = 0u; start < PARTS; start += UNROLL * LANES) {
#for u in range(UNROLL)
        let part{{ u }} = start + {{ u }}u * LANES + lane;
    #for q in range(QUADS)
        let stored{{ u }}_{{ q }} = fetch_part(piece, first_quad + {{ q }}u, part{{ u }});
    #endfor
#endfor
#for u in range(UNROLL)
        {
    #for q in range(QUADS)
            let w{{ q }} = to_weights(piece.format, stored{{ u }}_{{ q }}, part{{ u }});
    #endfor
    #for t in range(TOKENS)
            let x{{ t }} = read_input(first_token + {{ t }}u, part{{ u }}, &squares{{ t }});
        #for q in range(QUADS)
            sums[{{ t * QUADS + q }}] = multiply_add(piece.format, w{{ q }}, x{{ t }}, sums[{{ t * QUADS + q }}]);
        #endfor
    #endfor
        }
#endfor
    }
#for t in range(TOKENS) if normed
    sums[PRODUCTS + {{ t // 4 }}][{{ t % 4 }}] = squares{{ t }};
#endfor
    return sums;
}

fn accumulate_in_piece(first_quad: u32, first_token: u32, lane: u32) -> Sums {
#if pieces | length > 1
    if first_quad >= PIECE1.first_quad { return accumulate(PIECE1, first_quad, first_token, lane); }
#endif
    return accumulate(PIECE0, first_quad, first_token, lane);
}

#if LANES > 1
const STRIDE = THREADS + TEAMS;  // padded against bank conflicts
var<workgroup> partial: array<vec4f, SUMS * STRIDE>;

// Adds the lanes' sums until FAN are left for each team.
fn share(sums: Sums, thread: u32) {
    #for i in range(sum_count)
    partial[{{ i }}u * STRIDE + thread] = sums[{{ i }}];
    #endfor
    workgroupBarrier();
    if FAN == LANES { return; }
    for (var task = thread; task < SUMS * FAN * TEAMS; task += THREADS) {
        let first = task / (FAN * TEAMS) * STRIDE + task % (FAN * TEAMS);
        var sum = partial[first];
    #for i in range(1, LANES // FAN)
        sum += partial[first + {{ i }}u * FAN * TEAMS];
    #endfor
        partial[first] = sum;
    }
    workgroupBarrier();
}

fn total(index: u32, team: u32) -> vec4f {
    var sum = partial[index * STRIDE + team];
    #for i in range(1, FAN)
    sum += partial[index * STRIDE + team + {{ i }}u * TEAMS];
    #endfor
    return sum;
}
#else
var<private> own: Sums;

fn share(sums: Sums, thread: u32) { own = sums; }
fn total(index: u32, team: u32) -> vec4f { return own[index]; }
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let team = thread % TEAMS;
    let lane = thread / TEAMS;
    let first_quad = PIECE0.first_quad + (group.y * TEAMS + team) * QUADS;
    let first_token = group.x * TOKENS;
    let tokens = token_count();
#set reads_ahead = ending == "residual" and TOKENS * QUADS <= LANES
#if reads_ahead
    // The lane's own product is added to this. Read at the end, it would hold up the whole dispatch.
    let address = (first_token + lane % PRODUCTS / QUADS) * ALL_QUADS + min(first_quad + lane % QUADS, END_QUAD - 1u);
    let before = residual[address];
#endif
    share(accumulate_in_piece(first_quad, first_token, lane), thread);

    for (var index = lane; index < PRODUCTS; index += LANES) {
        let t = index / QUADS;
        let quad = first_quad + index % QUADS;
        if first_token + t >= tokens || quad >= END_QUAD { continue; }
        var product = total(index, team);
#if normed
        product *= inverseSqrt(total(PRODUCTS + t / 4u, team)[t % 4u] / f32(WIDTH) + EPSILON);
#endif
#if reads_ahead
        residual[address] = before + product;
#else
        finish(first_token + t, quad, product);
#endif
    }
}
