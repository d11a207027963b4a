// A matrix times a few tokens, with the RMS norm before it and the `ending` after it in the same dispatch.
//
// A workgroup is TEAMS teams of LANES threads. A team takes QUADS quads for TOKENS tokens, and its lanes share out the
// width. The norm's factor is common to a whole row, so it is found beside the product and applied to the sum.

#include "step.wgsl"
#include "weights.wgsl"
#include ending

var<storage, read> input: array<vec4f>;
#if normed
var<storage, read> norm: array<vec4f>;
#endif

const THREADS = TEAMS * LANES;
const PRODUCTS = TOKENS * QUADS;
// After a thread's products come its sums of squares, four tokens to a vector.
const SUMS = PRODUCTS + {{ (TOKENS + 3) // 4 if normed else 0 }}u;
alias Sums = array<vec4f, SUMS>;

#if ending == "into_logits.wgsl"
// Logits are wanted only for the tokens that a choice follows.
fn token_count() -> u32 { return batch.choice_count; }
fn input_row(token: u32) -> u32 { return batch.choices[token].token; }
#else
fn token_count() -> u32 { return batch.tokens; }
fn input_row(token: u32) -> u32 { return token; }
#endif

fn accumulate(piece: Piece, first_quad: u32, first_token: u32, lane: u32) -> Sums {
    var sums: Sums;
#for t in range(TOKENS)
    let row{{ t }} = input_row(first_token + {{ t }}u) * OCTETS;
#endfor
    for (var start = 0u; start < OCTETS; start += UNROLL * LANES) {
#for u in range(UNROLL)
        let octet{{ u }} = start + {{ u }}u * LANES + lane;
    #for q in range(QUADS)
        let stored{{ u }}_{{ q }} = fetch(piece, first_quad + {{ q }}u, octet{{ u }});
    #endfor
#endfor
#for u in range(UNROLL)
        {
            let octet = octet{{ u }};
    #for q in range(QUADS)
            let w{{ q }} = decode(piece.format, stored{{ u }}_{{ q }}, octet);
    #endfor
    #if normed
            let norm_low = norm[octet * 2u];
            let norm_high = norm[octet * 2u + 1u];
    #endif
    #for t in range(TOKENS)
            {
                var low = input[(row{{ t }} + octet) * 2u];
                var high = input[(row{{ t }} + octet) * 2u + 1u];
        #if normed
                sums[PRODUCTS + {{ t // 4 }}][{{ t % 4 }}] += dot(low, low) + dot(high, high);
                low *= norm_low;
                high *= norm_high;
        #endif
        #for q in range(QUADS)
            #set sum = "sums[%d]" % (t * QUADS + q)
                {{ sum }} = multiply_add(w{{ q }}.high, high, multiply_add(w{{ q }}.low, low, {{ sum }}));
        #endfor
            }
    #endfor
        }
#endfor
    }
    return sums;
}

fn accumulate_in_piece(first_quad: u32, first_token: u32, lane: u32) -> Sums {
#if pieces | length > 1
    if first_quad >= PIECE1.first_quad { return accumulate(PIECE1, first_quad, first_token, lane); }
#endif
    return accumulate(PIECE0, first_quad, first_token, lane);
}

fn norm_factor(squares: f32) -> f32 {
    return inverseSqrt(squares / f32(WIDTH) + EPSILON);
}

#if LANES > 1
const STRIDE = THREADS + TEAMS;  // padded against bank conflicts
var<workgroup> partial: array<vec4f, SUMS * STRIDE>;

// Adds the lanes' sums until FAN are left for each team.
fn fold(thread: u32) {
    for (var task = thread; task < SUMS * FAN * TEAMS; task += THREADS) {
        let first = task / (FAN * TEAMS) * STRIDE + task % (FAN * TEAMS);
        var sum = partial[first];
#for i in range(1, LANES // FAN)
        sum += partial[first + {{ i }}u * FAN * TEAMS];
#endfor
        partial[first] = sum;
    }
}

fn total(index: u32, team: u32) -> vec4f {
    var sum = partial[index * STRIDE + team];
#for i in range(1, FAN)
    sum += partial[index * STRIDE + team + {{ i }}u * TEAMS];
#endfor
    return sum;
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let team = thread % TEAMS;
    let lane = thread / TEAMS;
    let first_quad = PIECE0.first_quad + (group.y * TEAMS + team) * QUADS;
    let first_token = group.x * TOKENS;
#if LANES == 1
    var sums = accumulate_in_piece(first_quad, first_token, 0u);
    for (var index = 0u; index < PRODUCTS; index++) {
        let t = index / QUADS;
        let quad = first_quad + index % QUADS;
        if first_token + t >= token_count() || quad >= END_QUAD { continue; }
        var product = sums[index];
    #if normed
        product *= norm_factor(sums[PRODUCTS + t / 4u][t % 4u]);
    #endif
        finish(first_token + t, quad, product, gather(first_token + t, quad));
    }
#else
    // Each of a team's first lanes finishes one product. What it needs for that loads while the weights do.
    let t = lane / QUADS;
    let quad = first_quad + lane % QUADS;
    let finishes = lane < PRODUCTS && quad < END_QUAD;
    let tokens = token_count();
    var context: Context;
    if finishes { context = gather(first_token + t, quad); }

    let sums = accumulate_in_piece(first_quad, first_token, lane);
    #for i in range(TOKENS * QUADS + ((TOKENS + 3) // 4 if normed else 0))
    partial[{{ i }}u * STRIDE + thread] = sums[{{ i }}];
    #endfor
    workgroupBarrier();
    #if FAN < LANES
    fold(thread);
    workgroupBarrier();
    #endif
    if !finishes || first_token + t >= tokens { return; }
    var product = total(lane, team);
    #if normed
    product *= norm_factor(total(PRODUCTS + t / 4u, team)[t % 4u]);
    #endif
    finish(first_token + t, quad, product, context);
#endif
}
