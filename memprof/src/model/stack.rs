//! Call stacks, and whose code each frame is.

use serde::{Deserialize, Serialize};

use super::words::shortened;

/// Frames, stacks and range names are numbered within a recording. A fact defines each before its
/// use.
pub type FrameId = u32;
/// 0 is no stack.
pub type StackId = u32;
pub type RangeId = u32;

/// Stands for the stack of a block that is older than the trace.
pub const BEFORE_TRACING: StackId = StackId::MAX;
/// Stands for the stack of a free by Python's garbage collector. No other free has a stack.
pub const IN_COLLECTION: StackId = StackId::MAX - 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub function: Option<String>,
    /// The source file, as the job names it.
    pub file: Option<String>,
    pub line: Option<u32>,
    /// For a native frame, the executable or shared library.
    pub library: Option<String>,
    /// The text of the line.
    pub source: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    /// Innermost first: native frames, then Python's.
    pub frames: Vec<FrameId>,
    /// Outer frames are missing.
    pub is_cut: bool,
    /// The autograd engine is at work for the `backward()` call among these frames.
    pub in_backward: bool,
}

/// Whose code a frame is, ordered from the farthest from the user to the nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// A language's standard library, or the CUDA or HIP API.
    Runtime,
    Framework,
    /// Any other installed package, such as transformers.
    Package,
    User,
}

/// Who made a driver call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// A framework, for its pool.
    Pool,
    Library(String),
}

const FRAMEWORK_PACKAGES: [&str; 8] =
    ["torch", "functorch", "triton", "tensorflow", "keras", "jax", "jaxlib", "jax_plugins"];

const RUNTIME_LIBRARIES: [&str; 14] = [
    "libc",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "libpthread",
    "libgomp",
    "ld",
    "libffi",
    "_ctypes",
    "python3",
    "libpython3",
    "libcuda",
    "libcudart",
    "libamdhip64",
];

/// Each framework library's file name prefix, and the name to show for it.
const FRAMEWORK_LIBRARIES: [(&str, &str); 17] = [
    ("libnccl", "NCCL"),
    ("librccl", "RCCL"),
    ("libnvshmem", "NVSHMEM"),
    ("libcublas", "cuBLAS"),
    ("libcudnn", "cuDNN"),
    ("libcufft", "cuFFT"),
    ("libcusolver", "cuSOLVER"),
    ("libcusparse", "cuSPARSE"),
    ("libcurand", "cuRAND"),
    ("libnvinfer", "TensorRT"),
    ("librocblas", "rocBLAS"),
    ("libhipblas", "hipBLAS"),
    ("libMIOpen", "MIOpen"),
    ("libtorch", "PyTorch"),
    ("libc10", "PyTorch"),
    ("libtensorflow", "TensorFlow"),
    ("xla_", "JAX"),
];

impl Frame {
    pub fn is_python(&self) -> bool {
        self.library.is_none()
    }

    /// The frame as `train.py:12 in step`. A package's file is given from the package's name on.
    pub fn location(&self) -> String {
        let Some(path) = self.file.as_ref().or(self.library.as_ref()) else {
            return "(no stack)".into();
        };
        let path =
            path.rsplit_once("-packages/").or(path.rsplit_once('/')).map_or(&**path, |it| it.1);
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let function = self.function.as_deref().map(|name| format!(" in {}", shortened(name, 40)));
        format!("{path}{line}{}", function.unwrap_or_default())
    }

    pub fn origin(&self) -> Origin {
        let file = self.file.as_deref().unwrap_or_default();
        let Some(library) = &self.library else { return python_origin(file) };
        let is_under = |path: &str, dirs: &[&str]| dirs.iter().any(|dir| path.contains(dir));
        if self.is_in_runtime_library()
            || is_under(file, &["/usr/include/", "/include/c++/", "/rustc/"])
        {
            Origin::Runtime
        } else if self.framework_library().is_some() || is_generated(library) {
            Origin::Framework
        } else if package(library).is_some() {
            python_origin(library)
        } else if library.starts_with("/usr/lib")
            || library.starts_with("/lib")
            || is_under(file, &["/.cargo/registry/"])
        {
            Origin::Package
        } else {
            Origin::User
        }
    }

    fn library_name(&self) -> &str {
        self.library.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }

    fn is_in_runtime_library(&self) -> bool {
        self.library_name()
            .split(['.', '-'])
            .next()
            .is_some_and(|stem| RUNTIME_LIBRARIES.contains(&stem))
    }

    fn framework_library(&self) -> Option<&'static str> {
        FRAMEWORK_LIBRARIES
            .iter()
            .find(|(prefix, _)| self.library_name().starts_with(prefix))
            .map(|&(_, name)| name)
    }

    fn function_has(&self, part: &str) -> bool {
        self.function.as_deref().is_some_and(|function| function.contains(part))
    }
}

