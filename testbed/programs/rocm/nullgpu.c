/*
 * nullgpu: an LD_PRELOAD stand-in for AMD's kernel driver, so that unmodified ROCm user-space
 * libraries run on a machine without a GPU.
 *
 * It replaces /dev/kfd, the DRM render nodes, a few libdrm calls and the KFD sysfs topology. One
 * thread retires AQL packets: barriers are honoured and completion signals fire, but kernels
 * (including the runtimes' own copy and fill kernels) do nothing. There are no SDMA engines.
 *
 *   NULLGPU_DEVICES=N     number of GPUs, 1..8 (default 2)
 *   NULLGPU_GFX=N         gfx_target_version (default 90010, which is gfx90a)
 *   NULLGPU_KERNEL_US=N   how long each kernel dispatch appears to run (default 0)
 *   NULLGPU_KFD_MINOR=N   the driver's minor version (default 14; virtual memory needs 15)
 *   NULLGPU_LOG=1|2       1: totals at exit; 2: also every ioctl and packet
 */
// cc: -shared -U_FORTIFY_SOURCE
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

#include <amdgpu.h>
#include <amdgpu_drm.h>
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>
#include <linux/kfd_ioctl.h>

#define MAX_GPUS 8
#define MAX_QUEUES 1024
#define MAX_FDS 65536
#define FIRST_GPU_ID 1000
#define FIRST_RENDER_MINOR 128
#define VRAM_BYTES (16ULL << 30)
#define GPU_CLOCK_KHZ 100000
#define KFD_MINOR_VERSION 14      /* the first with event ages */
#define NR_RUNTIME_ENABLE 0x25    /* KFD 1.13, absent from older system headers */

#define LOG(level, ...) \
    do { if (cfg.log >= (level)) fprintf(stderr, "nullgpu: " __VA_ARGS__); } while (0)
#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static struct { unsigned gpus, gfx, kernel_us, log; } cfg;
static struct { uint64_t packets, kernels, queues, events, events_refused, allocs, frees; } total;

static unsigned env_number(const char *name, unsigned fallback)
{
    const char *text = getenv(name);
    return text && *text ? (unsigned)strtoul(text, NULL, 0) : fallback;
}

__attribute__((constructor)) static void configure(void)
{
    cfg.gpus = env_number("NULLGPU_DEVICES", 2);
    cfg.gpus = cfg.gpus < 1 ? 1 : cfg.gpus > MAX_GPUS ? MAX_GPUS : cfg.gpus;
    cfg.gfx = env_number("NULLGPU_GFX", 90010);
    cfg.kernel_us = env_number("NULLGPU_KERNEL_US", 0);
    cfg.log = env_number("NULLGPU_LOG", 0);
}

__attribute__((destructor)) static void report(void)
{
    LOG(1, "packets=%lu kernels=%lu queues=%lu events=%lu events_refused=%lu allocs=%lu frees=%lu\n",
        total.packets, total.kernels, total.queues, total.events, total.events_refused,
        total.allocs, total.frees);
}

static uint64_t now_ns(void)
{
    struct timespec t;
    clock_gettime(CLOCK_BOOTTIME, &t);
    return t.tv_sec * 1000000000ULL + t.tv_nsec;
}

static uint64_t gpu_ticks(uint64_t ns) { return ns / (1000000 / GPU_CLOCK_KHZ); }

/* ---- Topology: node 0 is the CPU, nodes 1..N are GPUs, and every pair is linked by PCIe. ---- */

static const char *topology_subpath(const char *path)
{
    static const char root[] = "/sys/devices/virtual/kfd/kfd/topology/";
    return strncmp(path, root, sizeof root - 1) ? NULL : path + sizeof root - 1;
}

