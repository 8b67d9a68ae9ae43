/* A stand-in for OpenCL's events, which lets its caller run code inside a call. */
// cc: -shared -fexceptions -fno-ipa-icf -Wl,-soname,libOpenCL.so.1

/* Runs inside each call. */
void (*interruption)(void);

int clEnqueueMarkerWithWaitList(void *queue, unsigned count, const void *awaited, long *event)
{
    (void)queue, (void)count, (void)awaited;
    interruption();
    if (event)
        *event = 64;
    return 0;
}

int clRetainEvent(void) { return interruption(), 0; }
int clReleaseEvent(void) { return interruption(), 0; }
