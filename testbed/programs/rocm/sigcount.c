/*
 * sigcount: an LD_PRELOAD counter of calls to the exported HSA signal functions, which is what a
 * uprobe on those symbols sees. The workload reads `sigcount`; totals are also printed at each
 * hsa_shut_down and at exit.
 *
 *   SIGCOUNT_DROP=N   swallow every Nth hsa_signal_destroy, to imitate a leak inside HIP
 */
// cc: -shared
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include <hsa/hsa_ext_amd.h>

#include "sigcount.h"

struct sigcount sigcount;
static long drop_every;

__attribute__((constructor)) static void configure(void)
{
    const char *text = getenv("SIGCOUNT_DROP");
    drop_every = text ? atol(text) : 0;
}

static void count(long *counter)
{
    __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED);
    long live = sigcount_live(&sigcount);
    if (live > sigcount.peak) /* racy, but close enough */
        sigcount.peak = live;
}

static void report(const char *when)
{
    fprintf(stderr, "sigcount at %s: create=%ld amd_create=%ld destroy=%ld live=%ld peak=%ld\n", when,
            sigcount.create, sigcount.amd_create, sigcount.destroy, sigcount_live(&sigcount), sigcount.peak);
}

__attribute__((destructor)) static void report_exit(void) { report("exit"); }

/* Not RTLD_NEXT: that misses a runtime that was loaded as part of a plug-in. */
static void *real(const char *name)
{
    return dlsym(dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
}

#define FORWARD(counter, name, ...)          \
    static __typeof__(&name) next;           \
    if (!next)                               \
        next = real(#name);                  \
    hsa_status_t status = next(__VA_ARGS__); \
    if (status == HSA_STATUS_SUCCESS)        \
        count(&sigcount.counter);            \
    return status

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t n, const hsa_agent_t *consumers,
                               hsa_signal_t *signal)
{
    FORWARD(create, hsa_signal_create, value, n, consumers, signal);
}

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t n, const hsa_agent_t *consumers,
                                   uint64_t attributes, hsa_signal_t *signal)
{
    FORWARD(amd_create, hsa_amd_signal_create, value, n, consumers, attributes, signal);
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal)
{
    static long calls;
    if (drop_every && __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED) % drop_every == 0)
        return HSA_STATUS_SUCCESS;
    FORWARD(destroy, hsa_signal_destroy, signal);
}

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                              void (*callback)(hsa_status_t, hsa_queue_t *, void *), void *data,
                              uint32_t private_size, uint32_t group_size, hsa_queue_t **queue)
{
    FORWARD(queue_create, hsa_queue_create, agent, size, type, callback, data, private_size, group_size, queue);
}

hsa_status_t hsa_shut_down(void)
{
    report("hsa_shut_down");
    FORWARD(shut_down, hsa_shut_down);
}
