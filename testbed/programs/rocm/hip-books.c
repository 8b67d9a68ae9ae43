/* Calls every HIP entry point of the catalog that the null GPU can serve, and keeps books. */
// cc: -Wno-deprecated-declarations
#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include <hip/hip_runtime_api.h>

#include "../books.h"
#include "code-object.h"

/* Newer than the headers, and null where the release lacks them. */
#define WEAK __attribute__((weak)) hipError_t
WEAK hipStreamEndCapture_spt(hipStream_t, hipGraph_t *);
WEAK hipStreamBeginCaptureToGraph(hipStream_t, hipGraph_t, void *, void *, size_t, hipStreamCaptureMode);
WEAK hipGraphInstantiateWithParams(hipGraphExec_t *, hipGraph_t, void *);
WEAK hipModuleLoadFatBinary(hipModule_t *, const void *);
WEAK hipLibraryLoadData(void **, const void *, void *, void *, unsigned, void *, void *, unsigned);
WEAK hipLibraryLoadFromFile(void **, const char *, void *, void *, unsigned, void *, void *, unsigned);
WEAK hipLibraryUnload(void *);
WEAK hipCreateSurfaceObject(void **, const hipResourceDesc *);
WEAK hipDestroySurfaceObject(void *);

#define DEVICE "hip_device_memory"
#define HOST "hip_host_memory"

static hipStream_t stream;

/* The objects of the topic at hand. */
static struct object { void *handle; const char *resource; long bytes; } objects[32], *next = objects;
#define OUT ((void *)&next->handle)

static void keep(const char *resource, long bytes)
{
    next->resource = resource;
    next++->bytes = bytes;
    made(resource, bytes);
}

static void *newest(void)
{
    next--;
    ended(next->resource, next->bytes);
    return next->handle;
}

#define MAKE(resource, bytes, ...) do { DO(__VA_ARGS__); keep(resource, bytes); } while (0)
#define MAY_MAKE(resource, bytes, ...) do { if (TRY(__VA_ARGS__)) keep(resource, bytes); } while (0)
#define END_ALL(name) while (next > objects) DO(name, newest())

static void events_and_streams(void)
{
    hipIpcEventHandle_t shared;
    MAKE("hip_event", 0, hipEventCreate, OUT);
    MAKE("hip_event", 0, hipEventCreateWithFlags, OUT, hipEventDisableTiming | hipEventInterprocess);
    DO(hipIpcGetEventHandle, &shared, next[-1].handle);
    MAY_MAKE("hip_event", 0, hipIpcOpenEventHandle, OUT, shared);
    audit("events");
    END_ALL(hipEventDestroy);

    const uint32_t mask = 0xf;
    MAKE("hip_stream", 0, hipStreamCreateWithFlags, OUT, hipStreamNonBlocking);
    MAKE("hip_stream", 0, hipStreamCreateWithPriority, OUT, 0, 0);
    MAKE("hip_stream", 0, hipExtStreamCreateWithCUMask, OUT, 1, &mask);
    audit("streams");
    END_ALL(hipStreamDestroy);
}

static void memory(void)
{
    size_t pitch;
    hipPitchedPtr volume;
    MAKE(DEVICE, 1001, hipMalloc, OUT, 1001);
    MAKE(DEVICE, 5L << 30, hipMalloc, OUT, 5L << 30);
    MAKE(DEVICE, 2003, hipExtMallocWithFlags, OUT, 2003, hipDeviceMallocDefault);
    MAKE(DEVICE, 4007, hipMallocManaged, OUT, 4007, hipMemAttachGlobal);
    MAKE(DEVICE, pitch * 7, hipMallocPitch, OUT, &pitch, 100, 7);
    MAKE(DEVICE, pitch * 11, hipMemAllocPitch, OUT, &pitch, 300, 11, 4);
    DO(hipMalloc3D, &volume, (hipExtent){ 100, 13, 17 });
    REQUIRE(volume.pitch > 100);
    next->handle = volume.ptr;
    keep(DEVICE, volume.pitch * 13 * 17);
    audit("device memory");
    END_ALL(hipFree);

    MAKE(HOST, 1009, hipHostMalloc, OUT, 1009, 0);
    MAKE(HOST, 2011, hipHostAlloc, OUT, 2011, 0);
    MAKE(HOST, 4013, hipMallocHost, OUT, 4013);
    MAKE(HOST, 8017, hipMemAllocHost, OUT, 8017);
    audit("host memory");
    DO(hipFreeHost, newest());
    END_ALL(hipHostFree);

    MAKE(HOST, 1019, hipHostMalloc, OUT, 1019, 0);
    MAKE(DEVICE, 2027, hipMalloc, OUT, 2027);
    MAKE(DEVICE, 4049, hipMalloc, OUT, 4049);
    DO(hipHostFree, newest());
    DO(hipFreeHost, newest());
    DO(hipFree, newest());
    audit("any free ends any kind");

    MAKE(DEVICE, 1021, hipMalloc, OUT, 1021);
    REQUIRE(hipFree(&pitch) != hipSuccess && hipHostUnregister(&pitch) != hipSuccess);
    audit("a free that fails");
    END_ALL(hipFree);
}

