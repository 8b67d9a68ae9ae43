/*
 * Usage: interrupter STAND_IN cancel|backtrace|altstack event|no-event|release
 * Does the first inside the second, which is a call of opencl-stand-in.c, and prints how it went.
 */
// cc: -rdynamic
#include <csignal>
#include <cstdio>
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <string>
#include <sys/prctl.h>

static void *library;
static void (**interruption)();
static std::string which;
static bool went_well;

extern "C" __attribute__((noinline)) void call()
{
    long event;
    if (which == "release")
        ((int (*)(long))dlsym(library, "clReleaseEvent"))(64);
    else
        ((int (*)(void *, int, void *, long *))dlsym(library, "clEnqueueMarkerWithWaitList"))(
            nullptr, 0, nullptr, which == "event" ? &event : nullptr);
    asm volatile("");
}

/* It goes well if the destructors above the call run. */
static void *cancel(void *)
{
    struct Guard { ~Guard() { went_well = true; } } guard;
    *interruption = [] { pthread_cancel(pthread_self()), pthread_testcancel(); };
    call();
    return nullptr;
}

/* It goes well if the trace reaches the caller. */
static void *trace(void *)
{
    *interruption = [] {
        void *frames[32];
        Dl_info found;
        for (int depth = backtrace(frames, 32); depth--;)
            went_well |= dladdr(frames[depth], &found) && found.dli_saddr == (void *)call;
    };
    call();
    return nullptr;
}

/* A handler makes the same call from a stack above the thread's. It goes well if both return. */
static void *handle_signal(void *memory)
{
    const stack_t stack = { memory, 0, 1 << 16 };
    struct sigaction action = {};
    action.sa_flags = SA_ONSTACK;
    action.sa_handler = [](int) { *interruption = [] {}, call(); };
    *interruption = [] { raise(SIGUSR1); };
    went_well = !sigaltstack(&stack, nullptr) && !sigaction(SIGUSR1, &action, nullptr);
    call();
    return nullptr;
}

int main(int argc, char **argv)
{
    char high_memory[1 << 16];
    pthread_t thread;
    /* A crash is one of the outcomes, and should leave no core file. */
    if (argc != 4 || prctl(PR_SET_DUMPABLE, 0) || !(library = dlopen(argv[1], RTLD_NOW)))
        return 2;
    interruption = (decltype(interruption))dlsym(library, "interruption");
    const std::string what = argv[2];
    which = argv[3];
    if (pthread_create(&thread, nullptr, what == "cancel" ? cancel : what == "backtrace" ? trace : handle_signal, high_memory))
        return 2;
    pthread_join(thread, nullptr);
    return !went_well;
}