static void write_node(FILE *f, unsigned node)
{
    fprintf(f, "mem_banks_count 1\ncaches_count %d\nio_links_count %u\np2p_links_count %u\n",
            node ? 2 : 0, node ? 1 : cfg.gpus, node ? cfg.gpus - 1 : 0);
    if (node == 0) {
        fprintf(f, "cpu_cores_count %d\nsimd_count 0\ncpu_core_id_base 0\n"
                   "max_engine_clk_ccompute 3000\n", get_nprocs());
        return;
    }
    bool rdna = cfg.gfx >= 100000;
    unsigned simd_per_cu = rdna ? 2 : 4;
    /* Eight compute units keep the per-queue save areas small. The device id is in no lookup
     * table, so gfx_target_version decides the ISA. Capability 0x2000: AQL doorbells. */
    fprintf(f, "cpu_cores_count 0\nsimd_count %u\nsimd_per_cu %u\nsimd_id_base %u\n"
               "array_count 2\nsimd_arrays_per_engine 1\ncu_per_simd_array 4\n"
               "max_waves_per_simd %d\nwave_front_size %d\nlds_size_in_kb 64\n"
               "max_slots_scratch_cu 32\ngfx_target_version %u\nvendor_id 4098\ndevice_id 65520\n"
               "location_id %u\ndomain 0\ndrm_render_minor %u\nunique_id %u\nnum_xcc 1\n"
               "num_sdma_engines 0\nnum_cp_queues 24\nmax_engine_clk_fcompute 1700\n"
               "fw_version 1000\ncapability %d\n",
            8 * simd_per_cu, simd_per_cu, node << 12, rdna ? 16 : 8, rdna ? 32 : 64, cfg.gfx,
            node << 8, FIRST_RENDER_MINOR + node - 1, node, 0x2000);
}

static void write_link(FILE *f, unsigned from, unsigned to)
{
    fprintf(f, "type 2\nnode_from %u\nnode_to %u\nweight %d\nmax_bandwidth 32000\nflags 1\n",
            from, to, from && to ? 40 : 20);
}

static bool write_topology_file(FILE *f, const char *path)
{
    unsigned node, i;
    int skip = 0;

    if (!strcmp(path, "generation_id"))
        return fputs("1\n", f) >= 0;
    if (!strcmp(path, "system_properties"))
        return fputs("platform_oem 0\nplatform_id 0\nplatform_rev 0\n", f) >= 0;
    if (sscanf(path, "nodes/%u/%n", &node, &skip) != 1 || !skip || node > cfg.gpus)
        return false;
    path += skip;

    if (!strcmp(path, "gpu_id")) {
        fprintf(f, "%u\n", node ? FIRST_GPU_ID + node - 1 : 0);
    } else if (!strcmp(path, "properties")) {
        write_node(f, node);
    } else if (!strcmp(path, "mem_banks/0/properties")) {
        /* Heap type 0 is system memory, 1 is host-visible VRAM. */
        fprintf(f, "heap_type %d\nsize_in_bytes %llu\nflags 0\nwidth 256\nmem_clk_max 1600\n",
                node != 0, node ? VRAM_BYTES : get_phys_pages() * 4096ULL);
    } else if (sscanf(path, "caches/%u/properties", &i) == 1) {
        fprintf(f, "processor_id_low %u\nlevel %u\nsize %d\ncache_line_size 64\ntype 9\n",
                node << 12, i + 1, i ? 8192 : 16);
    } else if (sscanf(path, "io_links/%u/properties", &i) == 1) {
        write_link(f, node, node ? 0 : i + 1);
    } else if (sscanf(path, "p2p_links/%u/properties", &i) == 1) {
        write_link(f, node, i + 1 < node ? i + 1 : i + 2);
    } else {
        return false;
    }
    return true;
}

FILE *fopen(const char *path, const char *mode)
{
    const char *sub = topology_subpath(path);
    if (!sub)
        return NEXT(fopen)(path, mode);
    FILE *f = fmemopen(NULL, 4096, "w+");
    if (f && !write_topology_file(f, sub)) {
        fclose(f);
        errno = ENOENT;
        return NULL;
    }
    if (f)
        rewind(f);
    return f;
}
FILE *fopen64(const char *, const char *) __attribute__((alias("fopen")));

