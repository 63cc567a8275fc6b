"""Computing values: onnxruntime sessions, exact numpy kernels and generated inputs."""
