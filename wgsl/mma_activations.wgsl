// The layout of the f16 activations that norm_f16.wgsl writes and gemm_mma.wgsl reads.
//
// Each fragment is contiguous, so that it loads in few cache lines. Rows are padded with zeros to PADDED_WIDTH. The
// columns of an octet are in the order 0 2 1 3 4 6 5 7, in which weights are quickest to dequantize.

const PADDED_OCTETS = PADDED_WIDTH / 8u;

fn activation_address(token: u32, octet: u32) -> u32 {
    let fragment = token / FRAGMENT * (PADDED_WIDTH / FRAGMENT) + octet / FRAGMENT_OCTETS;
    return (fragment * FRAGMENT + token % FRAGMENT) * FRAGMENT_OCTETS + octet % FRAGMENT_OCTETS;
}