/* The runtime counts nodes by listing their directory. */
static __thread struct { unsigned next; struct dirent entry; } nodes_dir;

DIR *opendir(const char *path)
{
    const char *sub = topology_subpath(path);
    if (!sub || strcmp(sub, "nodes"))
        return NEXT(opendir)(path);
    nodes_dir.next = 0;
    return (DIR *)&nodes_dir;
}

struct dirent *readdir(DIR *dir)
{
    if (dir != (DIR *)&nodes_dir)
        return NEXT(readdir)(dir);
    if (nodes_dir.next > cfg.gpus)
        return NULL;
    nodes_dir.entry.d_type = DT_DIR;
    sprintf(nodes_dir.entry.d_name, "%u", nodes_dir.next++);
    return &nodes_dir.entry;
}
struct dirent64 *readdir64(DIR *dir) { return (struct dirent64 *)readdir(dir); }

int closedir(DIR *dir) { return dir == (DIR *)&nodes_dir ? 0 : NEXT(closedir)(dir); }

/* ---- Events. Ids below the limit are signal events; as in the driver, id 0 is never used. ---- */

#define MAX_EVENTS (KFD_SIGNAL_EVENT_LIMIT + 64)

static struct event { bool used, set, auto_reset; unsigned waiters; uint64_t age; } events[MAX_EVENTS];
static pthread_mutex_t event_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t event_changed = PTHREAD_COND_INITIALIZER;

static int create_event(struct kfd_ioctl_create_event_args *a)
{
    bool is_signal = a->event_type == KFD_IOC_EVENT_SIGNAL || a->event_type == KFD_IOC_EVENT_DEBUG_EVENT;
    unsigned id = is_signal ? 1 : KFD_SIGNAL_EVENT_LIMIT;
    unsigned end = is_signal ? KFD_SIGNAL_EVENT_LIMIT : MAX_EVENTS;

    pthread_mutex_lock(&event_lock);
    while (id < end && (events[id].used || events[id].waiters))
        id++;
    if (id < end) {
        events[id] = (struct event){ .used = true, .auto_reset = a->auto_reset, .age = 1 };
        a->event_id = a->event_trigger_data = a->event_slot_index = id;
        a->event_page_offset = is_signal ? 1ULL << 40 : 0;
        total.events++;
    } else {
        total.events_refused++;
    }
    pthread_mutex_unlock(&event_lock);
    return id < end ? 0 : ENOSPC;
}

enum event_op { EVENT_SET, EVENT_RESET, EVENT_DESTROY };

static int change_event(unsigned id, enum event_op op)
{
    pthread_mutex_lock(&event_lock);
    struct event *e = id < MAX_EVENTS && events[id].used ? &events[id] : NULL;
    bool wake = e && e->waiters && op != EVENT_RESET;
    if (e) {
        e->set = op == EVENT_SET && !(e->auto_reset && e->waiters);
        e->age += op != EVENT_RESET;
        e->used = op != EVENT_DESTROY;
    }
    pthread_mutex_unlock(&event_lock);
    if (wake)
        pthread_cond_broadcast(&event_changed);
    return e ? 0 : EINVAL;
}

