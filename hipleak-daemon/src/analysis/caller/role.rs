//! Whose code a frame is. The tables are here.

use crate::catalog::Runtime;
use crate::model::Frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The program's own code.
    Program,
    /// Something that a Python program has installed, or is: vLLM, a library behind ctypes.
    Package,
    /// What programs use a GPU through. Its entry point is named, and its insides are not.
    Framework,
    /// A GPU runtime, with its drivers and wrappers.
    Runtime,
    /// The Python interpreter's own machine code.
    Interpreter,
    /// Language runtimes, allocators, FFI and generated code.
    Plumbing,
}

/// Native modules, by how their names begin. A whole name ends in its dot.
#[rustfmt::skip]
const MODULES: &[(Role, &[&str])] = &[
    (Role::Runtime, &[
        "libcudart", "libnvidia-", "libamdocl", "libamd_comgr", "libhsakmt", "libdrm", "libpocl",
        "librocprofiler", "libroctracer", "libcupti", "libigdrcl", "libRusticlOpenCL",
    ]),
    (Role::Interpreter, &["libpython", "python3", "python."]),
    (Role::Plumbing, &[
        "[", "libc.", "libc-", "libm.", "libpthread", "libdl.", "ld-linux", "ld-musl", "libgcc_s",
        "libstdc++", "libc++", "libgomp", "libomp", "libiomp", "libtbb", "libjemalloc",
        "libtcmalloc", "libmimalloc", "libffi", "_ctypes.", "_cffi_backend.", "_asyncio.", "libc10",
        "mmap.",
    ]),
    (Role::Framework, &[
        "libtorch", "libtriton", "libtensorflow", "libonnxruntime", "libjax", "xla_", "pjrt_",
        "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse", "libnccl",
        "libnvinfer", "libnvrtc", "libnvJitLink", "librmm", "libMIOpen", "librccl", "librocblas",
        "librocfft", "librocrand", "librocsolver", "librocsparse", "libhipblas", "libhipfft",
        "libhiprand", "libhiprtc", "libhipsolver", "libhipsparse", "libclFFT", "libclblast",
    ]),
];

/// Functions that are linked into any module, by how their names begin.
#[rustfmt::skip]
const FUNCTIONS: &[(Role, &[&str])] = &[
    (Role::Runtime, &["libcudart_static", "__cudart", "cudart::"]),
    (Role::Interpreter, &["_Py", "PyEval_", "PyObject_"]),
    (Role::Plumbing, &[
        "std::", "core::", "alloc::", "__gnu_cxx::", "__libc_", "operator new", "_rjem_", "je_",
        "pybind11::", "nanobind::", "__pyx_", "__Pyx_", "c10::", "absl::",
    ]),
    (Role::Framework, &["at::", "torch::", "xla::", "thrust::", "cub::", "cl::", "cudarc::"]),
];

/// The C library's functions, which a program may link in, and a library such as UCX may wrap.
#[rustfmt::skip]
const LIBC: &[&str] = &[
    "_start", "mmap", "mmap64", "malloc", "calloc", "realloc", "posix_memalign", "aligned_alloc",
    "memcpy", "memmove", "memset",
];

/// Folders of source that is compiled into the programs that use it.
const HEADERS: &[&str] = &[
    "/usr/include/",
    "/include/c++/",
    "/include/hip/",
    "/include/cuda",
    "/rustc/",
];

/// Python packages. Where one is not installed in the usual place, these folders in it tell it
/// from a project of the same name.
const FRAMEWORKS: &[(&str, &[&str])] = &[
    ("torch", &["_", "nn/", "cuda/", "autograd/", "utils/_"]),
    ("triton", &["runtime/", "compiler/", "backends/"]),
    ("jax", &["_src/"]),
    ("jaxlib", &[]),
    ("cupy", &["_", "cuda/"]),
    ("cupyx", &[]),
    ("numpy", &["_core/", "core/"]),
    ("numba", &["cuda/"]),
    ("numba_cuda", &[]),
    ("cuda", &[]),
    ("pycuda", &[]),
    ("pyopencl", &["__init__.py"]),
    ("pytools", &[]),
    ("cffi", &[]),
    ("tensorflow", &["python/"]),
    ("keras", &["src/"]),
    ("onnxruntime", &["capi/"]),
];

/// Parts of the names of modules and functions that keep freed memory for later.
const CACHING_ALLOCATORS: &[&str] = &[
    "libc10_cuda",
    "libc10_hip",
    "CachingAllocator",
    "CachingHostAllocator",
    "BFCAllocator",
    "BFCArena",
    "memory.cpython",
    "memory_pool",
    "pool_memory_resource",
    "ggml_cuda_pool",
];

