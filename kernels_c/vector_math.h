/* exp and tanh, to within about 2e-7 relative. */
#pragma once

#include "simd.h"

/* For x <= 0. Gives exactly 1 at 0, exactly 0 below -87 (so also at -inf), and NaN for NaN. */
INLINE vf v_exp(vf x) {
    /* x = n ln 2 + r. Adding the shifter rounds n and leaves it in the low bits. ln 2 comes in two parts,
     * the first short enough that n times it is exact. */
    const vf shifter = v_splat(0x1.8p23f);
    vf shifted = v_fma(x, v_splat(1.44269504f), shifter);
    vf n = shifted - shifter;
    vf r = v_fma(n, v_splat(2.12194440e-4f), v_fma(n, v_splat(-0.693359375f), x));
    /* A minimax fit of exp(r) for |r| <= ln(2) / 2. */
    vf p = v_fma(v_splat(0.00829031476f), r, v_splat(0.0418979299f));
    p = v_fma(p, r, v_splat(0.166676362f));
    p = v_fma(p, r, v_splat(0.499991495f));
    p = v_fma(p, r, v_splat(0.999999707f));
    p = v_fma(p, r, v_splat(1.0f));
    vf power = (vf)(((vu)shifted << 23) + (127u << 23));
    return (vf)((vi)(p * power) & ~(x < -87.0f));
}

INLINE vf v_tanh(vf x) {
    vf magnitude = v_abs(x), square = x * x;
    vf decay = v_exp(-2.0f * magnitude);
    /* Near 0, 1 - decay cancels, so the Taylor series takes over. */
    vf series = v_fma(v_splat(62.0f / 2835), square, v_splat(-17.0f / 315));
    series = v_fma(series, square, v_splat(2.0f / 15));
    series = v_fma(series, square, v_splat(-1.0f / 3));
    series = v_fma(series * square, magnitude, magnitude);
    return v_with_sign(v_select(magnitude < 0.3f, series, (1.0f - decay) / (1.0f + decay)), x);
}
