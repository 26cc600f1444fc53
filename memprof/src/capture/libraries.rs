//! Recognizes the libraries that memprof probes or reads.

use memprof_common::preload;

use crate::allocator::{ALLOCATORS, shared_library_stem};
use crate::model::Library::{self, *};

/// A file is recognized by its name, because TensorFlow and JAX define a `cudaMalloc` of their own.
pub fn library_at(path: &str) -> Option<Library> {
    let name = path.rsplit('/').next()?;
    let Some(stem) = shared_library_stem(path) else {
        let stem = name.split(['.', '-']).next()?;
        return matches!(stem, "python" | "python2" | "python3").then_some(Python);
    };
    Some(match stem {
        "libcuda" => CudaDriver,
        "libcudart" => CudaRuntime,
        "libamdhip64" => Hip,
        "libtorch_cpu" => TorchOperators,
        "libpython2" | "libpython3" => Python,
        _ => ALLOCATORS.iter().find(|it| it.hooked_libraries().contains(&stem))?.library(),
    })
}

/// Whether the file at `path` is memprof's preloaded library.
pub fn is_preloaded_library(path: &str) -> bool {
    shared_library_stem(path) == Some(preload::FILE_STEM)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_preloaded_library_holds_the_job_for_each_library_that_allocates() {
        let hooked = ALLOCATORS.iter().flat_map(|it| it.hooked_libraries());
        for stem in hooked.chain(&["libcuda", "libcudart", "libamdhip64", "libtorch_cpu"]) {
            assert!(preload::PROBED_LIBRARIES.contains(stem), "{stem}");
        }
        assert!(
            preload::PROBED_LIBRARIES.iter().all(|it| library_at(&format!("/{it}.so")).is_some())
        );
    }

    #[test]
    fn libraries_are_recognized_by_name() {
        for (path, library) in [
            ("/usr/lib/libcuda.so.595.45.04", Some(CudaDriver)),
            ("/v/torch/lib/libcudart-9335f6a2.so.12", Some(CudaRuntime)),
            ("/v/torch/lib/libc10.so", Some(Torch)),
            ("/v/torch/lib/libc10_cuda.so", Some(Torch)),
            ("/v/tensorflow/libtensorflow_framework.so.2", Some(Xla)),
            ("/v/libcudadebugger.so.1", None),
            ("/usr/bin/python3.11", Some(Python)),
            ("/opt/lib/libpython3.13t.so.1.0", Some(Python)),
            ("/v/python3.11/site.py", None),
            ("/usr/bin/ld.bfd", None),
        ] {
            assert_eq!(library_at(path), library, "{path}");
        }
    }
}
