/*
 * Usage: acrobat STAND_IN
 * Speaks like rocm/puppet.c, and calls the stand-in for HSA in ways that a probe could make fatal.
 */
#include <csetjmp>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REQUIRE(condition)                                    \
    do {                                                      \
        if (!(condition)) {                                   \
            fprintf(stderr, "acrobat: not %s\n", #condition); \
            _exit(1);                                         \
        }                                                     \
    } while (0)

static int (*create_signal)(long, unsigned, const void *, unsigned long *);
static int (*destroy_signal)(unsigned long);
static void (**interruption)();
static unsigned long kept[1 << 16];
static long made, destroyed;
static jmp_buf landing;

static void create()
{
    REQUIRE(made < 1 << 16 && create_signal(1, 0, nullptr, &kept[made]) == 0);
    made++;
}

static void destroy() { REQUIRE(destroyed < made && destroy_signal(kept[destroyed++]) == 0); }

/* From another depth each time, so that abandoned calls lie all over the stack. */
static __attribute__((noinline)) void create_below(long depth)
{
    depth ? create_below(depth - 1) : create();
    asm volatile("");
}

static void jump_out(long depth)
{
    *interruption = [] { longjmp(landing, 1); };
    if (!setjmp(landing))
        create_below(depth);
    *interruption = nullptr;
}

static void throw_out()
{
    *interruption = [] { throw 1; };
    try {
        create();
    } catch (int) {
    }
    *interruption = nullptr;
}

/* From here on, any system call but these three kills the process. */
static void sandbox()
{
    sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_read, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    sock_fprog filter = { sizeof steps / sizeof *steps, steps };
    REQUIRE(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    REQUIRE(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

/* As code, without reading any of it. */
static void map(const char *path)
{
    int file = open(path, O_RDONLY);
    REQUIRE(mmap(nullptr, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) != MAP_FAILED);
    close(file);
}

static void obey(char *line)
{
    const char *name = strsep(&line, " ");
    auto is = [name](const char *command) { return !strcmp(name, command); };
    if (is("sandbox"))
        return sandbox();
    REQUIRE(line);
    if (is("map"))
        return map(line);
    for (long i = 0; i < atol(line); i++) {
        if (is("create"))
            create();
        else if (is("destroy"))
            destroy();
        else if (is("longjmp"))
            jump_out(i % 20);
        else if (is("throw"))
            throw_out();
        else
            REQUIRE(!"a known command");
    }
}

int main(int argc, char **argv)
{
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : nullptr;
    REQUIRE(library);
    create_signal = (decltype(create_signal))dlsym(library, "hsa_signal_create");
    destroy_signal = (decltype(destroy_signal))dlsym(library, "hsa_signal_destroy");
    interruption = (decltype(interruption))dlsym(library, "interruption");
    /* An abort is one of the outcomes, and should leave no core file. */
    REQUIRE(!prctl(PR_SET_DUMPABLE, 0));
    for (pid_t pid = getpid();;) {
        char line[4096];
        printf("ok pid=%d made=%ld destroyed=%ld\n", pid, made, destroyed);
        fflush(stdout);
        if (!fgets(line, sizeof line, stdin))
            _exit(0);
        line[strcspn(line, "\n")] = 0;
        obey(line);
    }
}