impl Owner {
    /// Returns `None` for a stack with no native frame.
    pub fn of(frames: &[&Frame]) -> Option<Self> {
        let native = || frames.iter().filter(|frame| !frame.is_python());
        native().next()?;
        let is_pool = |frame: &&Frame| {
            ["libc10_cuda", "libc10_hip"].iter().any(|name| frame.library_name().starts_with(name))
                || frame.function_has("BFCAllocator::")
                || frame.function_has("MallocAsyncAllocator::")
        };
        if native().any(is_pool) {
            return Some(Self::Pool);
        }
        let name = match native().find(|frame| !frame.is_in_runtime_library()) {
            // Some builds of PyTorch have NCCL inside.
            Some(frame)
                if frame
                    .function
                    .as_deref()
                    .is_some_and(|function| function.starts_with("nccl")) =>
            {
                "NCCL"
            }
            Some(frame) => frame.framework_library().unwrap_or(frame.library_name()),
            None if frames.iter().any(|frame| frame.is_python()) => "Python",
            None => return None,
        };
        Some(Self::Library(name.to_owned()))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Pool => "pool",
            Self::Library(name) => name,
        }
    }
}

/// The installed package that a path lies in.
fn package(path: &str) -> Option<&str> {
    let start = ["site-packages/", "dist-packages/"]
        .iter()
        .filter_map(|dir| Some(path.rfind(dir)? + dir.len()))
        .max()?;
    path[start..].split('/').next()
}

fn python_origin(file: &str) -> Origin {
    let is_version_dir =
        |(dir, next): (&str, &str)| matches!(dir, "lib" | "lib64") && next.starts_with("python3");
    match package(file) {
        Some(package) if FRAMEWORK_PACKAGES.contains(&package) => Origin::Framework,
        Some(_) => Origin::Package,
        None if file.starts_with("<frozen ")
            || file.get(1..3) == Some(":/") && file.contains("/Lib/")
            || file.split('/').zip(file.split('/').skip(1)).any(is_version_dir) =>
        {
            Origin::Runtime
        }
        None if is_generated(file) => Origin::Framework,
        None => Origin::User,
    }
}

/// Whether torch.fx or torch.compile wrote this file. Inductor's cache can be anywhere, but it names
/// each file by a hash: `c`, and 51 digits of base 32.
fn is_generated(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    let hash = name.split('.').next().and_then(|stem| stem.strip_prefix('c'));
    let is_digit = |byte| matches!(byte, b'a'..=b'z' | b'2'..=b'7');
    path.starts_with("<eval_with_key>")
        || path.contains("/torchinductor_")
        || path.contains("/torch_compile_cache/")
        || name.starts_with("fx_generated_")
        || hash.is_some_and(|hash| hash.len() == 51 && hash.bytes().all(is_digit))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn python(file: &str) -> Frame {
        Frame { file: Some(file.into()), ..Frame::default() }
    }

    fn native(library: &str, function: &str) -> Frame {
        Frame { library: Some(library.into()), function: Some(function.into()), ..Frame::default() }
    }

    #[test]
    fn a_path_tells_whose_code_it_is() {
        for (frame, origin) in [
            (python("/usr/lib/python3.11/threading.py"), Origin::Runtime),
            (python("<frozen runpy>"), Origin::Runtime),
            (python("C:/Python312/Lib/threading.py"), Origin::Runtime),
            (
                python("/v/lib/python3.11/site-packages/torch/nn/modules/linear.py"),
                Origin::Framework,
            ),
            (python("/usr/lib/python3/dist-packages/torchvision/ops.py"), Origin::Package),
            (python("/home/a/python3-notes/torch/train.py"), Origin::User),
            (python("<string>"), Origin::User),
            (python(&format!("/cache/x7/c{}.py", "x7a".repeat(17))), Origin::Framework),
            (native(&format!("/cache/x7/c{}.main.so", "x7a".repeat(17)), ""), Origin::Framework),
            (python(&format!("/cache/x7/c{}.py", "x_a".repeat(17))), Origin::User),
            (native("/lib/x86_64-linux-gnu/libc.so.6", "start_thread"), Origin::Runtime),
            (native("/opt/cuda/libcublasLt.so.13", ""), Origin::Framework),
            (native("/v/site-packages/vllm/_C.so", "run"), Origin::Package),
            (native("/srv/solver", "main"), Origin::User),
        ] {
            assert_eq!(frame.origin(), origin, "{frame:?}");
        }
    }

    #[test]
    fn the_owner_is_the_apis_caller_unless_a_pool_is_behind_it() {
        let (api, nccl) =
            (native("/l/libcuda.so.1", "cuMemCreate"), native("/l/libnccl.so.2", "f"));
        let owner = |frames: &[&Frame]| Owner::of(frames).map(|owner| owner.name().to_owned());
        assert_eq!(owner(&[&api, &nccl, &native("/l/libtorch_cuda.so", "g")]).unwrap(), "NCCL");
        assert_eq!(owner(&[&api, &nccl, &native("/l/libc10_cuda.so", "g")]).unwrap(), "pool");
        assert_eq!(owner(&[&api, &native("/l/libmine.so", "g")]).unwrap(), "libmine.so");
        assert_eq!(owner(&[&python("a.py")]), None);
    }
}
