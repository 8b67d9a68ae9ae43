/*
 * A program that does what its standard input says, one line at a time, and knows its own totals.
 * It links no runtime, so the test decides which file it loads, and when.
 *
 * Each line is answered with "ok pid=N made=N destroyed=N". Any failure ends the program.
 */
// cc: -O0 -rdynamic
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <hip/hip_runtime_api.h>
#include <hsa/hsa.h>

#define MOST_SIGNALS (1 << 20)
#define THREADS 8

#define REQUIRE(condition)                                   \
    do {                                                     \
        if (!(condition)) {                                  \
            fprintf(stderr, "puppet: not %s\n", #condition); \
            _exit(1);                                        \
        }                                                    \
    } while (0)
#define CALL(name, ...) ((__typeof__(&name))symbol(#name))(__VA_ARGS__)

static void *library;
static hsa_signal_t kept[MOST_SIGNALS];
static long kept_count, made, destroyed;
static char **arguments;

static void *serve(void *unused);

static void *symbol(const char *name)
{
    void *address = dlsym(library, name);
    REQUIRE(address);
    return address;
}

/* HSA withholds its signal pool from forked children, which here go on using it. */
int madvise(void *address, size_t length, int advice)
{
    return advice == MADV_DONTFORK ? 0 : syscall(SYS_madvise, address, length, advice);
}

static hsa_signal_t make_signal(void)
{
    hsa_signal_t signal;
    REQUIRE(CALL(hsa_signal_create, 1, 0, NULL, &signal) == HSA_STATUS_SUCCESS);
    __atomic_add_fetch(&made, 1, __ATOMIC_RELAXED);
    return signal;
}

static void end_signal(hsa_signal_t signal)
{
    REQUIRE(CALL(hsa_signal_destroy, signal) == HSA_STATUS_SUCCESS);
    __atomic_add_fetch(&destroyed, 1, __ATOMIC_RELAXED);
}

/* ---- Signals that cross threads, through a pipe ---- */

static int conveyor[2];

static void *produce(void *count)
{
    for (long i = 0; i < (long)count; i++) {
        hsa_signal_t signal = make_signal();
        REQUIRE(write(conveyor[1], &signal, sizeof signal) == sizeof signal);
    }
    return NULL;
}

static void *consume(void *count)
{
    for (long i = 0; i < (long)count; i++) {
        hsa_signal_t signal;
        REQUIRE(read(conveyor[0], &signal, sizeof signal) == sizeof signal);
        end_signal(signal);
    }
    return NULL;
}

/* ---- Commands ---- */

static void load(const char *path)
{
    library = dlopen(path, RTLD_NOW);
    if (!library)
        fprintf(stderr, "puppet: %s\n", dlerror());
    REQUIRE(library);
}

static void init(void) { REQUIRE(CALL(hsa_init) == HSA_STATUS_SUCCESS); }
static void shut_down(void) { REQUIRE(CALL(hsa_shut_down) == HSA_STATUS_SUCCESS); }

static void create(long count)
{
    REQUIRE(kept_count + count <= MOST_SIGNALS);
    while (count--)
        kept[kept_count++] = make_signal();
}

static void destroy(long count)
{
    REQUIRE(count <= kept_count);
    while (count--)
        end_signal(kept[--kept_count]);
}

static void cross_threads(long count)
{
    pthread_t threads[2 * THREADS];
    REQUIRE(!pipe(conveyor));
    for (int i = 0; i < 2 * THREADS; i++)
        REQUIRE(!pthread_create(&threads[i], NULL, i % 2 ? consume : produce, (void *)count));
    for (int i = 0; i < 2 * THREADS; i++)
        pthread_join(threads[i], NULL);
    close(conveyor[0]);
    close(conveyor[1]);
}

/* The out-arguments hold plausible handles, so only the status tells that these calls failed. */
static void fail_hsa(void)
{
    hsa_signal_t signal = { 0x1000 };
    REQUIRE(CALL(hsa_signal_create, 1, 1, NULL, &signal) != HSA_STATUS_SUCCESS);
    REQUIRE(CALL(hsa_signal_create, 1, 0, NULL, NULL) != HSA_STATUS_SUCCESS);
}

static void fail_hip(void)
{
    void *pointer = (void *)0x1000;
    hipEvent_t event = (hipEvent_t)0x1000;
    REQUIRE(CALL(hipMalloc, &pointer, 1ULL << 50) != hipSuccess);
    REQUIRE(CALL(hipEventCreateWithFlags, &event, 0x4000) != hipSuccess);
    REQUIRE(CALL(hipMalloc, &pointer, 0) == hipSuccess);
    REQUIRE(CALL(hipFree, NULL) == hipSuccess);
}

static void events(long count)
{
    for (hipEvent_t event; count--;)
        REQUIRE(CALL(hipEventCreate, &event) == hipSuccess);
}

static void allocate(long bytes)
{
    void *pointer;
    REQUIRE(CALL(hipMalloc, &pointer, bytes) == hipSuccess);
}

static void rename_to(const char *hex)
{
    unsigned char name[16] = { 0 };
    for (int i = 0; i < 15 && sscanf(hex + 2 * i, "%2hhx", &name[i]) == 1; i++)
        continue;
    REQUIRE(!prctl(PR_SET_NAME, name));
}

static void fork_child(void)
{
    int status;
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child)
        REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    else
        made = destroyed = 0;
}

