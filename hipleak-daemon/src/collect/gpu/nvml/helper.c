// Answers each byte on its socket with what NVML says of all GPUs, as `reply.rs` parses it.
//
// The host's loader runs this with NVML preloaded. It uses only the oldest symbols of glibc, so it
// runs on any host, and every NVML function is weak, so it runs with any driver.

#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

typedef struct device *device;
typedef unsigned long long bytes;
typedef int list_processes(device, unsigned *count, void *processes);

struct memory { bytes total, free, used; };
struct process_v1 { unsigned pid; bytes used; };
struct process_v2 { struct process_v1 v1; unsigned gpu_instance, compute_instance; };

#define WEAK __attribute__((weak))
WEAK const char *nvmlErrorString(int);
WEAK int nvmlInit_v2(void);
WEAK int nvmlSystemGetDriverVersion(char *, unsigned);
WEAK int nvmlDeviceGetCount_v2(unsigned *);
WEAK int nvmlDeviceGetHandleByIndex_v2(unsigned, device *);
WEAK int nvmlDeviceGetName(device, char *, unsigned);
WEAK int nvmlDeviceGetUUID(device, char *, unsigned);
WEAK int nvmlDeviceGetMemoryInfo(device, struct memory *);
WEAK int nvmlDeviceGetMigMode(device, unsigned *current, unsigned *pending);
WEAK int nvmlDeviceGetMaxMigDeviceCount(device, unsigned *);
WEAK int nvmlDeviceGetMigDeviceHandleByIndex(device, unsigned, device *);
WEAK int nvmlDeviceGetGpuInstanceId(device, unsigned *);

#define DECLARE(call) WEAK list_processes call, call##_v2, call##_v3
#define VERSIONS(call) call, call##_v3 ? call##_v3 : call##_v2
DECLARE(nvmlDeviceGetComputeRunningProcesses);
DECLARE(nvmlDeviceGetGraphicsRunningProcesses);
DECLARE(nvmlDeviceGetMPSComputeRunningProcesses);

#define OK(call, ...) (call && call(__VA_ARGS__) == 0)
#define UNKNOWN (~0ULL)
#define MOST_PROCESSES 4096
#define SOCKET 1

static void print_processes(device gpu, list_processes *v1, list_processes *v2)
{
	// With room to spare, because early releases of driver 535 write larger entries.
	static union {
		struct process_v1 v1[MOST_PROCESSES];
		struct process_v2 v2[2 * MOST_PROCESSES];
	} list;
	list_processes *call = v2 ? v2 : v1;
	unsigned count = MOST_PROCESSES;
	if (!OK(call, gpu, &count, &list))
		return;
	for (unsigned i = 0; i < count && i < MOST_PROCESSES; i++) {
		struct process_v1 process = v2 ? list.v2[i].v1 : list.v1[i];
		if (process.used != UNKNOWN)
			printf("process %u %llu\n", process.pid, process.used);
	}
}

static void print_memory(device gpu)
{
	struct memory memory;
	if (OK(nvmlDeviceGetMemoryInfo, gpu, &memory))
		printf("free %llu\n", memory.free);
	print_processes(gpu, VERSIONS(nvmlDeviceGetComputeRunningProcesses));
	print_processes(gpu, VERSIONS(nvmlDeviceGetGraphicsRunningProcesses));
	print_processes(gpu, VERSIONS(nvmlDeviceGetMPSComputeRunningProcesses));
}

static void print_gpu(unsigned index, device gpu)
{
	char name[96], uuid[96];
	if (!OK(nvmlDeviceGetName, gpu, name, sizeof name))
		snprintf(name, sizeof name, "NVIDIA GPU");
	if (!OK(nvmlDeviceGetUUID, gpu, uuid, sizeof uuid))
		snprintf(uuid, sizeof uuid, "%u", index);

	unsigned partitioned, pending, slots, instance;
	if (!OK(nvmlDeviceGetMigMode, gpu, &partitioned, &pending) || !partitioned) {
		printf("gpu %s (%s)\n", name, uuid);
		print_memory(gpu);
	} else if (OK(nvmlDeviceGetMaxMigDeviceCount, gpu, &slots)) {
		// MIG devices in one GPU instance share its memory, and so get one name.
		for (unsigned slot = 0; slot < slots; slot++) {
			device part;
			if (!OK(nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot, &part))
				continue;
			if (!OK(nvmlDeviceGetGpuInstanceId, part, &instance))
				instance = slot;
			printf("gpu %s (%s, MIG instance %u)\n", name, uuid, instance);
			print_memory(part);
		}
	}
}

static void require(int status)
{
	if (status == 0)
		return;
	printf("error %s\nend\n", nvmlErrorString ? nvmlErrorString(status) : "it cannot be loaded");
	fflush(NULL);
	_exit(1);
}

// The entry point, since the C library's own start-up code needs the glibc that it was built with.
#ifdef __x86_64__
__attribute__((force_align_arg_pointer))
#endif
void start(void)
{
	prctl(PR_SET_NAME, "hipleak-nvml");
	require(!nvmlInit_v2 || !nvmlDeviceGetCount_v2 ? -1 : nvmlInit_v2());
	for (char request; read(SOCKET, &request, 1) == 1; fflush(NULL)) {
		char version[80];
		if (OK(nvmlSystemGetDriverVersion, version, sizeof version))
			printf("driver %s\n", version);
		unsigned count;
		require(nvmlDeviceGetCount_v2(&count));
		for (unsigned index = 0; index < count; index++) {
			device gpu;
			if (OK(nvmlDeviceGetHandleByIndex_v2, index, &gpu))
				print_gpu(index, gpu);
		}
		printf("end\n");
	}
	_exit(0);
}