static int wait_events(struct kfd_ioctl_wait_events_args *a)
{
    struct kfd_event_data *data = (void *)a->events_ptr;
    unsigned n = a->num_events;
    struct timespec deadline;

    for (unsigned i = 0; i < n; i++)
        if (data[i].event_id >= MAX_EVENTS)
            return EINVAL;
    /* An event has fired once its age differs from `seen`. */
    uint64_t *seen = malloc((n + 1) * sizeof *seen);
    if (!seen)
        return ENOMEM;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    /* Two threads of an old ROCr can wait on one auto-reset event, and the later one may miss it
     * for ever. ROCr looks at its signal again after a timeout, so no wait lasts over a second. */
    uint64_t ns = deadline.tv_nsec + (a->timeout < 1000 ? a->timeout : 1000) * 1000000ULL;
    deadline.tv_sec += ns / 1000000000;
    deadline.tv_nsec = ns % 1000000000;

    /* Since KFD 1.14 a signal event's data starts with the age its waiter last saw (0: unused). */
#define CALLER_AGE(i) (data[i].event_id < KFD_SIGNAL_EVENT_LIMIT ? *(uint64_t *)&data[i] : 0)
    pthread_mutex_lock(&event_lock);
    for (unsigned i = 0; i < n; i++) {
        struct event *e = &events[data[i].event_id];
        seen[i] = e->set ? 0 : CALLER_AGE(i) ? CALLER_AGE(i) : e->age;
        e->set &= !e->auto_reset;
        e->waiters++;
    }
    bool done, expired = a->timeout == 0;
    for (;;) {
        unsigned fired = 0;
        for (unsigned i = 0; i < n; i++)
            fired += events[data[i].event_id].age != seen[i];
        done = a->wait_for_all ? fired == n : fired > 0;
        if (done || expired)
            break;
        expired = pthread_cond_clockwait(&event_changed, &event_lock, CLOCK_MONOTONIC, &deadline);
    }
    for (unsigned i = 0; i < n; i++) {
        struct event *e = &events[data[i].event_id];
        e->waiters--;
        if (done && CALLER_AGE(i))
            *(uint64_t *)&data[i] = e->age;
    }
    pthread_mutex_unlock(&event_lock);
    free(seen);
    a->wait_result = done ? KFD_IOC_WAIT_RESULT_COMPLETE : KFD_IOC_WAIT_RESULT_TIMEOUT;
    return 0;
}

/* ---- Queues. Doorbells are plain memory, so the packet processor polls. ---- */

union packet {
    uint16_t header;
    hsa_barrier_and_packet_t barrier; /* every format keeps its completion signal here too */
    hsa_amd_barrier_value_packet_t value;
};

static struct queue {
    union packet *ring; /* NULL: free slot */
    uint64_t slots, *read, *write;
    uint64_t started_ns; /* when the head packet became runnable, or 0 */
} queues[MAX_QUEUES];
static unsigned queues_end;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;

static int64_t signal_value(hsa_signal_t s)
{
    return __atomic_load_n(&((amd_signal_t *)s.handle)->value, __ATOMIC_ACQUIRE);
}

static bool dependencies_met(const union packet *p, unsigned type)
{
    if (type == HSA_PACKET_TYPE_BARRIER_AND || type == HSA_PACKET_TYPE_BARRIER_OR) {
        unsigned deps = 0, met = 0;
        for (int i = 0; i < 5; i++) {
            hsa_signal_t s = p->barrier.dep_signal[i];
            deps += s.handle != 0;
            met += s.handle && signal_value(s) == 0;
        }
        return met == deps || (type == HSA_PACKET_TYPE_BARRIER_OR && met);
    }
    if (type == HSA_PACKET_TYPE_VENDOR_SPECIFIC &&
        p->value.header.AmdFormat == HSA_AMD_PACKET_TYPE_BARRIER_VALUE && p->value.signal.handle) {
        int64_t v = signal_value(p->value.signal) & p->value.mask;
        switch (p->value.cond) {
        case HSA_SIGNAL_CONDITION_EQ: return v == p->value.value;
        case HSA_SIGNAL_CONDITION_NE: return v != p->value.value;
        case HSA_SIGNAL_CONDITION_LT: return v < p->value.value;
        default: return v >= p->value.value;
        }
    }
    return true;
}

