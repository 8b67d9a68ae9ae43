/* A stand-in for libcuda that keeps no books: each call gives the status and the handle it is told to. */
// cc: -shared -fno-ipa-icf -Wl,-soname,libcuda.so.1

long next_status, next_handle;

static int make(long *out)
{
    *out = next_handle;
    return next_status;
}

#define MAKES(name) int name(long *out) { return make(out); }
#define TAKES(name) int name(void) { return next_status; }

MAKES(cuEventCreate) TAKES(cuEventDestroy_v2)
MAKES(cuStreamCreate) TAKES(cuStreamDestroy_v2)
MAKES(cuMemAlloc_v2) MAKES(cuMemAllocAsync) TAKES(cuMemFree_v2) TAKES(cuMemFreeAsync)
MAKES(cuMemHostAlloc) TAKES(cuMemFreeHost)
MAKES(cuMemCreate) MAKES(cuMemRetainAllocationHandle) TAKES(cuMemRelease)
TAKES(cuMemMap) TAKES(cuMemUnmap)
MAKES(cuArrayCreate_v2) MAKES(cuArray3DCreate_v2) TAKES(cuArrayDestroy)
MAKES(cuGraphCreate) TAKES(cuStreamBeginCaptureToGraph) TAKES(cuGraphAddNode) TAKES(cuGraphDestroy)
TAKES(cuDevicePrimaryCtxRetain) TAKES(cuDevicePrimaryCtxRelease_v2) TAKES(cuCtxDestroy_v2)

int cuStreamEndCapture(long stream, long *out)
{
    (void)stream;
    return make(out);
}
