//! libamdhip64.

use hipleak_common::Size;

use super::Resource::{
    HipArray, HipDeviceMemory, HipEvent, HipGraph, HipGraphExec, HipHostMemory, HipIpcMemory,
    HipLibrary, HipMappedMemory, HipMemoryPool, HipModule, HipRegisteredMemory, HipStream,
    HipSurface, HipTexture, HipVirtualMemory,
};
use super::entry::{Bulk, EntryPoint, acquire, arg, doubt, out, release};

/// A reset drops one device's streams, pools and allocations, and leaves the rest alone.
const DEVICE: Bulk = Bulk {
    first: HipStream,
    last: HipArray,
};

#[rustfmt::skip]
pub const ENTRY_POINTS: &[EntryPoint] = &[
    acquire("hipEventCreate", HipEvent, out(1)),
    acquire("hipEventCreateWithFlags", HipEvent, out(1)),
    acquire("hipIpcOpenEventHandle", HipEvent, out(1)),
    release("hipEventDestroy", HipEvent),

    acquire("hipStreamCreate", HipStream, out(1)),
    acquire("hipStreamCreateWithFlags", HipStream, out(1)),
    acquire("hipStreamCreateWithPriority", HipStream, out(1)),
    acquire("hipExtStreamCreateWithCUMask", HipStream, out(1)),
    acquire("hipExecutionCtxStreamCreate", HipStream, out(1)),
    release("hipStreamDestroy", HipStream),

    acquire("hipMalloc", HipDeviceMemory, out(1)).size(2),
    acquire("hipExtMallocWithFlags", HipDeviceMemory, out(1)).size(2),
    acquire("hipMallocManaged", HipDeviceMemory, out(1)).size(2),
    acquire("hipMallocAsync", HipDeviceMemory, out(1)).size(2).ended_by("hipFreeAsync"),
    acquire("hipMallocFromPoolAsync", HipDeviceMemory, out(1)).size(2).ended_by("hipFreeAsync"),
    acquire("hipMallocPitch", HipDeviceMemory, out(1)).size_by(Size::Pitched, 2),
    acquire("hipMemAllocPitch", HipDeviceMemory, out(1)).size_by(Size::Pitched, 2),
    // The extent is passed by value, so its three fields lie where arguments 7 to 9 would.
    acquire("hipMalloc3D", HipDeviceMemory, out(1)).size_by(Size::Extent, 8),
    acquire("hipMemPoolImportPointer", HipDeviceMemory, out(1)),
    release("hipFree", HipDeviceMemory),
    release("hipFreeAsync", HipDeviceMemory),

    acquire("hipHostMalloc", HipHostMemory, out(1)).size(2),
    acquire("hipHostAlloc", HipHostMemory, out(1)).size(2),
    acquire("hipMallocHost", HipHostMemory, out(1)).size(2),
    acquire("hipMemAllocHost", HipHostMemory, out(1)).size(2),
    release("hipHostFree", HipHostMemory),
    release("hipFreeHost", HipHostMemory),

    acquire("hipIpcOpenMemHandle", HipIpcMemory, out(1)),
    release("hipIpcCloseMemHandle", HipIpcMemory),

    acquire("hipMemPoolCreate", HipMemoryPool, out(1)),
    acquire("hipMemPoolImportFromShareableHandle", HipMemoryPool, out(1)),
    release("hipMemPoolDestroy", HipMemoryPool),

    acquire("hipHostRegister", HipRegisteredMemory, arg(1)).size(2),
    release("hipHostUnregister", HipRegisteredMemory),

    acquire("hipMemCreate", HipVirtualMemory, out(1)).size(2),
    acquire("hipMemImportFromShareableHandle", HipVirtualMemory, out(1)),
    // Only builds from 2026 on take a reference, and no symbol tells them apart.
    doubt("hipMemRetainAllocationHandle", HipVirtualMemory),
    release("hipMemRelease", HipVirtualMemory),

    acquire("hipMemMap", HipMappedMemory, arg(1)).size(2),
    release("hipMemUnmap", HipMappedMemory).size(2),

    acquire("hipMallocArray", HipArray, out(1)).size_by(Size::Channels2D, 2),
    acquire("hipMalloc3DArray", HipArray, out(1)).size_by(Size::Channels3D, 2),
    acquire("hipArrayCreate", HipArray, out(1)).size_by(Size::Array2D, 2),
    acquire("hipArray3DCreate", HipArray, out(1)).size_by(Size::Array3D, 2),
    acquire("hipMallocMipmappedArray", HipArray, out(1)).size_by(Size::Channels3D, 2).ended_by("hipFreeMipmappedArray"),
    acquire("hipMipmappedArrayCreate", HipArray, out(1)).size_by(Size::Array3D, 2).ended_by("hipMipmappedArrayDestroy"),
    release("hipFreeArray", HipArray),
    release("hipArrayDestroy", HipArray),
    release("hipFreeMipmappedArray", HipArray),
    release("hipMipmappedArrayDestroy", HipArray),

    acquire("hipCreateTextureObject", HipTexture, out(1)),
    acquire("hipTexObjectCreate", HipTexture, out(1)).ended_by("hipTexObjectDestroy"),
    release("hipDestroyTextureObject", HipTexture),
    release("hipTexObjectDestroy", HipTexture),

    acquire("hipCreateSurfaceObject", HipSurface, out(1)),
    release("hipDestroySurfaceObject", HipSurface),

    acquire("hipGraphCreate", HipGraph, out(1)),
    acquire("hipGraphClone", HipGraph, out(1)),
    acquire("hipStreamEndCapture", HipGraph, out(2)),
    acquire("hipStreamEndCapture_spt", HipGraph, out(2)),
    release("hipGraphDestroy", HipGraph),

    acquire("hipGraphInstantiate", HipGraphExec, out(1)),
    acquire("hipGraphInstantiateWithFlags", HipGraphExec, out(1)),
    acquire("hipGraphInstantiateWithParams", HipGraphExec, out(1)),
    release("hipGraphExecDestroy", HipGraphExec),

    acquire("hipModuleLoad", HipModule, out(1)),
    acquire("hipModuleLoadData", HipModule, out(1)),
    acquire("hipModuleLoadDataEx", HipModule, out(1)),
    acquire("hipModuleLoadFatBinary", HipModule, out(1)),
    release("hipModuleUnload", HipModule),

    acquire("hipLibraryLoadData", HipLibrary, out(1)),
    acquire("hipLibraryLoadFromFile", HipLibrary, out(1)),
    release("hipLibraryUnload", HipLibrary),

    DEVICE.reset("hipDeviceReset"),
];
