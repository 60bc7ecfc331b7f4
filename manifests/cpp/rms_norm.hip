// out = x / sqrt(mean(x * x) + epsilon) * gain. A block of THREADS threads takes one row.
#include "portable.h"

template <class T>
__global__ void __launch_bounds__(THREADS)
    rms_norm(const T *__restrict__ x, const T *__restrict__ gain, T *__restrict__ out, int width, float epsilon) {
  __shared__ float sums[THREADS / WAVE];
  const int64_t start = int64_t(blockIdx.x) * width;

  float squares = 0;
  for (int at = threadIdx.x; at < width; at += THREADS) {
    const float value = float(x[start + at]);
    squares += value * value;
  }
  squares = wave_sum(squares);
  if (threadIdx.x % WAVE == 0) sums[threadIdx.x / WAVE] = squares;
  __syncthreads();

  float total = 0;
  for (int wave = 0; wave < THREADS / WAVE; wave++) total += sums[wave];
  const float scale = rsqrtf(total / width + epsilon);
  for (int at = threadIdx.x; at < width; at += THREADS) {
    out[start + at] = T(float(x[start + at]) * scale * float(gain[at]));
  }
}
