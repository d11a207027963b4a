// Ends a product by adding a bias and storing it.

#include "biased.wgsl"

fn combine(stored: vec4f, x: vec4f) -> vec4f { return x; }