/* Retires the packet at the head of the queue, if it is ready. */
static bool retire_packet(struct queue *q)
{
    uint64_t index = *q->read;
    if (index >= __atomic_load_n(q->write, __ATOMIC_ACQUIRE))
        return false;
    union packet *p = &q->ring[index % q->slots];
    unsigned type = __atomic_load_n(&p->header, __ATOMIC_ACQUIRE) & 0xff;
    if (type == HSA_PACKET_TYPE_INVALID || !dependencies_met(p, type))
        return false;

    uint64_t now = now_ns(), started = q->started_ns ? q->started_ns : now;
    bool is_kernel = type == HSA_PACKET_TYPE_KERNEL_DISPATCH;
    if (is_kernel && now - started < cfg.kernel_us * 1000ULL) {
        q->started_ns = started;
        return false;
    }
    q->started_ns = 0;
    total.packets++;
    total.kernels += is_kernel;

    amd_signal_t *done = (void *)p->barrier.completion_signal.handle;
    LOG(2, "queue %td packet %lu type %u signal %p\n", q - queues, index, type, (void *)done);
    __atomic_store_n(&p->header, HSA_PACKET_TYPE_INVALID, __ATOMIC_RELAXED);
    __atomic_store_n(q->read, index + 1, __ATOMIC_RELEASE);
    if (done) {
        /* Read the event first: the signal may be destroyed as soon as its value drops. */
        unsigned event = done->event_mailbox_ptr ? done->event_id : 0;
        done->start_ts = gpu_ticks(started);
        done->end_ts = gpu_ticks(now) + 1;
        __atomic_fetch_sub(&done->value, 1, __ATOMIC_ACQ_REL);
        if (event)
            change_event(event, EVENT_SET);
    }
    return true;
}

static void *packet_processor(void *unused)
{
    for (unsigned idle = 0;;) {
        bool progress = false;
        pthread_mutex_lock(&queue_lock);
        for (unsigned i = 0; i < queues_end; i++)
            progress |= queues[i].ring && retire_packet(&queues[i]);
        pthread_mutex_unlock(&queue_lock);
        idle = progress ? 0 : idle + (idle < 1000);
        if (idle)
            usleep(idle < 1000 ? 1 : 1000);
    }
    return unused;
}

static void start_packet_processor(void)
{
    pthread_t thread;
    sigset_t all, old;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    if (pthread_create(&thread, NULL, packet_processor, NULL))
        abort();
    pthread_setname_np(thread, "nullgpu");
    pthread_sigmask(SIG_SETMASK, &old, NULL);
}

static int create_queue(struct kfd_ioctl_create_queue_args *a)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (a->queue_type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL)
        return ENOTSUP;
    pthread_once(&once, start_packet_processor);

    pthread_mutex_lock(&queue_lock);
    unsigned id = 0;
    while (id < MAX_QUEUES && queues[id].ring)
        id++;
    if (id < MAX_QUEUES) {
        queues[id] = (struct queue){
            .ring = (void *)a->ring_base_address, .slots = a->ring_size / sizeof(union packet),
            .read = (void *)a->read_pointer_address, .write = (void *)a->write_pointer_address,
        };
        queues_end += id == queues_end;
        a->queue_id = id;
        a->doorbell_offset = id * sizeof(uint64_t);
        total.queues++;
    }
    pthread_mutex_unlock(&queue_lock);
    return id < MAX_QUEUES ? 0 : ENOMEM;
}

static int destroy_queue(struct kfd_ioctl_destroy_queue_args *a)
{
    if (a->queue_id >= MAX_QUEUES)
        return EINVAL;
    pthread_mutex_lock(&queue_lock);
    queues[a->queue_id].ring = NULL;
    pthread_mutex_unlock(&queue_lock);
    return 0;
}

/* ---- Memory. Buffers have no backing until they are mapped; only VRAM use is accounted. ---- */

static uint64_t vram_used[MAX_GPUS];

/* A handle is: serial number (28 bits), VRAM pages (32 bits), GPU index (4 bits). */
static int alloc_memory(struct kfd_ioctl_alloc_memory_of_gpu_args *a)
{
    unsigned gpu = a->gpu_id - FIRST_GPU_ID;
    uint64_t pages = a->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM ? (a->size + 4095) / 4096 : 0;
    if (gpu >= cfg.gpus)
        return EINVAL;
    if (__atomic_add_fetch(&vram_used[gpu], pages * 4096, __ATOMIC_RELAXED) > VRAM_BYTES) {
        __atomic_sub_fetch(&vram_used[gpu], pages * 4096, __ATOMIC_RELAXED);
        return ENOMEM;
    }
    a->handle = __atomic_add_fetch(&total.allocs, 1, __ATOMIC_RELAXED) << 36 | pages << 4 | gpu;
    if (!(a->flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR))
        a->mmap_offset = 1ULL << 32;
    return 0;
}

