//! libcuda, the driver. The runtime API ends up here too, even when linked statically.
//!
//! `_v2` and `_ptsz` names are separate functions. `cuMemAlloc` and its kin without a suffix take
//! 32-bit device pointers and are left out.

use hipleak_common::Size;

use super::Resource::{
    CudaArray, CudaDeviceMemory, CudaEvent, CudaGraph, CudaGraphExec, CudaHostMemory, CudaLibrary,
    CudaModule, CudaRegisteredMemory, CudaStream, CudaVirtualMemory,
};
use super::entry::{Bulk, EntryPoint, acquire, arg, out, release, retain};

/// What goes with its context. Graphs, libraries and virtual memory do not.
const CONTEXT: Bulk = Bulk {
    first: CudaEvent,
    last: CudaModule,
};

#[rustfmt::skip]
pub const ENTRY_POINTS: &[EntryPoint] = &[
    acquire("cuEventCreate", CudaEvent, out(1)),
    acquire("cuIpcOpenEventHandle", CudaEvent, out(1)),
    release("cuEventDestroy_v2", CudaEvent),
    release("cuEventDestroy", CudaEvent),

    acquire("cuStreamCreate", CudaStream, out(1)),
    acquire("cuStreamCreateWithPriority", CudaStream, out(1)),
    acquire("cuGreenCtxStreamCreate", CudaStream, out(1)),
    release("cuStreamDestroy_v2", CudaStream),
    release("cuStreamDestroy", CudaStream),

    acquire("cuMemAlloc_v2", CudaDeviceMemory, out(1)).size(2),
    acquire("cuMemAllocManaged", CudaDeviceMemory, out(1)).size(2),
    acquire("cuMemAllocAsync", CudaDeviceMemory, out(1)).size(2).ended_by("cuMemFreeAsync"),
    acquire("cuMemAllocFromPoolAsync", CudaDeviceMemory, out(1)).size(2).ended_by("cuMemFreeAsync"),
    acquire("cuMemAllocAsync_ptsz", CudaDeviceMemory, out(1)).size(2).ended_by("cuMemFreeAsync_ptsz"),
    acquire("cuMemAllocFromPoolAsync_ptsz", CudaDeviceMemory, out(1)).size(2).ended_by("cuMemFreeAsync_ptsz"),
    acquire("cuMemAllocPitch_v2", CudaDeviceMemory, out(1)).size_by(Size::Pitched, 2),
    release("cuMemFree_v2", CudaDeviceMemory),
    release("cuMemFreeAsync", CudaDeviceMemory),
    release("cuMemFreeAsync_ptsz", CudaDeviceMemory),

    acquire("cuMemAllocHost_v2", CudaHostMemory, out(1)).size(2),
    acquire("cuMemHostAlloc", CudaHostMemory, out(1)).size(2),
    release("cuMemFreeHost", CudaHostMemory),

    acquire("cuMemHostRegister_v2", CudaRegisteredMemory, arg(1)).size(2),
    acquire("cuMemHostRegister", CudaRegisteredMemory, arg(1)).size(2),
    release("cuMemHostUnregister", CudaRegisteredMemory),

    acquire("cuMemCreate", CudaVirtualMemory, out(1)).size(2),
    acquire("cuMemImportFromShareableHandle", CudaVirtualMemory, out(1)),
    retain("cuMemRetainAllocationHandle", CudaVirtualMemory, out(1)),
    release("cuMemRelease", CudaVirtualMemory),

    acquire("cuArrayCreate_v2", CudaArray, out(1)),
    acquire("cuArray3DCreate_v2", CudaArray, out(1)),
    acquire("cuMipmappedArrayCreate", CudaArray, out(1)).ended_by("cuMipmappedArrayDestroy"),
    release("cuArrayDestroy", CudaArray),
    release("cuMipmappedArrayDestroy", CudaArray),

    acquire("cuGraphCreate", CudaGraph, out(1)),
    acquire("cuGraphClone", CudaGraph, out(1)),
    acquire("cuStreamEndCapture", CudaGraph, out(2)),
    acquire("cuStreamEndCapture_ptsz", CudaGraph, out(2)),
    release("cuGraphDestroy", CudaGraph),

    acquire("cuGraphInstantiate", CudaGraphExec, out(1)),
    acquire("cuGraphInstantiate_v2", CudaGraphExec, out(1)),
    acquire("cuGraphInstantiateWithFlags", CudaGraphExec, out(1)),
    acquire("cuGraphInstantiateWithParams", CudaGraphExec, out(1)),
    acquire("cuGraphInstantiateWithParams_ptsz", CudaGraphExec, out(1)),
    release("cuGraphExecDestroy", CudaGraphExec),

    acquire("cuModuleLoad", CudaModule, out(1)),
    acquire("cuModuleLoadData", CudaModule, out(1)),
    acquire("cuModuleLoadDataEx", CudaModule, out(1)),
    acquire("cuModuleLoadFatBinary", CudaModule, out(1)),
    release("cuModuleUnload", CudaModule),

    acquire("cuLibraryLoadData", CudaLibrary, out(1)),
    acquire("cuLibraryLoadFromFile", CudaLibrary, out(1)),
    release("cuLibraryUnload", CudaLibrary),

    CONTEXT.open("cuDevicePrimaryCtxRetain").of_device(2),
    CONTEXT.close("cuDevicePrimaryCtxRelease_v2").of_device(1),
    CONTEXT.close("cuDevicePrimaryCtxRelease").of_device(1),
    CONTEXT.reset("cuDevicePrimaryCtxReset_v2"),
    CONTEXT.reset("cuDevicePrimaryCtxReset"),
    CONTEXT.reset("cuCtxDestroy_v2"),
    CONTEXT.reset("cuCtxDestroy"),
];