static void ordered_memory(void)
{
    hipMemPool_t pool;
    MAY_MAKE(DEVICE, 1031, hipMallocAsync, OUT, 1031, stream);
    MAY_MAKE(DEVICE, 2039, hipMallocAsync, OUT, 2039, stream);
    if (TRY(hipDeviceGetDefaultMemPool, &pool, 0))
        MAY_MAKE(DEVICE, 4051, hipMallocFromPoolAsync, OUT, 4051, pool, stream);
    audit("stream-ordered memory");
    while (next > objects + 1)
        DO(hipFreeAsync, newest(), stream);
    END_ALL(hipFree);

    const hipMemPoolProps on_device = { .allocType = hipMemAllocationTypePinned, .location.type = hipMemLocationTypeDevice };
    MAY_MAKE("hip_memory_pool", 0, hipMemPoolCreate, OUT, &on_device);
    audit("pools");
    END_ALL(hipMemPoolDestroy);
}

static void registered_memory(void)
{
    next->handle = aligned_alloc(4096, 3 * 4096);
    MAKE("hip_registered_memory", 3 * 4096, hipHostRegister, next->handle, 3 * 4096, 0);
    audit("registered memory");
    END_ALL(hipHostUnregister);
}

static void virtual_memory(void)
{
    /* Later releases reordered the fields. */
    const hipMemAllocationProp old = { .type = hipMemAllocationTypePinned, .location.type = hipMemLocationTypeDevice };
    const int new[8] = { hipMemAllocationTypePinned, hipMemHandleTypeNone, hipMemLocationTypeDevice };
    const long size = 2 << 20;
    MAY_MAKE("hip_virtual_memory", size, hipMemCreate, OUT, size, (const void *)new, 0);
    if (next == objects)
        MAY_MAKE("hip_virtual_memory", size, hipMemCreate, OUT, size, &old, 0);
    audit("virtual memory");
    END_ALL(hipMemRelease);
}

static void arrays(void)
{
    const hipChannelFormatDesc pixel = { .x = 16, .y = 16, .f = hipChannelFormatKindUnsigned };
    const HIP_ARRAY_DESCRIPTOR flat = { 16, 7, HIP_AD_FORMAT_FLOAT, 4 };
    HIP_ARRAY3D_DESCRIPTOR deep = { 16, 5, 3, HIP_AD_FORMAT_UNSIGNED_INT8, 2, 0 };
    const hipExtent extent = { 16, 11, 13 };
    MAY_MAKE("hip_array", 4 * 16 * 9, hipMallocArray, OUT, &pixel, 16, 9, 0);
    MAY_MAKE("hip_array", 4 * 16 * 11 * 13, hipMalloc3DArray, OUT, &pixel, extent, 0);
    audit("arrays");
    END_ALL(hipFreeArray);
    MAY_MAKE("hip_array", 16 * 16 * 7, hipArrayCreate, OUT, &flat);
    MAY_MAKE("hip_array", 2 * 16 * 5 * 3, hipArray3DCreate, OUT, &deep);
    audit("arrays by descriptor");
    END_ALL(hipArrayDestroy);
    MAY_MAKE("hip_array", 4 * 16 * 11 * 13, hipMallocMipmappedArray, OUT, &pixel, extent, 1, 0);
    END_ALL(hipFreeMipmappedArray);
    MAY_MAKE("hip_array", 2 * 16 * 5 * 3, hipMipmappedArrayCreate, OUT, &deep, 1);
    END_ALL(hipMipmappedArrayDestroy);
}

static void textures_and_surfaces(void)
{
    const hipChannelFormatDesc pixel = { .x = 32, .f = hipChannelFormatKindFloat };
    const hipTextureDesc plain = { 0 };
    const HIP_TEXTURE_DESC plain_too = { 0 };
    MAKE("hip_array", 4 * 16 * 16, hipMallocArray, OUT, &pixel, 16, 16, 0);
    const hipResourceDesc source = { .resType = hipResourceTypeArray, .res.array.array = objects->handle };
    const HIP_RESOURCE_DESC source_too = { .resType = HIP_RESOURCE_TYPE_ARRAY, .res.array.hArray = objects->handle };
    MAKE("hip_texture", 0, hipCreateTextureObject, OUT, &source, &plain, NULL);
    MAKE("hip_texture", 0, hipTexObjectCreate, OUT, &source_too, &plain_too, NULL);
    if (hipCreateSurfaceObject)
        MAKE("hip_surface", 0, hipCreateSurfaceObject, OUT, &source);
    audit("textures and surfaces");
    if (hipCreateSurfaceObject)
        DO(hipDestroySurfaceObject, newest());
    DO(hipTexObjectDestroy, newest());
    DO(hipDestroyTextureObject, newest());
    END_ALL(hipFreeArray);
}

