/* Builds and runs one kernel for each line of input, in a new context, and prints its result. */
#include <stdio.h>

#include <CL/cl.h>

static int answer(void)
{
    const char *source = "kernel void answer(global int *out) { *out = 6 * 7; }";
    const size_t one = 1;
    cl_platform_id platform;
    cl_device_id device;
    cl_int result = 0;

    if (clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL))
        return 1;
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    if (clBuildProgram(program, 1, &device, NULL, NULL, NULL))
        return 2;
    cl_kernel kernel = clCreateKernel(program, "answer", NULL);
    cl_mem out = clCreateBuffer(context, CL_MEM_WRITE_ONLY, sizeof result, NULL, NULL);
    if (clSetKernelArg(kernel, 0, sizeof out, &out) ||
        clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, NULL, 0, NULL, NULL) ||
        clEnqueueReadBuffer(queue, out, CL_TRUE, 0, sizeof result, &result, 0, NULL, NULL))
        return 3;
    printf("%d\n", result);
    return fflush(stdout);
}

int main(void)
{
    int failure = 0;
    for (char line[64]; !failure && fgets(line, sizeof line, stdin);)
        failure = answer();
    return failure;
}
