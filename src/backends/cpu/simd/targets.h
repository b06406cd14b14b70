// Included before Highway by every file that is compiled once for each instruction set.
#pragma once

// The matmul keeps vectors in arrays, which the scalable instruction sets do not allow; their machines have NEON too.
// The other disabled targets would lengthen the build for processors that few still train on.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3 | HWY_SSE4)
