"""The CUDA kernel and backward kernel of torch_training.py, under jax.jit(jax.grad(...))."""

from square_kernel import square, square_backward, stop_if_there_is_no_gpu

import cubin_launcher as cl

cl.set_build_dir("build")
stop_if_there_is_no_gpu()

import jax  # noqa: E402 (an optional extra)

jax_square = cl.to_jax(
    square, backward=lambda inputs, results, grads: (square_backward(inputs[0], grads[0]),)
)


def loss(activation, weight, x):
    return activation(x * weight).mean()


weight, x = jax.numpy.linspace(-1, 1, 32), jax.random.normal(jax.random.key(0), (64, 32))
gradient = jax.jit(jax.grad(loss, argnums=1), static_argnums=0)
assert jax.numpy.allclose(gradient(jax_square, weight, x), gradient(jax.numpy.square, weight, x))
print("the gradient matches JAX's own")
