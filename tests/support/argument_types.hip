// A kernel with an argument of every kind. It writes each to `seen`, so that a GPU can show what it received.
#ifdef __HIP__
using fp16 = _Float16;
using bf16 = __bf16;
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
using fp16 = __half;
using bf16 = __nv_bfloat16;
#endif
#include <cstdint>

enum class Mode : short { off, on };
struct Pair { char tag; double value; };
template <class T> struct Wider { using type = double; };

template <class T>
__device__ void record(double *seen, bool flag, int8_t i8, uint8_t u8, int16_t i16, uint16_t u16, int i32, unsigned u32,
                       std::int64_t i64, size_t u64, fp16 h, bf16 b, T f, double d, Mode mode, Pair pair,
                       const float *floats, const void *any) {
  const double values[] = {double(flag), double(i8), double(u8), double(i16), double(u16), double(i32), double(u32),
                           double(i64), double(u64), float(h), float(b), f, d, double(short(mode)), pair.value,
                           floats[0], double(any == nullptr)};
  for (int at = 0; at < 17; at++) seen[at] = values[at];
}

template <class T>
__global__ void every_type(double *__restrict__ seen, bool flag, int8_t i8, uint8_t u8, int16_t i16, uint16_t u16,
                           int i32, unsigned u32, std::int64_t i64, size_t u64, fp16 h, bf16 b, T f,
                           typename Wider<T>::type d, Mode mode, Pair pair, const float *floats, const void *any) {
  record(seen, flag, i8, u8, i16, u16, i32, u32, i64, u64, h, b, f, d, mode, pair, floats, any);
}