/// The role of each frame of a stack.
pub fn roles(frames: &[Frame]) -> Vec<Role> {
    let first_python = frames.iter().position(is_python).unwrap_or(frames.len());
    let (native, python) = frames.split_at(first_python);
    let mut outer: Vec<_> = python.iter().map(of_python).collect();
    // `<string>` is the program under `python -c`, and generated code where a file calls it.
    let mut called_by_a_file = false;
    for (frame, role) in python.iter().zip(&mut outer).rev() {
        if frame.file.as_deref() != Some("<string>") {
            called_by_a_file |= *role != Role::Plumbing;
        } else if called_by_a_file {
            *role = Role::Plumbing;
        }
    }

    let mut roles: Vec<_> = native.iter().map(of_native).collect();
    if !python.is_empty() {
        let interpreter = roles.iter().position(|&role| role == Role::Interpreter);
        let (called, interpreting) = roles.split_at_mut(interpreter.unwrap_or(native.len()));
        interpreting.fill(Role::Interpreter);
        let innermost = outer.iter().find(|&&role| role != Role::Plumbing);
        for role in called.iter_mut().filter(|role| **role == Role::Program) {
            *role = match innermost {
                Some(Role::Framework) => Role::Framework,
                _ => Role::Package,
            };
        }
    }
    roles.extend(outer);
    roles
}

pub fn is_python(frame: &Frame) -> bool {
    frame.module == Frame::PYTHON
}

/// Whether nothing in a native module is ever named as a caller.
pub fn is_plumbing(module: &str) -> bool {
    matches!(
        find(MODULES, module),
        Some(Role::Interpreter | Role::Plumbing)
    ) || module == "python"
}

pub fn is_caching_allocator(frame: &Frame) -> bool {
    let mut names = frame.function.iter().chain([&frame.module]);
    !is_python(frame) && names.any(|name| CACHING_ALLOCATORS.iter().any(|part| name.contains(part)))
}

/// A Python file's path from its top package on, if it is installed or a framework's.
pub fn in_package(file: &str) -> Option<&str> {
    let installed = ["/site-packages/", "/dist-packages/"];
    let installed = installed.iter().find_map(|folder| file.rsplit_once(folder));
    let elsewhere = || {
        let mut tails = file.match_indices('/').map(|(at, _)| &file[at + 1..]);
        tails.find(|tail| {
            let (package, rest) = tail.split_once('/').unwrap_or_default();
            (FRAMEWORKS.iter()).any(|&(name, inside)| name == package && begins(rest, inside))
        })
    };
    installed.map(|(_, path)| path).or_else(elsewhere)
}

fn of_native(frame: &Frame) -> Role {
    let function = frame.function.as_deref().unwrap_or_default();
    // The CUDA runtime is often linked statically.
    let is_cuda =
        (function.strip_prefix("cuda")).is_some_and(|rest| rest.starts_with(char::is_uppercase));
    if is_cuda || Runtime::of_library(&frame.module).is_some() {
        return Role::Runtime;
    }
    // Rust spells a trait's method `<Type as Trait>::method`.
    let by_function = find(FUNCTIONS, function.trim_start_matches('<'));
    let is_extension = [".cpython-", ".abi3."]
        .iter()
        .any(|tag| frame.module.contains(tag));
    let is_in_header = (frame.file.as_ref())
        .is_some_and(|file| HEADERS.iter().any(|folder| file.contains(folder)));
    match find(MODULES, &frame.module) {
        Some(Role::Framework) => by_function.unwrap_or(Role::Framework),
        Some(role) => role,
        None if LIBC.contains(&function) || is_in_header => by_function.unwrap_or(Role::Plumbing),
        None if frame.module == "python" => Role::Interpreter,
        None if is_extension => by_function.unwrap_or(Role::Framework),
        None => by_function.unwrap_or(Role::Program),
    }
}

fn find(table: &[(Role, &[&str])], name: &str) -> Option<Role> {
    let row = table.iter().find(|(_, starts)| begins(name, starts));
    row.map(|&(role, _)| role)
}

fn of_python(frame: &Frame) -> Role {
    let Some(file) = frame.file.as_deref() else {
        return Role::Plumbing;
    };
    if let Some(path) = in_package(file) {
        let package = path.split('/').next();
        let is_framework = FRAMEWORKS.iter().any(|&(name, _)| Some(name) == package);
        return if is_framework {
            Role::Framework
        } else {
            Role::Package
        };
    }
    let is_typed_in = begins(
        file,
        &["<string>", "<stdin>", "<python-input", "<ipython-input"],
    );
    let is_standard = ["/lib/python3.", "/lib64/python3."]
        .iter()
        .any(|folder| file.contains(folder));
    if is_standard || is_compiled(file) || (file.starts_with('<') && !is_typed_in) {
        Role::Plumbing
    } else {
        Role::Program
    }
}

/// Whether `torch.compile` wrote this file. It names them by a hash, in a folder that can be moved.
fn is_compiled(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or(file);
    let hash = name.bytes().take_while(u8::is_ascii_alphanumeric).count();
    hash >= 50
        || ["/torchinductor_", "/torch_compile_cache/"]
            .iter()
            .any(|folder| file.contains(folder))
}

fn begins(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
}
