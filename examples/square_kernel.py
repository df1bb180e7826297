"""A CUDA kernel and its backward kernel, with their wrappers. Other examples import them."""

import torch

import cubin_launcher as cl

SOURCE = """
__global__ void square(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * x[i];
}

__global__ void square_backward(const float* x, const float* dy, float* dx, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) dx[i] = 2 * x[i] * dy[i];
}
"""
forward_kernel = cl.cuda_kernel(SOURCE, "square")
backward_kernel = cl.cuda_kernel(SOURCE, "square_backward")


@cl.jit
def square(x):
    y, n = x.new_empty(x.shape), x.numel()
    forward_kernel[(n + 255) // 256, 256](x.contiguous(), y, n)
    return y


@cl.jit
def square_backward(x, dy):
    dx, n = x.new_empty(x.shape), x.numel()
    backward_kernel[(n + 255) // 256, 256](x.contiguous(), dy.contiguous(), dx, n)
    return dx


def stop_if_there_is_no_gpu():
    if not torch.cuda.is_available():
        print("built", backward_kernel.compile("sm_90").path)
        print("The launch needs an NVIDIA GPU, and torch sees none here.")
        raise SystemExit


if __name__ == "__main__":
    cl.set_build_dir("build")
    stop_if_there_is_no_gpu()
    x = torch.randn(1000, device="cuda")
    assert torch.equal(square(x), x * x)
    print("the square matches torch")
