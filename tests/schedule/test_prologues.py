"""A reduction to one number is computed again in each block of a product that reads as many terms."""

from support import check

NORMED = """
def normed(X: f32[K], Scale: f32[K], W: f32[N, K]) -> Y: f32[N] {
  Inverse = rsqrt(mean(X[k] ** 2 for k) + 1)
  Y[j] = sum(Scale[k] * tanh(X[k] * Inverse) * W[j, k] for k)
}
"""


def test_the_norm_of_one_row_shares_the_kernel_of_its_product(device):
    assert check(NORMED, device=device, K=264, N=150).count("__global__") == 1