static int free_memory(struct kfd_ioctl_free_memory_of_gpu_args *a)
{
    uint64_t pages = (uint32_t)(a->handle >> 4);
    __atomic_sub_fetch(&vram_used[a->handle % MAX_GPUS], pages * 4096, __ATOMIC_RELAXED);
    __atomic_add_fetch(&total.frees, 1, __ATOMIC_RELAXED);
    return 0;
}

static int get_apertures(struct kfd_ioctl_get_process_apertures_new_args *a)
{
    struct kfd_process_device_apertures *out = (void *)a->kfd_process_device_apertures_ptr;
    for (unsigned i = 0; i < cfg.gpus && i < a->num_of_nodes; i++)
        out[i] = (struct kfd_process_device_apertures){
            .gpu_id = FIRST_GPU_ID + i,
            .lds_base = 1ULL << 48, .lds_limit = (1ULL << 48) + UINT32_MAX,
            .scratch_base = 2ULL << 48, .scratch_limit = (2ULL << 48) + UINT32_MAX,
            .gpuvm_base = 1 << 24, .gpuvm_limit = (1ULL << 47) - 1,
        };
    a->num_of_nodes = cfg.gpus;
    return 0;
}

/* Returns an errno value. Matches on the number alone, since argument structs grow over time. */
static int kfd_ioctl(unsigned nr, void *arg)
{
#define NR(name) _IOC_NR(AMDKFD_IOC_##name)
    switch (nr) {
    case NR(GET_VERSION):
        *(struct kfd_ioctl_get_version_args *)arg =
            (struct kfd_ioctl_get_version_args){
                KFD_IOCTL_MAJOR_VERSION, env_number("NULLGPU_KFD_MINOR", KFD_MINOR_VERSION) };
        return 0;
    case NR(GET_CLOCK_COUNTERS): {
        struct kfd_ioctl_get_clock_counters_args *a = arg;
        a->cpu_clock_counter = a->system_clock_counter = now_ns();
        a->gpu_clock_counter = gpu_ticks(a->system_clock_counter);
        a->system_clock_freq = 1000000000;
        return 0;
    }
    case NR(AVAILABLE_MEMORY): {
        struct kfd_ioctl_get_available_memory_args *a = arg;
        a->available = VRAM_BYTES - vram_used[(a->gpu_id - FIRST_GPU_ID) % MAX_GPUS];
        return 0;
    }
    case NR(SET_XNACK_MODE): {
        struct kfd_ioctl_set_xnack_mode_args *a = arg;
        if (a->xnack_enabled > 0)
            return EPERM;
        a->xnack_enabled = 0;
        return 0;
    }
    case NR(MAP_MEMORY_TO_GPU):
    case NR(UNMAP_MEMORY_FROM_GPU): {
        struct kfd_ioctl_map_memory_to_gpu_args *a = arg;
        a->n_success = a->n_devices;
        return 0;
    }
    case NR(GET_PROCESS_APERTURES_NEW): return get_apertures(arg);
    case NR(ALLOC_MEMORY_OF_GPU): return alloc_memory(arg);
    case NR(FREE_MEMORY_OF_GPU): return free_memory(arg);
    case NR(CREATE_QUEUE): return create_queue(arg);
    case NR(DESTROY_QUEUE): return destroy_queue(arg);
    case NR(CREATE_EVENT): return create_event(arg);
    case NR(WAIT_EVENTS): return wait_events(arg);
    case NR(SET_EVENT): return change_event(*(uint32_t *)arg, EVENT_SET);
    case NR(RESET_EVENT): return change_event(*(uint32_t *)arg, EVENT_RESET);
    case NR(DESTROY_EVENT): return change_event(*(uint32_t *)arg, EVENT_DESTROY);
    case NR(ACQUIRE_VM):
    case NR(GET_TILE_CONFIG):
    case NR(SET_CU_MASK):
    case NR(SET_MEMORY_POLICY):
    case NR(SET_SCRATCH_BACKING_VA):
    case NR(SET_TRAP_HANDLER):
    case NR(UPDATE_QUEUE):
    case NR_RUNTIME_ENABLE:
        return 0;
    default:
        LOG(1, "unsupported KFD ioctl %#x\n", nr);
        return ENOTTY;
    }
}

