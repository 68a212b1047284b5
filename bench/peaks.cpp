// `peaks flops N` prints the float32 operations a second that N threads reach on multiply-adds that
// never leave the registers, and `peaks bfloat16 N` and `peaks int8 N` do the same for the x86 dot
// instructions of those types, or print zero if there are none. `peaks bytes N` prints the bytes a
// second that they read from memory.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#ifdef __aarch64__
constexpr int kChains = 24;  // enough independent sums to hide the latency on every port
#else
constexpr int kChains = 12;
#endif
constexpr int kRounds = 10'000'000;
constexpr size_t kMemoryBytes = size_t{1} << 30;  // far more than any cache holds
constexpr size_t kHugePage = size_t{2} << 20;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

template <size_t kCount>
void keep(const Vector (&sums)[kCount]) {
  for (const Vector& sum : sums) {
    for (int lane = 0; lane < kLanes; ++lane) [[maybe_unused]]
      const volatile float kept = sum[lane];
  }
}

double multiply_and_add() {
  const volatile float unknown = 0.5F;
  const Vector factor = Vector{} + unknown;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + unknown;
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  keep(sums);
  return 2.0 * kLanes * kChains * kRounds;
}

#ifdef __x86_64__
// Runs `step` on independent sums, and returns the operations that this made.
template <int kTerms, typename Step>
double run_dots(Step step) {
  const volatile float unknown = 0.5F;
  Vector words = Vector{} + unknown;
  Vector sums[kChains] = {};
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
      asm volatile("" : "+v"(words));  // so that no product is computed just once
      sum = step(sum, words);
    }
  }
  keep(sums);
  return 2.0 * kTerms * kLanes * kChains * kRounds;
}
#endif

#ifdef __AMX_TILE__
// Four tiles of sums, from two tiles of each operand.
template <int kTerms, typename Step>
double run_tiles(Step step) {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return 0;
  alignas(64) uint8_t config[64] = {1};
  for (int tile = 0; tile < 8; ++tile) {
    config[16 + 2 * tile] = 64;
    config[48 + tile] = 16;
  }
  asm volatile("ldtilecfg %0" : : "m"(config));
  for (int round = 0; round < kRounds / 8; ++round) step();
  _tile_release();
  return 2.0 * kTerms * 4 * 16 * 16 * 16 * (kRounds / 8);
}
#endif

double bfloat16_dots() {
#if defined(__AMX_BF16__)
  return run_tiles<2>([] {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  });
#elif defined(__AVX512BF16__)
  return run_dots<2>(
      [](Vector sum, Vector x) { return Vector(_mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x))); });
#else
  return 0;
#endif
}

// Without VNNI, an exact product of bytes takes a multiply-add of 16-bit pairs and an addition.
double int8_dots() {
#if defined(__AMX_INT8__)
  return run_tiles<4>([] {
    _tile_dpbusd(0, 4, 6);
    _tile_dpbusd(1, 4, 7);
    _tile_dpbusd(2, 5, 6);
    _tile_dpbusd(3, 5, 7);
  });
#elif defined(__AVX512VNNI__)
  return run_dots<4>([](Vector sum, Vector x) {
    return Vector(_mm512_dpbusd_epi32(__m512i(sum), __m512i(x), __m512i(x)));
  });
#elif defined(__AVX512BW__)
  return run_dots<2>([](Vector sum, Vector x) {
    return Vector(_mm512_add_epi32(__m512i(sum), _mm512_madd_epi16(__m512i(x), __m512i(x))));
  });
#elif defined(__AVXVNNI__)
  return run_dots<4>([](Vector sum, Vector x) {
    return Vector(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(x), __m256i(x)));
  });
#elif defined(__AVX2__)
  return run_dots<2>([](Vector sum, Vector x) {
    return Vector(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(x), __m256i(x))));
  });
#else
  return 0;
#endif
}

template <size_t kStreams>
void add_up(const Vector* memory, size_t count) {
  Vector sums[kStreams] = {};
  const size_t length = count / kStreams / 64 * 64 - 6;  // so that streams differ in cache set
  for (size_t at = 0; at < length; ++at) {
#pragma GCC unroll 8
    for (size_t stream = 0; stream < kStreams; ++stream)
      sums[stream] += memory[stream * length + at];
  }
  keep(sums);
}

template <typename Work>
double shortest_seconds(int threads, int trials, Work work) {
  double best = 1e9;
  for (int trial = 0; trial < trials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::jthread> team(threads);
    for (int thread = 0; thread < threads; ++thread) team[thread] = std::jthread(work, thread);
    team.clear();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::min(best, seconds.count());
  }
  return best;
}

// Processors differ in how many streams suit them, so this takes the best of several.
double bytes_per_second(int threads) {
  const std::unique_ptr<Vector, void (*)(void*)> memory(
      static_cast<Vector*>(std::aligned_alloc(kHugePage, kMemoryBytes)), std::free);
  madvise(memory.get(), kMemoryBytes, MADV_HUGEPAGE);
  std::memset(memory.get(), 0x3F, kMemoryBytes);
  const size_t share = kMemoryBytes / sizeof(Vector) / threads;
  double best = 1e9;
  for (const auto read : {add_up<2>, add_up<4>, add_up<8>}) {
    const auto work = [&](int thread) { read(memory.get() + thread * share, share); };
    best = std::min(best, shortest_seconds(threads, 6, work));
  }
  return kMemoryBytes / best;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  const int threads = std::stoi(arguments[2]);
  const std::string kind = arguments[1];
  if (kind == "bytes") {
    std::cout << bytes_per_second(threads) << '\n';
    return 0;
  }
  const auto work = kind == "flops" ? multiply_and_add : kind == "int8" ? int8_dots : bfloat16_dots;
  std::cout << work() * threads / shortest_seconds(threads, 20, [&](int /*thread*/) { work(); })
            << '\n';
}
