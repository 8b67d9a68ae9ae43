/*
 * enqueue kernel|marker RATE KEPT
 *
 * Enqueues RATE commands a second, each with an event, until it is killed. It keeps the newest
 * KEPT events, with two references to each as a C++ wrapper would. With 0 it releases none.
 * With -1 it keeps none, but for a retain that nothing matches.
 */
// cc: -O0
#include <time.h>

#include <CL/cl.h>

#include "../books.h"

#define BATCHES_PER_SECOND 10

static cl_command_queue queue;
static cl_kernel kernel;

/* Not static, so that it shows in stack traces. */
cl_event submit(void)
{
    const size_t one = 1;
    cl_event event;
    if (kernel)
        REQUIRE(!clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, &one, 0, NULL, &event));
    else
        REQUIRE(!clEnqueueMarkerWithWaitList(queue, 0, NULL, &event));
    return event;
}

void wrap_event(cl_event event) { REQUIRE(!clRetainEvent(event)); }
void borrow_event(cl_event event) { REQUIRE(!clRetainEvent(event) && !clReleaseEvent(event)); }

static void set_up(bool with_kernel)
{
    const char *source = "kernel void nothing(void) {}";
    cl_platform_id platform;
    cl_device_id device;
    REQUIRE(!clGetPlatformIDs(1, &platform, NULL));
    REQUIRE(!clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    REQUIRE((queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL)));
    if (with_kernel) {
        cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
        REQUIRE(!clBuildProgram(program, 1, &device, NULL, NULL, NULL));
        REQUIRE((kernel = clCreateKernel(program, "nothing", NULL)));
    }
    REQUIRE(!clReleaseEvent(submit()) && !clFinish(queue));
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 4);
    const long rate = atol(argv[2]), kept = atol(argv[3]);
    cl_event *ring = calloc(labs(kept), sizeof *ring);
    struct timespec due;
    set_up(!strcmp(argv[1], "kernel"));
    puts("start");
    fflush(stdout);

    clock_gettime(CLOCK_MONOTONIC, &due);
    for (long count = 0;;) {
        for (long i = 0; i < rate / BATCHES_PER_SECOND; i++) {
            cl_event event = submit();
            if (kept < 0) {
                borrow_event(event);
                wrap_event(event);
                borrow_event(event);
                REQUIRE(!clReleaseEvent(event));
            }
            if (kept <= 0)
                continue;
            cl_event *slot = &ring[count++ % kept];
            REQUIRE(!*slot || (!clReleaseEvent(*slot) && !clReleaseEvent(*slot)));
            REQUIRE(!clRetainEvent(*slot = event));
        }
        REQUIRE(!clFinish(queue));
        due.tv_nsec += 1000000000 / BATCHES_PER_SECOND;
        due.tv_sec += due.tv_nsec / 1000000000;
        due.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    }
}
