// A libnvidia-ml.so.1 that says what the file `state` beside it says, read anew for each count:
//
//   gpu FREE             a GPU
//   mig INSTANCE FREE    a MIG device of the last GPU
//   compute PID BYTES    a process on the last of those; `graphics` likewise
//   hang, crash, refuse  what the driver does instead of answering
//
// With -DOLD it has only the calls of a driver from before MIG.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, MISMATCH = 18 };
typedef unsigned long long bytes;

struct process {
	unsigned pid;
	bytes used;
#ifndef OLD
	unsigned gpu_instance, compute_instance;
#endif
};

struct list {
	unsigned count;
	struct process processes[16];
};

struct device {
	bytes free;
	unsigned instance, parts;
	struct list compute, graphics;
};

// Each GPU is followed by its MIG devices.
static struct device devices[32], *gpus[32];
static unsigned gpu_count;

static int load(void)
{
	Dl_info self;
	char path[4096], line[128];
	dladdr(devices, &self);
	snprintf(path, sizeof path, "%.*s/state", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname);
	FILE *state = fopen(path, "r");
	if (!state)
		return NOT_FOUND;
	memset(devices, 0, sizeof devices);
	gpu_count = 0;
	struct device *next = devices;
	int status = SUCCESS;
	while (fgets(line, sizeof line, state)) {
		struct process process = { 0 };
		char kind[16];
		if (sscanf(line, "gpu %llu", &next->free) == 1) {
			gpus[gpu_count++] = next++;
		} else if (sscanf(line, "mig %u %llu", &next->instance, &next->free) == 2) {
			gpus[gpu_count - 1]->parts++;
			next++;
		} else if (sscanf(line, "%15s %u %llu", kind, &process.pid, &process.used) == 3) {
			struct list *list = *kind == 'c' ? &next[-1].compute : &next[-1].graphics;
			list->processes[list->count++] = process;
		} else if (strstr(line, "hang")) {
			pause();
		} else if (strstr(line, "crash")) {
			_exit(139);
		} else if (strstr(line, "refuse")) {
			status = MISMATCH;
		}
	}
	fclose(state);
	return status;
}

static int copy(struct device *device, struct list *list, unsigned *count, struct process *processes)
{
	if (device->parts)
		return NO_PERMISSION;
	unsigned room = *count;
	*count = list->count;
	if (room < list->count)
		return TOO_SMALL;
	memcpy(processes, list->processes, list->count * sizeof *processes);
	return SUCCESS;
}

const char *nvmlErrorString(int status) { return status == MISMATCH ? "Driver/library version mismatch" : "Not Found"; }
int nvmlInit_v2(void) { return load(); }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return !snprintf(text, size, "580.1"); }
int nvmlDeviceGetName(void *, char *text, unsigned size) { return !snprintf(text, size, "Stand-in"); }
int nvmlDeviceGetUUID(struct device *gpu, char *text, unsigned size) { return !snprintf(text, size, "GPU-%td", gpu - devices); }

int nvmlDeviceGetCount_v2(unsigned *count)
{
	int status = load();
	*count = gpu_count;
	return status;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **gpu)
{
	*gpu = gpus[index];
	return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(struct device *device, bytes total_free_used[3])
{
	total_free_used[0] = 80ULL << 30;
	total_free_used[1] = device->free;
	total_free_used[2] = total_free_used[0] - device->free;
	return device->parts ? NO_PERMISSION : SUCCESS;
}

#ifdef OLD
int nvmlDeviceGetComputeRunningProcesses(struct device *device, unsigned *count, struct process *processes)
{
	return copy(device, &device->compute, count, processes);
}
#else
int nvmlDeviceGetComputeRunningProcesses_v3(struct device *device, unsigned *count, struct process *processes)
{
	return copy(device, &device->compute, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v2(struct device *device, unsigned *count, struct process *processes)
{
	return copy(device, &device->graphics, count, processes);
}

int nvmlDeviceGetMigMode(struct device *gpu, unsigned *current, unsigned *pending)
{
	*current = *pending = 1;
	return gpu->parts ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(void *, unsigned *count)
{
	*count = 7;
	return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct device *gpu, unsigned slot, struct device **part)
{
	*part = gpu + 1 + slot;
	return slot < gpu->parts ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(struct device *part, unsigned *instance)
{
	*instance = part->instance;
	return SUCCESS;
}
#endif
