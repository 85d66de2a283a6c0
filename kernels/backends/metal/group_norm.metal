// Channels-last GroupNorm. Share s of the pixels is s, s + shares, s + 2 * shares and so on.

inline float share_size(long pixels, long shares, uint share) {
  return float((uint(pixels) - share - 1) / uint(shares) + 1);
}

struct MomentSizes {
  long moments, x, pixels, shares;
};

// For one channel and one share: the mean, and the sum of squares about it.
kernel void channel_moments(device float* moments, device const T* x, constant MomentSizes& n,
                            uint2 at [[thread_position_in_grid]]) {
  const float origin = float(x[at.y * n.x + at.x]);  // so that a large mean doesn't cancel the variance
  float sum = 0.0f, squares = 0.0f;
  for (long pixel = at.y; pixel < n.pixels; pixel += n.shares) {
    const float d = float(x[pixel * n.x + at.x]) - origin;
    sum += d;
    squares += d * d;
  }
  const float count = share_size(n.pixels, n.shares, at.y);
  moments[at.y * n.moments + 2 * at.x] = origin + sum / count;
  moments[at.y * n.moments + 2 * at.x + 1] = squares - sum * sum / count;
}

struct PoolSizes {
  long stats, moments, prior, pixels, shares, group_size;
};

// A threadgroup pools one group's moments, in a fixed order, and then with the prior.
kernel void pool_moments(device float* stats, device const float* moments, device const float* prior,
                         constant PoolSizes& n, uint2 at [[thread_position_in_grid]],
                         uint2 size [[threads_per_threadgroup]], uint simd [[simdgroup_index_in_threadgroup]],
                         uint simds [[simdgroups_per_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float partial[64];
  const Team team = {simd, simds, lane};
  const uint channels = uint(n.group_size), items = uint(n.shares) * channels;
  const float count = float(n.pixels) * float(channels);
  device const float* own = moments + 2 * at.y * channels;

  float sum = 0.0f, squares = 0.0f;
  for (uint i = at.x; i < items; i += size.x) {
    sum += share_size(n.pixels, n.shares, i / channels) * (own[i / channels * n.moments + i % channels * 2] - own[0]);
  }
  const float mean = own[0] + team_sum(team, partial, sum) / count;
  for (uint i = at.x; i < items; i += size.x) {
    device const float* item = own + i / channels * n.moments + i % channels * 2;
    squares += item[1] + share_size(n.pixels, n.shares, i / channels) * (item[0] - mean) * (item[0] - mean);
  }
  const float variance = team_sum(team, partial, squares) / count;
  if (at.x > 0) return;
  const float total = count + load_or(prior, n.prior, at.y, 0, 0.0f), old = (total - count) / total;
  const float apart = load_or(prior, n.prior, at.y, 1, 0.0f) - mean;
  device float* result = stats + at.y * n.stats;
  result[0] = total;
  result[1] = mean + old * apart;
  result[2] = variance + old * (load_or(prior, n.prior, at.y, 2, 0.0f) - variance) + old * (1.0f - old) * apart * apart;
}

struct GroupNormSizes {
  long out, x, stats, weight, offset, group_size, activate;
};

kernel void group_norm(device T* out, device const T* x, device const float* stats, device const float* weight,
                       device const float* offset, constant GroupNormSizes& n, constant float& eps,
                       uint2 at [[thread_position_in_grid]]) {
  device const float* own = stats + at.x / uint(n.group_size) * n.stats;
  const float centred = float(x[at.y * n.x + at.x]) - own[1];
  const float y = centred * precise::rsqrt(own[2] + eps) * weight[at.x] + load_or(offset, n.offset, 0, at.x, 0.0f);
  out[at.y * n.out + at.x] = T(n.activate != 0 ? silu(y) : y);
}