static void graphs(void)
{
    hipGraphNode_t node;
    long parameters[8] = { 0 };
    MAKE("hip_graph", 0, hipGraphCreate, OUT, 0);
    hipGraph_t graph = objects->handle;
    DO(hipGraphAddEmptyNode, &node, graph, NULL, 0);
    MAKE("hip_graph", 0, hipGraphClone, OUT, graph);
    DO(hipStreamBeginCapture, stream, hipStreamCaptureModeGlobal);
    MAKE("hip_graph", 0, hipStreamEndCapture, stream, OUT);
    if (hipStreamEndCapture_spt) {
        DO(hipStreamBeginCapture, stream, hipStreamCaptureModeGlobal);
        MAKE("hip_graph", 0, hipStreamEndCapture_spt, stream, OUT);
    }
    if (hipStreamBeginCaptureToGraph) {
        /* The capture ends with the graph that it was given, which is then still one graph. */
        MAKE("hip_graph", 0, hipGraphCreate, OUT, 0);
        hipGraph_t given = newest();
        DO(hipStreamBeginCaptureToGraph, stream, given, NULL, NULL, 0, hipStreamCaptureModeGlobal);
        MAKE("hip_graph", 0, hipStreamEndCapture, stream, OUT);
        REQUIRE(next[-1].handle == given);
    }

    struct object *first_exec = next;
    MAKE("hip_graph_exec", 0, hipGraphInstantiate, OUT, graph, NULL, NULL, 0);
    MAKE("hip_graph_exec", 0, hipGraphInstantiateWithFlags, OUT, graph, 0);
    if (hipGraphInstantiateWithParams)
        MAKE("hip_graph_exec", 0, hipGraphInstantiateWithParams, OUT, graph, parameters);
    audit("graphs");
    while (next > first_exec)
        DO(hipGraphExecDestroy, newest());
    END_ALL(hipGraphDestroy);
}

static void modules(void)
{
    char path[32];
    int file = memfd_create("code-object", 0);
    REQUIRE(write(file, &code_object, sizeof code_object) == sizeof code_object);
    sprintf(path, "/proc/self/fd/%d", file);
    MAKE("hip_module", 0, hipModuleLoad, OUT, path);
    MAKE("hip_module", 0, hipModuleLoadData, OUT, &code_object);
    MAKE("hip_module", 0, hipModuleLoadDataEx, OUT, &code_object, 0, NULL, NULL);
    if (hipModuleLoadFatBinary)
        MAKE("hip_module", 0, hipModuleLoadFatBinary, OUT, &code_object);
    audit("modules");
    END_ALL(hipModuleUnload);
    if (hipLibraryLoadData) {
        MAKE("hip_library", 0, hipLibraryLoadData, OUT, &code_object, NULL, NULL, 0, NULL, NULL, 0);
        MAKE("hip_library", 0, hipLibraryLoadFromFile, OUT, path, NULL, NULL, 0, NULL, NULL, 0);
        audit("libraries");
        END_ALL(hipLibraryUnload);
    }
}

static void reset(void)
{
    MAKE("hip_event", 0, hipEventCreate, OUT);
    for (int round = 0; round < 3; round++) {
        MAKE("hip_stream", 0, hipStreamCreate, OUT);
        MAKE(DEVICE, 1033, hipMalloc, OUT, 1033);
        MAKE(HOST, 2053, hipHostMalloc, OUT, 2053, 0);
        REQUIRE(called("hipDeviceReset", hipDeviceReset() == hipSuccess));
        ended_in_bulk("hip_stream");
        ended_in_bulk(DEVICE);
        ended_in_bulk(HOST);
    }
    audit("resets leave only the event");
    MAKE(DEVICE, 4057, hipMalloc, OUT, 4057);
    audit("counting goes on after a reset");
    DO(hipFree, newest());
    audit("and so does releasing");
}

int main(void)
{
    setenv("NULLGPU_KFD_MINOR", "15", 1);
    /* HIP 7 would put its pools in virtual memory, which the null GPU cannot map. */
    setenv("DEBUG_HIP_MEM_POOL_VMHEAP", "0", 1);
    DO(hipStreamCreate, &stream);
    made("hip_stream", 0);
    events_and_streams();
    memory();
    ordered_memory();
    registered_memory();
    virtual_memory();
    arrays();
    textures_and_surfaces();
    graphs();
    modules();
    audit("releases");
    reset();
    puts("done");
    fflush(stdout);
    _exit(0);
}
