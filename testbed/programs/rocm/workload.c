/* Healthy and leaky HIP/HSA loops. Run without arguments for usage. */
// cc: -O0
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include <hip/hip_runtime_api.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include "code-object.h"
#include "sigcount.h"

#define CHECK(call)                                              \
    do {                                                         \
        int status_ = (call);                                    \
        if (status_) {                                           \
            fprintf(stderr, "%s failed: %d\n", #call, status_);  \
            exit(1);                                             \
        }                                                        \
    } while (0)

static long iterations = 10000, rate, sync_every = 100, report_every, bytes = 4096;
static unsigned event_flags;
static bool cross_device, no_kernels, stop_at_end, wait_at_end;

static struct lane { int device; hipStream_t stream; void *buffer; } a, b;
static hipEvent_t shared_event;

static double seconds(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static long status_kb(const char *key)
{
    char line[256];
    long kb = 0;
    FILE *f = fopen("/proc/self/status", "r");
    while (f && fgets(line, sizeof line, f))
        if (!strncmp(line, key, strlen(key)))
            kb = atol(line + strlen(key));
    if (f)
        fclose(f);
    return kb;
}

/* Prints memory use, and signal counts when sigcount.so is preloaded. */
void report(const char *label)
{
    static double start;
    const struct sigcount *c = dlsym(RTLD_DEFAULT, "sigcount");
    if (!start)
        start = seconds();
    printf("%-26s t=%.2f anon_kb=%ld shmem_kb=%ld", label, seconds() - start,
           status_kb("RssAnon:"), status_kb("RssShmem:"));
    if (c)
        printf(" create=%ld amd_create=%ld destroy=%ld live=%ld peak=%ld queues=%ld", c->create,
               c->amd_create, c->destroy, sigcount_live(c), c->peak, c->queue_create);
    putchar('\n');
    fflush(stdout);
}

static void open_lane(struct lane *l, int device)
{
    l->device = device;
    CHECK(hipSetDevice(device));
    CHECK(hipStreamCreateWithFlags(&l->stream, hipStreamNonBlocking));
    CHECK(hipMalloc(&l->buffer, 1 << 20));
}

/* A fill is a real kernel dispatch that needs no GPU compiler. */
static void launch(struct lane *l)
{
    if (!no_kernels)
        CHECK(hipMemsetAsync(l->buffer, 0, 4096, l->stream));
}

static void synchronize(void)
{
    CHECK(hipStreamSynchronize(a.stream));
    CHECK(hipStreamSynchronize(b.stream));
}

static hipEvent_t new_event(void)
{
    hipEvent_t event;
    CHECK(hipEventCreateWithFlags(&event, event_flags));
    return event;
}

static hipEvent_t record(hipEvent_t event)
{
    launch(&a);
    CHECK(hipEventRecord(event, a.stream));
    return event;
}

static hipEvent_t hand_over(hipEvent_t event)
{
    CHECK(hipStreamWaitEvent(b.stream, record(event), 0));
    launch(&b);
    return event;
}

/* One iteration of each mode. Not static, so that they show in stack traces. */
void record_wait(void) { hand_over(shared_event); }
void event_churn(void) { CHECK(hipEventDestroy(hand_over(new_event()))); }
void event_leak(void) { record(new_event()); }
void event_wait_leak(void) { hand_over(new_event()); }
void idle_event_leak(void) { new_event(); }
void signal_leak(void) { hsa_signal_t s; CHECK(hsa_signal_create(1, 0, NULL, &s)); }
void malloc_leak(void) { void *p; CHECK(hipMalloc(&p, bytes)); }
void malloc_churn(void) { void *p; CHECK(hipMalloc(&p, bytes)); CHECK(hipFree(p)); }
void host_malloc_leak(void) { void *p; CHECK(hipHostMalloc(&p, bytes, 0)); }
void graph_leak(void) { hipGraph_t g; CHECK(hipGraphCreate(&g, 0)); }
void module_leak(void) { hipModule_t m; CHECK(hipModuleLoadData(&m, &code_object)); }
void descriptor_leak(void) { CHECK(dup(STDERR_FILENO) < 0); }
void mapping_leak(void) { CHECK(mmap(NULL, 1, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0) == MAP_FAILED); }
void stream_leak(void) { struct lane l = a; CHECK(hipStreamCreate(&l.stream)); launch(&l); }

void ping_pong(void)
{
    static hipEvent_t reply;
    if (!reply)
        reply = new_event();
    hand_over(shared_event);
    CHECK(hipEventRecord(reply, b.stream));
    CHECK(hipStreamWaitEvent(a.stream, reply, 0));
}

void signal_churn(void)
{
    hsa_signal_t s;
    CHECK(hsa_signal_create(1, 0, NULL, &s));
    CHECK(hsa_signal_destroy(s));
}

/* Keeps 200 signals in flight, each for a moment. */
void busy_ring(void)
{
    static hsa_signal_t ring[200];
    static unsigned next;
    hsa_signal_t *slot = &ring[next++ % 200];
    if (slot->handle)
        CHECK(hsa_signal_destroy(*slot));
    CHECK(hsa_signal_create(1, 0, NULL, slot));
}

void masked_leak(void)
{
    signal_leak();
    for (int i = 0; i < 20; i++)
        busy_ring();
}

void heap_leak(void)
{
    void *ballast = malloc(bytes);
    CHECK(!ballast);
    memset(ballast, 1, bytes);
}

/* CUDA's pinned memory is shared memory to the kernel, and no part of the anonymous. */
void pinned_leak(void)
{
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    void *for_gpu;
    CHECK(pages == MAP_FAILED);
    CHECK(hsa_amd_memory_lock(pages, bytes, NULL, 0, &for_gpu));
}

void model_load(void)
{
    char *weights = malloc(bytes);
    int file = open("/proc/self/exe", O_RDONLY);
    CHECK(!weights || file < 0);
    for (long filled = 0, got; filled < bytes; filled += got)
        CHECK((got = pread(file, weights + filled, bytes - filled, 0)) <= 0);
    close(file);
}

void model_download(void)
{
    static char chunk[16384];
    static int ends[2];
    char *weights = malloc(bytes + sizeof chunk);
    CHECK(!weights || (!ends[0] && socketpair(AF_UNIX, SOCK_STREAM, 0, ends)));
    for (long filled = 0; filled < bytes; filled += sizeof chunk) {
        CHECK(send(ends[0], chunk, sizeof chunk, 0) < 0);
        CHECK(recv(ends[1], weights + filled, sizeof chunk, MSG_WAITALL) < 0);
    }
}

void heavy_leak(void)
{
    heap_leak();
    signal_leak();
}

void scratch_leak(void)
{
    static void *slots[8];
    static long round;
    void **slot = &slots[round++ % 8];
    CHECK(hipFree(*slot));
    CHECK(hipMalloc(slot, round * bytes));
}

void stream_churn(void)
{
    struct lane l = a;
    CHECK(hipStreamCreate(&l.stream));
    launch(&l);
    CHECK(hipStreamSynchronize(l.stream));
    CHECK(hipStreamDestroy(l.stream));
}

static const struct mode { const char *name; void (*step)(void); bool hip; const char *help; } modes[] = {
    { "record-wait", record_wait, true, "healthy: record one event, wait on another stream" },
    { "ping-pong", ping_pong, true, "healthy: two streams wait on each other (HIP 6.4.3 leaks)" },
    { "event-churn", event_churn, true, "healthy: create, record, wait, destroy" },
    { "malloc-churn", malloc_churn, true, "healthy: hipMalloc, hipFree" },
    { "stream-churn", stream_churn, true, "healthy: create, use and destroy a stream" },
    { "signal-churn", signal_churn, false, "healthy: hsa_signal_create, hsa_signal_destroy (no HIP)" },
    { "event-leak", event_leak, true, "leak: create and record an event" },
    { "event-wait-leak", event_wait_leak, true, "leak: create, record and wait for an event" },
    { "idle-event-leak", idle_event_leak, true, "leak: create an event, never record it" },
    { "malloc-leak", malloc_leak, true, "leak: hipMalloc" },
    { "host-malloc-leak", host_malloc_leak, true, "leak: hipHostMalloc" },
    { "stream-leak", stream_leak, true, "leak: create and use a stream" },
    { "graph-leak", graph_leak, true, "leak: hipGraphCreate" },
    { "module-leak", module_leak, true, "leak: hipModuleLoadData" },
    { "scratch-leak", scratch_leak, true, "leak: 8 buffers, each replaced by one of -b bytes more" },
    { "descriptor-leak", descriptor_leak, false, "leak: a descriptor, and no GPU object (no HIP)" },
    { "mapping-leak", mapping_leak, false, "leak: a mapping, and no GPU object (no HIP)" },
    { "heap-leak", heap_leak, false, "leak: -b bytes of heap, and no GPU object (no HIP)" },
    { "pinned-leak", pinned_leak, false, "leak: -b bytes of pinned shared memory (no HIP)" },
    { "model-load", model_load, false, "keep -b bytes that were read from a file (no HIP)" },
    { "model-download", model_download, false, "keep -b bytes that came from a socket (no HIP)" },
    { "signal-leak", signal_leak, false, "leak: hsa_signal_create (no HIP)" },
    { "masked-leak", masked_leak, false, "leak: one signal, beside 20 that are destroyed (no HIP)" },
    { "heavy-leak", heavy_leak, false, "leak: a signal and -b bytes of heap (no HIP)" },
    { "census", NULL, true, "call each primitive once and report after each" },
};
#define MODES (sizeof modes / sizeof *modes)

static void census(void)
{
#define STEP(label, call) do { CHECK(call); usleep(20000); report(label); } while (0)
    hipStream_t s[6];
    hipEvent_t first, last;
    void *device, *peer, *host, *pageable = calloc(1, 1 << 20);
    int devices;
    float ms;

    STEP("hsa_init", hsa_init());
    STEP("hipGetDeviceCount", hipGetDeviceCount(&devices));
    printf("devices=%d\n", devices);
    STEP("hipMalloc", hipMalloc(&device, 1 << 20));
    STEP("hipHostMalloc", hipHostMalloc(&host, 1 << 20, 0));
    for (int i = 0; i < 6; i++)
        STEP("hipStreamCreate", hipStreamCreate(&s[i]));
    CHECK(hipEventCreate(&first));
    STEP("hipEventCreate", hipEventCreate(&last));
    STEP("hipEventRecord", hipEventRecord(first, s[0]));
    STEP("hipMemsetAsync", hipMemsetAsync(device, 0, 4096, s[0]));
    STEP("hipEventRecord", hipEventRecord(last, s[0]));
    STEP("hipStreamWaitEvent", hipStreamWaitEvent(s[1], last, 0));
    STEP("hipStreamSynchronize", hipStreamSynchronize(s[1]));
    STEP("hipEventSynchronize", hipEventSynchronize(last));
    STEP("hipEventElapsedTime", hipEventElapsedTime(&ms, first, last));
    STEP("hipMemcpyAsync pinned", hipMemcpyAsync(device, host, 1 << 20, hipMemcpyHostToDevice, s[0]));
    STEP("hipMemcpy to device", hipMemcpy(device, pageable, 1 << 20, hipMemcpyHostToDevice));
    STEP("hipMemcpy to host", hipMemcpy(pageable, device, 1 << 20, hipMemcpyDeviceToHost));
    if (devices > 1) {
        CHECK(hipSetDevice(1));
        STEP("hipMalloc device 1", hipMalloc(&peer, 1 << 20));
        STEP("hipMemcpyPeer", hipMemcpyPeer(peer, 1, device, 0, 1 << 20));
        CHECK(hipFree(peer));
        CHECK(hipSetDevice(0));
    }
    STEP("hipDeviceSynchronize", hipDeviceSynchronize());
    CHECK(hipEventDestroy(first));
    STEP("hipEventDestroy", hipEventDestroy(last));
    for (int i = 0; i < 6; i++)
        STEP("hipStreamDestroy", hipStreamDestroy(s[i]));
    STEP("hipFree", hipFree(device));
    STEP("hipHostFree", hipHostFree(host));
    CHECK(hsa_shut_down());
    free(pageable);
}

/* Lets the runtime's callback thread catch up. HIP 7.2 can crash at exit while it is still busy. */
static void settle(void) { usleep(250000); }

static void loop(const struct mode *mode)
{
    if (mode->hip) {
        open_lane(&b, cross_device);
        open_lane(&a, 0);
        shared_event = new_event();
        record_wait();
        synchronize();
    } else {
        CHECK(hsa_init());
    }
    report("start");

    double start = seconds();
    for (long i = 1; i <= iterations; i++) {
        mode->step();
        if (mode->hip && sync_every && i % sync_every == 0)
            synchronize();
        if (report_every && i % report_every == 0) {
            char label[32];
            snprintf(label, sizeof label, "i=%ld", i);
            report(label);
        }
        double ahead = rate ? start + (double)i / rate - seconds() : 0;
        if (ahead > 0.001)
            usleep(ahead * 1e6);
    }
    if (mode->hip)
        synchronize();
    settle();
    report("end");
    if (stop_at_end)
        raise(SIGSTOP);
    for (char line[64]; wait_at_end && fgets(line, sizeof line, stdin);)
        report("now");

    if (mode->hip) {
        CHECK(hipEventDestroy(shared_event));
        CHECK(hipStreamDestroy(a.stream));
        CHECK(hipStreamDestroy(b.stream));
        CHECK(hipFree(a.buffer));
        CHECK(hipFree(b.buffer));
        settle();
        report("released");
    } else {
        CHECK(hsa_shut_down());
    }
}

static int usage(void)
{
    fputs("usage: workload MODE [options]\n"
          "  -n N  iterations (10000)\n"
          "  -r N  iterations per second (unlimited)\n"
          "  -s N  synchronize both streams every N iterations (100; 0: only at the end)\n"
          "  -p N  report every N iterations\n"
          "  -b N  bytes per allocation (4096)\n"
          "  -t    create events with hipEventDisableTiming\n"
          "  -x    put the waiting stream on device 1\n"
          "  -k    launch no kernels between events\n"
          "  -z    stop (SIGSTOP) after the loop, so that counts can be read\n"
          "  -w    after the loop, report for each line of input, until it ends\n"
          "modes:\n", stderr);
    for (size_t i = 0; i < MODES; i++)
        fprintf(stderr, "  %-17s %s\n", modes[i].name, modes[i].help);
    return 2;
}

int main(int argc, char **argv)
{
    for (int option; (option = getopt(argc, argv, "n:r:s:p:b:txkzw")) != -1;) {
        switch (option) {
        case 'n': iterations = atol(optarg); break;
        case 'r': rate = atol(optarg); break;
        case 's': sync_every = atol(optarg); break;
        case 'p': report_every = atol(optarg); break;
        case 'b': bytes = atol(optarg); break;
        case 't': event_flags = hipEventDisableTiming; break;
        case 'x': cross_device = true; break;
        case 'k': no_kernels = true; break;
        case 'z': stop_at_end = true; break;
        case 'w': wait_at_end = true; break;
        default: return usage();
        }
    }
    for (size_t i = 0; optind == argc - 1 && i < MODES; i++) {
        if (!strcmp(argv[optind], modes[i].name)) {
            modes[i].step ? loop(&modes[i]) : census();
            return 0;
        }
    }
    return usage();
}