static void exit_process(void) { _exit(0); }
static void exec_self(void) { REQUIRE(!execv(arguments[0], arguments)); }

static void exit_main_thread(void)
{
    pthread_t successor;
    REQUIRE(!pthread_create(&successor, NULL, serve, NULL));
    pthread_exit(NULL);
}

static const struct command {
    const char *name;
    void (*plain)(void), (*number)(long), (*text)(const char *);
} commands[] = {
    { "load", .text = load },                   /* dlopen PATH; later commands call that file */
    { "init", .plain = init },                  /* hsa_init */
    { "shut-down", .plain = shut_down },        /* hsa_shut_down */
    { "create", .number = create },             /* N signals */
    { "destroy", .number = destroy },           /* the newest N */
    { "cross", .number = cross_threads },       /* 8 threads create N each; 8 others destroy them */
    { "fail-hsa", .plain = fail_hsa },          /* calls that acquire nothing */
    { "fail-hip", .plain = fail_hip },          /* calls that acquire and release nothing */
    { "events", .number = events },             /* N HIP events */
    { "allocate", .number = allocate },         /* hipMalloc of N bytes */
    { "name", .text = rename_to },              /* the process name, in hex */
    { "fork", .plain = fork_child },            /* the child answers until its "exit" */
    { "exit", .plain = exit_process },
    { "exec", .plain = exec_self },
    { "exit-main", .plain = exit_main_thread }, /* another thread answers from now on */
};

static void obey(char *line)
{
    const char *name = strsep(&line, " ");
    const struct command *c = commands, *end = commands + sizeof commands / sizeof *commands;
    while (c < end && strcmp(name, c->name))
        c++;
    REQUIRE(c < end && (c->plain || line));
    if (c->plain)
        c->plain();
    else if (c->number)
        c->number(atol(line));
    else
        c->text(line);
}

static void *serve(void *unused)
{
    for (;;) {
        /* Unlike getpid, this is the id in the namespace whose /proc is mounted. */
        char pid[16] = "", line[4096];
        REQUIRE(readlink("/proc/self", pid, sizeof pid - 1) > 0);
        printf("ok pid=%s made=%ld destroyed=%ld\n", pid, made, destroyed);
        fflush(stdout);
        if (!fgets(line, sizeof line, stdin))
            _exit(0);
        line[strcspn(line, "\n")] = 0;
        obey(line);
    }
    return unused;
}

int main(int argc, char **argv)
{
    (void)argc;
    arguments = argv;
    serve(NULL);
}
