/* Says which builds this CPU can run. Compiled with baseline flags, so that asking is always safe. */
#include <stddef.h>
#include <stdint.h>

#include "api.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const ts_kernels kernels_portable, kernels_avx2, kernels_avx512bw, kernels_avx512, kernels_neon;

const ts_kernels *ts_supported(int index) {
    const ts_kernels *found[4];
    int count = 0;
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA also has F16C. */
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef TS_EMULATE_AVX512
    int avx512 = avx2, vnni = avx2;
#else
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    int vnni = __builtin_cpu_supports("avx512vnni");
#endif
    if (avx512 && vnni) found[count++] = &kernels_avx512;
    if (avx512) found[count++] = &kernels_avx512bw;
    if (avx2) found[count++] = &kernels_avx2;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &kernels_neon;
#elif defined(__aarch64__) && defined(__APPLE__)
    found[count++] = &kernels_neon; /* every Arm Mac has the dot products */
#endif
    found[count++] = &kernels_portable;
    return index >= 0 && index < count ? found[index] : NULL;
}