/* ---- Device files: empty memfds that are recognised by number. ---- */

enum { NOT_OURS, KFD_FD, RENDER_FD };
static unsigned char fd_kinds[MAX_FDS];

static int fd_kind(int fd) { return fd >= 0 && fd < MAX_FDS ? fd_kinds[fd] : NOT_OURS; }

static int open_device(int kind)
{
    int fd = memfd_create(kind == KFD_FD ? "nullgpu-kfd" : "nullgpu-render", MFD_CLOEXEC);
    if (fd >= 0 && fd < MAX_FDS)
        fd_kinds[fd] = kind;
    return fd;
}

int open(const char *path, int flags, ...)
{
    va_list ap;
    va_start(ap, flags);
    mode_t mode = va_arg(ap, mode_t);
    va_end(ap);

    unsigned minor;
    if (!strcmp(path, "/dev/kfd"))
        return open_device(KFD_FD);
    if (sscanf(path, "/dev/dri/renderD%u", &minor) == 1 && minor - FIRST_RENDER_MINOR < cfg.gpus)
        return open_device(RENDER_FD);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
int open64(const char *, int, ...) __attribute__((alias("open")));

int close(int fd)
{
    if (fd_kind(fd))
        fd_kinds[fd] = NOT_OURS;
    return syscall(SYS_close, fd);
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list ap;
    va_start(ap, request);
    void *arg = va_arg(ap, void *);
    va_end(ap);

    if (fd_kind(fd) != KFD_FD)
        return syscall(SYS_ioctl, fd, request, arg);
    int error = kfd_ioctl(_IOC_NR(request), arg);
    LOG(2, "ioctl %#lx: %d\n", _IOC_NR(request), error);
    if (error)
        errno = error;
    return error ? -1 : 0;
}

/* Device mappings become shared anonymous memory. They show in RssShmem, which leaves RssAnon
 * comparable with a real system, where driver-owned pages are not charged to the process. */
void *mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset)
{
    if (!(flags & MAP_ANONYMOUS) && fd_kind(fd)) {
        flags |= MAP_ANONYMOUS | MAP_NORESERVE;
        fd = -1;
        offset = 0;
    }
    return (void *)syscall(SYS_mmap, addr, length, prot, flags, fd, offset);
}
void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

/* ---- libdrm. A device handle is just its descriptor. ---- */

int drmOpenRender(int minor) { (void)minor; return open_device(RENDER_FD); }
int drmClose(int fd) { return close(fd); }

int amdgpu_device_initialize(int fd, uint32_t *major, uint32_t *minor, amdgpu_device_handle *device)
{
    (void)fd;
    *major = 3;
    *minor = 57;
    *device = (amdgpu_device_handle)(intptr_t)open_device(RENDER_FD);
    return 0;
}

int amdgpu_device_get_fd(amdgpu_device_handle device) { return (int)(intptr_t)device; }
int amdgpu_device_deinitialize(amdgpu_device_handle device) { return close((int)(intptr_t)device); }
const char *amdgpu_get_marketing_name(amdgpu_device_handle device) { (void)device; return "Null GPU"; }

int amdgpu_query_gpu_info(amdgpu_device_handle device, struct amdgpu_gpu_info *info)
{
    (void)device;
    *info = (struct amdgpu_gpu_info){
        .family_id = cfg.gfx >= 100000 ? AMDGPU_FAMILY_NV : AMDGPU_FAMILY_AI,
        .gpu_counter_freq = GPU_CLOCK_KHZ,
    };
    return 0;
}
