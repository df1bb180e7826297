"""A CUDA kernel as a TensorRT plugin, in an engine that needs no Python to run."""

import tensorrt as trt
import torch

import cubin_launcher as cl

SOURCE = """
__global__ void sigmoid(const float* x, int n, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 1.0f / (1.0f + expf(-x[i]));
}
"""
kernel = cl.cuda_kernel(SOURCE, "sigmoid")


def sigmoid(x):
    y = torch.empty_like(x)
    kernel[(x.numel() + 255) // 256, 256](x, x.numel(), y)
    return y


cl.set_build_dir("build")
op = cl.to_torch(sigmoid, "demo::sigmoid", example=(cl.TensorSpec((8, 64), "float32"),))
plugin = cl.to_tensorrt(op)
print(plugin)

if torch.cuda.is_available():
    logger = trt.Logger()
    builder, runtime = trt.Builder(logger), trt.Runtime(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    layer = network.add_plugin(plugin(network.add_input("x", trt.float32, (-1, 64))))
    network.mark_output(layer.get_output(0))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("x", (1, 64), (8, 64), (4096, 64))
    config.add_optimization_profile(profile)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))

    x, y = torch.randn(100, 64, device="cuda"), torch.empty(100, 64, device="cuda")
    context = engine.create_execution_context()
    context.set_input_shape("x", x.shape)
    context.execute_v2([x.data_ptr(), y.data_ptr()])
    torch.testing.assert_close(y, torch.sigmoid(x))
    print("ran the engine, and it matches torch")
else:
    print("The launch needs an NVIDIA GPU, and torch sees none here.")
