"""Our own GPU kernels. Only the modules named `*_source` need Triton to be imported."""
