//! libcuda, the driver. The runtime API ends up here too, even when linked statically.
//!
//! `_v2` and `_ptsz` names are separate functions. `cuMemAlloc` and its kin without a suffix take
//! 32-bit device pointers and are left out.

use hipleak_common::Size;

use super::Resource::{
    CudaArray, CudaDeviceMemory, CudaEvent, CudaGraph, CudaGraphExec, CudaHostMemory,
    CudaIpcMemory, CudaLibrary, CudaMappedMemory, CudaMemoryPool, CudaModule, CudaRegisteredMemory,
    CudaStream, CudaSurface, CudaTexture, CudaVirtualMemory,
};
use super::entry::{Bulk, EntryPoint, acquire, arg, lend, moved_graph, out, release, retain};

/// What goes with its context. Graphs, libraries, pools and virtual memory do not.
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
    acquire("cuMemAllocAsync", CudaDeviceMemory, out(1)).size(2).lasting().ended_by("cuMemFreeAsync"),
    acquire("cuMemAllocFromPoolAsync", CudaDeviceMemory, out(1)).size(2).lasting().ended_by("cuMemFreeAsync"),
    acquire("cuMemAllocAsync_ptsz", CudaDeviceMemory, out(1)).size(2).lasting().ended_by("cuMemFreeAsync_ptsz"),
    acquire("cuMemAllocFromPoolAsync_ptsz", CudaDeviceMemory, out(1)).size(2).lasting().ended_by("cuMemFreeAsync_ptsz"),
    acquire("cuMemAllocPitch_v2", CudaDeviceMemory, out(1)).size_by(Size::Pitched, 2),
    acquire("cuMemPoolImportPointer", CudaDeviceMemory, out(1)).lasting(),
    acquire("cuExternalMemoryGetMappedBuffer", CudaDeviceMemory, out(1)),
    release("cuMemFree_v2", CudaDeviceMemory),
    release("cuMemFreeAsync", CudaDeviceMemory),
    release("cuMemFreeAsync_ptsz", CudaDeviceMemory),

    acquire("cuMemAllocHost_v2", CudaHostMemory, out(1)).size(2),
    acquire("cuMemHostAlloc", CudaHostMemory, out(1)).size(2),
    release("cuMemFreeHost", CudaHostMemory),

    acquire("cuMemHostRegister_v2", CudaRegisteredMemory, arg(1)).size(2),
    acquire("cuMemHostRegister", CudaRegisteredMemory, arg(1)).size(2),
    release("cuMemHostUnregister", CudaRegisteredMemory),

    acquire("cuIpcOpenMemHandle_v2", CudaIpcMemory, out(1)),
    acquire("cuIpcOpenMemHandle", CudaIpcMemory, out(1)),
    release("cuIpcCloseMemHandle", CudaIpcMemory),

    acquire("cuMemPoolCreate", CudaMemoryPool, out(1)),
    acquire("cuMemPoolImportFromShareableHandle", CudaMemoryPool, out(1)),
    release("cuMemPoolDestroy", CudaMemoryPool),

    acquire("cuMemCreate", CudaVirtualMemory, out(1)).size(2),
    acquire("cuMemImportFromShareableHandle", CudaVirtualMemory, out(1)),
    acquire("cuMulticastCreate", CudaVirtualMemory, out(1)),
    retain("cuMemRetainAllocationHandle", CudaVirtualMemory, out(1)),
    release("cuMemRelease", CudaVirtualMemory),

    // Memory lives while it is mapped, also after its handle is released.
    acquire("cuMemMap", CudaMappedMemory, arg(1)).size(2),
    release("cuMemUnmap", CudaMappedMemory).size(2),

    acquire("cuArrayCreate_v2", CudaArray, out(1)).size_by(Size::Array2D, 2),
    acquire("cuArray3DCreate_v2", CudaArray, out(1)).size_by(Size::Array3D, 2),
    acquire("cuMipmappedArrayCreate", CudaArray, out(1)).size_by(Size::Array3D, 2).ended_by("cuMipmappedArrayDestroy"),
    acquire("cuExternalMemoryGetMappedMipmappedArray", CudaArray, out(1)).ended_by("cuMipmappedArrayDestroy"),
    release("cuArrayDestroy", CudaArray),
    release("cuMipmappedArrayDestroy", CudaArray),

    acquire("cuTexObjectCreate", CudaTexture, out(1)),
    release("cuTexObjectDestroy", CudaTexture),

    acquire("cuSurfObjectCreate", CudaSurface, out(1)),
    release("cuSurfObjectDestroy", CudaSurface),

    acquire("cuGraphCreate", CudaGraph, out(1)),
    acquire("cuGraphClone", CudaGraph, out(1)),
    acquire("cuStreamEndCapture", CudaGraph, out(2)),
    acquire("cuStreamEndCapture_ptsz", CudaGraph, out(2)),
    // The body of a conditional node is captured into, and belongs to that node.
    lend("cuStreamBeginCaptureToGraph", CudaGraph, arg(2)),
    lend("cuStreamBeginCaptureToGraph_ptsz", CudaGraph, arg(2)),
    release("cuGraphDestroy", CudaGraph),
    release("cuGraphAddNode", CudaGraph).of(moved_graph(5)),
    release("cuGraphAddNode_v2", CudaGraph).of(moved_graph(6)),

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
