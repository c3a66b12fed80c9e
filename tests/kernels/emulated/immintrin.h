/* Stands in for the compiler's header in a test build, so that the AVX-512 code runs on an AVX2 CPU.
 * SIMDe 0.8.2 supplies most intrinsics; those it lacks are defined here, half a vector at a time. */
#ifdef TS_EMULATION_STARTED
#include_next <immintrin.h> /* SIMDe itself wants the real one */
#else
#define TS_EMULATION_STARTED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include_next <immintrin.h>
#define __mmask64 emulated_mask64 /* SIMDe and Clang disagree on its type */
#include <simde/x86/avx512.h>

#define BY_HALVES(name, Result, Argument, HalfResult, HalfArgument, convert) \
    static inline Result name(Argument whole) {                              \
        HalfArgument from[2];                                                \
        memcpy(from, &whole, sizeof from);                                   \
        HalfResult to[2] = {convert(from[0]), convert(from[1])};             \
        Result result;                                                       \
        memcpy(&result, to, sizeof to);                                      \
        return result;                                                       \
    }
#define TO_HALF(v) _mm256_cvtps_ph(v, 0)
#define WIDEN_BYTES(v) _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(v))

BY_HALVES(emulated_cvtps_ph, __m256i, __m512, __m128i, __m256, TO_HALF)
BY_HALVES(emulated_cvtph_ps, __m512, __m256i, __m256, __m128i, _mm256_cvtph_ps)
BY_HALVES(emulated_cvtps_epi32, __m512i, __m512, __m256i, __m256, _mm256_cvtps_epi32)
BY_HALVES(emulated_cvtepi8_epi32, __m512i, __m128i, __m256i, int64_t, WIDEN_BYTES)
BY_HALVES(emulated_cvtepu16_epi32, __m512i, __m256i, __m256i, __m128i, _mm256_cvtepu16_epi32)

#undef _mm512_cvtps_ph
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_epi32
#define _mm512_cvtps_ph(v, rounding) emulated_cvtps_ph(v)
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_epi32 emulated_cvtps_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#endif
