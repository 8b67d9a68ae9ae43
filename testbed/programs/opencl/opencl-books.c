/* Calls every OpenCL entry point of the catalog that PoCL can serve, and keeps books. */
// cc: -Wno-deprecated-declarations
#include <CL/cl.h>

#include "../books.h"

#define EVENT "opencl_event"
#define MEMORY "opencl_memory"
#define KERNEL "opencl_kernel"
#define PROGRAM "opencl_program"
#define SVM "opencl_svm"

/* Calls a function that returns a new object. */
#define NEW(resource, bytes, name, ...) keep(resource, bytes, #name, name(__VA_ARGS__))

/* Calls a function twice, with an event and without. Only the first makes one. */
#define ENQUEUE(name, ...)                                    \
    do {                                                      \
        DO(name, queue, ##__VA_ARGS__, 0, NULL, new_event()); \
        DO(name, queue, ##__VA_ARGS__, 0, NULL, NULL);        \
    } while (0)

/* An object outlasts every release but that of its last reference. */
#define RETAIN_THEN_END(resource, bytes, kind, object) \
    do {                                               \
        DO(clRetain##kind, object);                    \
        DO(clRelease##kind, object);                   \
        audit("a reference to " resource " goes");     \
        DO(clRelease##kind, object);                   \
        ended(resource, bytes);                        \
    } while (0)

static const size_t origin[3], region[3] = { 4, 4, 1 }, one = 1;
static const int pattern[4];
static char host[4096];

static cl_device_id device;
static cl_context context;
static cl_command_queue queue;
static cl_kernel kernel;
static cl_mem buffers[2], images[2];
static cl_event events[64];
static int event_count;

static void *keep(const char *resource, long bytes, const char *name, void *object)
{
    REQUIRE(called(name, object));
    made(resource, bytes);
    return object;
}

static cl_event *new_event(void)
{
    made(EVENT, 0);
    return &events[event_count++];
}

static void contexts_and_queues(void)
{
    cl_platform_id platform;
    DO(clGetPlatformIDs, 1, &platform, NULL);
    DO(clGetDeviceIDs, platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    context = NEW("opencl_context", 0, clCreateContext, NULL, 1, &device, NULL, NULL, NULL);
    cl_context other = NEW("opencl_context", 0, clCreateContextFromType, NULL, CL_DEVICE_TYPE_ALL, NULL, NULL, NULL);
    RETAIN_THEN_END("opencl_context", 0, Context, other);
    queue = NEW("opencl_queue", 0, clCreateCommandQueueWithProperties, context, device, NULL, NULL);
    cl_command_queue old = NEW("opencl_queue", 0, clCreateCommandQueue, context, device, 0, NULL);
    RETAIN_THEN_END("opencl_queue", 0, CommandQueue, old);
}

static void programs_and_kernels(void)
{
    const char *source = "kernel void a(void) {} kernel void b(void) {} kernel void c(void) {}";
    cl_program part = NEW(PROGRAM, 0, clCreateProgramWithSource, context, 1, &source, NULL, NULL);
    DO(clCompileProgram, part, 1, &device, NULL, 0, NULL, NULL, NULL, NULL);
    cl_program program = NEW(PROGRAM, 0, clLinkProgram, context, 1, &device, NULL, 1, &part, NULL, NULL, NULL);
    size_t size;
    DO(clGetProgramInfo, part, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL);
    const unsigned char *binary = malloc(size);
    DO(clGetProgramInfo, part, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL);
    cl_program copy = NEW(PROGRAM, 0, clCreateProgramWithBinary, context, 1, &device, &size, &binary, NULL, NULL);
    RETAIN_THEN_END(PROGRAM, 0, Program, copy);

    kernel = NEW(KERNEL, 0, clCreateKernel, program, "a", NULL);
    cl_kernel clone = NEW(KERNEL, 0, clCloneKernel, kernel, NULL);
    RETAIN_THEN_END(KERNEL, 0, Kernel, clone);

    /* What lies in the array beyond the kernels that are written is no kernel. */
    cl_kernel roomy[8], fitting[3];
    cl_uint count;
    memset(roomy, 0x55, sizeof roomy);
    DO(clCreateKernelsInProgram, program, 0, NULL, &count);
    DO(clCreateKernelsInProgram, program, 8, roomy, &count);
    DO(clCreateKernelsInProgram, program, 3, fitting, NULL);
    for (int i = 0; i < 6; i++)
        made(KERNEL, 0);
    audit("all kernels of a program");
    for (int i = 0; i < 6; i++) {
        DO(clReleaseKernel, i < 3 ? roomy[i] : fitting[i - 3]);
        ended(KERNEL, 0);
    }
}

static void memory(void)
{
    const cl_image_format format = { CL_RGBA, CL_UNSIGNED_INT8 };
    const cl_image_desc square = { .image_type = CL_MEM_OBJECT_IMAGE2D, .image_width = 4, .image_height = 4 };
    const cl_buffer_region part = { 0, 128 };
    buffers[0] = NEW(MEMORY, 4096, clCreateBuffer, context, 0, 4096, NULL, NULL);
    buffers[1] = NEW(MEMORY, 8193, clCreateBufferWithProperties, context, NULL, 0, 8193, NULL, NULL);
    images[0] = NEW(MEMORY, 64, clCreateImage, context, 0, &format, &square, NULL, NULL);
    images[1] = NEW(MEMORY, 64, clCreateImageWithProperties, context, NULL, 0, &format, &square, NULL, NULL);
    NEW(MEMORY, 4 * 5 * 7, clCreateImage2D, context, 0, &format, 5, 7, 0, NULL, NULL);
    NEW(MEMORY, 4 * 5 * 7 * 3, clCreateImage3D, context, 0, &format, 5, 7, 3, 0, 0, NULL, NULL);
    REQUIRE(!clCreateBuffer(context, 0, 0, NULL, NULL));

    cl_mem whole = NEW(MEMORY, 1001, clCreateBuffer, context, 0, 1001, NULL, NULL);
    cl_mem view = NEW(MEMORY, 0, clCreateSubBuffer, whole, 0, CL_BUFFER_CREATE_TYPE_REGION, &part, NULL);
    DO(clReleaseMemObject, view);
    ended(MEMORY, 0);
    RETAIN_THEN_END(MEMORY, 1001, MemObject, whole);
}

/* Each format and each shape, with the size that the runtime gives for a pixel. */
static void images_of_every_kind(void)
{
    static const struct { cl_mem_object_type type; long pixels; } shapes[] = {
        { CL_MEM_OBJECT_IMAGE1D, 5 }, { CL_MEM_OBJECT_IMAGE1D_ARRAY, 5 * 11 }, { CL_MEM_OBJECT_IMAGE2D, 5 * 7 },
        { CL_MEM_OBJECT_IMAGE2D_ARRAY, 5 * 7 * 11 }, { CL_MEM_OBJECT_IMAGE3D, 5 * 7 * 3 },
    };
    cl_image_format formats[256];
    cl_uint count;
    DO(clGetSupportedImageFormats, context, CL_MEM_READ_WRITE, CL_MEM_OBJECT_IMAGE2D, 256, formats, &count);
    REQUIRE(count >= 5 && count <= 256);
    for (cl_uint i = 0; i < count; i++) {
        const cl_image_desc shape = { .image_type = shapes[i % 5].type, 5, 7, 3, 11 };
        size_t pixel;
        cl_mem image = clCreateImage(context, 0, &formats[i], &shape, NULL, NULL);
        REQUIRE(!clGetImageInfo(image, CL_IMAGE_ELEMENT_SIZE, sizeof pixel, &pixel, NULL));
        made(MEMORY, pixel * shapes[i % 5].pixels);
    }
    const cl_image_desc view = { .image_type = CL_MEM_OBJECT_IMAGE1D_BUFFER, 5, .buffer = buffers[0] };
    NEW(MEMORY, 0, clCreateImage, context, 0, formats, &view, NULL, NULL);
    audit("images");

    NEW("opencl_sampler", 0, clCreateSampler, context, CL_FALSE, CL_ADDRESS_CLAMP, CL_FILTER_NEAREST, NULL);
    const cl_sampler_properties nearest[] = { CL_SAMPLER_FILTER_MODE, CL_FILTER_NEAREST, 0 };
    cl_sampler sampler = NEW("opencl_sampler", 0, clCreateSamplerWithProperties, context, nearest, NULL);
    RETAIN_THEN_END("opencl_sampler", 0, Sampler, sampler);
}

static void nothing(void *unused) { (void)unused; }

static void commands(void)
{
    DO(clEnqueueMarker, queue, new_event());
    ENQUEUE(clEnqueueMarkerWithWaitList);
    ENQUEUE(clEnqueueBarrierWithWaitList);
    ENQUEUE(clEnqueueTask, kernel);
    ENQUEUE(clEnqueueNDRangeKernel, kernel, 1, NULL, &one, &one);
    ENQUEUE(clEnqueueNativeKernel, nothing, NULL, 0, 0, NULL, NULL);
    ENQUEUE(clEnqueueMigrateMemObjects, 1, buffers, 0);
    events[event_count] = NEW(EVENT, 0, clCreateUserEvent, context, NULL);
    DO(clSetUserEventStatus, events[event_count++], CL_COMPLETE);

    /* Only the status tells that this call fails. */
    cl_event stale = events[0];
    REQUIRE(clEnqueueNDRangeKernel(queue, kernel, 9, NULL, &one, &one, 0, NULL, &stale));
    REQUIRE(!clEnqueueMapBuffer(queue, buffers[0], CL_TRUE, CL_MAP_READ, 0, 1 << 20, 0, NULL, &stale, NULL));
    audit("kernels and markers");
}

static void transfers(void)
{
    ENQUEUE(clEnqueueFillBuffer, buffers[0], pattern, 4, 0, 64);
    ENQUEUE(clEnqueueWriteBuffer, buffers[0], CL_TRUE, 0, 64, host);
    ENQUEUE(clEnqueueReadBuffer, buffers[0], CL_TRUE, 0, 64, host);
    ENQUEUE(clEnqueueCopyBuffer, buffers[0], buffers[1], 0, 0, 64);
    ENQUEUE(clEnqueueWriteBufferRect, buffers[0], CL_TRUE, origin, origin, region, 0, 0, 0, 0, host);
    ENQUEUE(clEnqueueReadBufferRect, buffers[0], CL_TRUE, origin, origin, region, 0, 0, 0, 0, host);
    ENQUEUE(clEnqueueCopyBufferRect, buffers[0], buffers[1], origin, origin, region, 0, 0, 0, 0);
    ENQUEUE(clEnqueueFillImage, images[0], pattern, origin, region);
    ENQUEUE(clEnqueueWriteImage, images[0], CL_TRUE, origin, region, 0, 0, host);
    ENQUEUE(clEnqueueReadImage, images[0], CL_TRUE, origin, region, 0, 0, host);
    ENQUEUE(clEnqueueCopyImage, images[0], images[1], origin, origin, region);
    ENQUEUE(clEnqueueCopyImageToBuffer, images[0], buffers[0], origin, region, 0);
    ENQUEUE(clEnqueueCopyBufferToImage, buffers[0], images[0], 0, origin, region);

    size_t pitch;
    void *mapped = clEnqueueMapBuffer(queue, buffers[0], CL_TRUE, CL_MAP_READ, 0, 64, 0, NULL, new_event(), NULL);
    REQUIRE(called("clEnqueueMapBuffer", mapped));
    DO(clEnqueueUnmapMemObject, queue, buffers[0], mapped, 0, NULL, new_event());
    mapped = clEnqueueMapImage(queue, images[0], CL_TRUE, CL_MAP_READ, origin, region, &pitch, NULL, 0, NULL, new_event(), NULL);
    REQUIRE(called("clEnqueueMapImage", mapped));
    DO(clEnqueueUnmapMemObject, queue, images[0], mapped, 0, NULL, NULL);
    audit("transfers");
}

static void free_one(cl_command_queue unused, cl_uint count, void **pointers, void *user)
{
    (void)unused, (void)count, (void)user;
    clSVMFree(context, pointers[0]);
    called("clSVMFree", true);
}

static void shared_virtual_memory(void)
{
    void *blocks[4];
    for (int i = 0; i < 4; i++)
        blocks[i] = NEW(SVM, 4096 << i, clSVMAlloc, context, CL_MEM_READ_WRITE, 4096 << i, 0);
    void *shared = blocks[0];
    REQUIRE(!clSVMAlloc(context, CL_MEM_READ_WRITE, 0, 0));
    audit("shared virtual memory");
    ENQUEUE(clEnqueueSVMMemFill, shared, pattern, 4, 64);
    ENQUEUE(clEnqueueSVMMemcpy, CL_TRUE, shared, shared + 64, 64);
    ENQUEUE(clEnqueueSVMMigrateMem, 1, (const void **)&shared, NULL, 0);
    DO(clEnqueueSVMMap, queue, CL_TRUE, CL_MAP_READ, shared, 64, 0, NULL, new_event());
    DO(clEnqueueSVMUnmap, queue, shared, 0, NULL, new_event());
    DO(clEnqueueSVMFree, queue, 2, blocks, NULL, NULL, 0, NULL, NULL);
    DO(clEnqueueSVMFree, queue, 1, blocks + 2, free_one, NULL, 0, NULL, new_event());
    for (int i = 0; i < 3; i++)
        ended(SVM, 4096 << i);
    DO(clFinish, queue);
}

int main(void)
{
    contexts_and_queues();
    programs_and_kernels();
    memory();
    images_of_every_kind();
    commands();
    transfers();
    shared_virtual_memory();
    RETAIN_THEN_END(EVENT, 0, Event, events[0]);
    while (--event_count) {
        DO(clReleaseEvent, events[event_count]);
        ended(EVENT, 0);
    }
    audit("every event is released");
    puts("done");
}
