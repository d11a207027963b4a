// Ends a product by adding it and a bias to what is stored.

#include "biased.wgsl"

fn combine(stored: vec4f, x: vec4f) -> vec4f { return stored + x; }
