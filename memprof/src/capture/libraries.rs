//! Recognizes the libraries that memprof probes or reads.

use crate::model::Library::{self, *};

/// Files are told by name, not by symbol: TensorFlow and JAX define a `cudaMalloc` of their own.
pub fn library_at(path: &str) -> Option<Library> {
    let name = path.rsplit('/').next()?;
    // A wheel's private copy has a hash after the name, as in libcudart-9335f6a2.so.12.
    let stem = name.split(['.', '-']).next()?;
    let is_shared = name.contains(".so");
    Some(match stem {
        "libcuda" if is_shared => CudaDriver,
        "libcudart" if is_shared => CudaRuntime,
        "libamdhip64" if is_shared => Hip,
        "libc10" if is_shared => Torch,
        "libtensorflow_framework" | "xla_cuda_plugin" | "xla_rocm_plugin" if is_shared => Xla,
        "libtorch_cpu" if is_shared => TorchOperators,
        "libpython2" | "libpython3" if is_shared => Python,
        "python" | "python2" | "python3" if !is_shared => Python,
        "ld" if is_shared && name.starts_with("ld-") => Loader,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_told_by_name() {
        for (path, library) in [
            ("/usr/lib/libcuda.so.595.45.04", Some(CudaDriver)),
            ("/v/torch/lib/libcudart-9335f6a2.so.12", Some(CudaRuntime)),
            ("/v/torch/lib/libc10.so", Some(Torch)),
            ("/v/torch/lib/libc10_cuda.so", None),
            ("/v/libcudadebugger.so.1", None),
            ("/usr/bin/python3.11", Some(Python)),
            ("/opt/lib/libpython3.13t.so.1.0", Some(Python)),
            ("/v/python3.11/site.py", None),
            ("/lib/ld-linux-x86-64.so.2", Some(Loader)),
            ("/usr/bin/ld.bfd", None),
        ] {
            assert_eq!(library_at(path), library, "{path}");
        }
    }
}
