/*
 * Preloaded into hipleak, this plays a kernel whose return probes are fatal under seccomp: a child
 * with a filter dies of SIGSYS in its third turn, where it calls a function whose return is probed.
 */
// cc: -shared
#define _GNU_SOURCE
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static pid_t parent;

__attribute__((constructor)) static void note_parent(void) { parent = getpid(); }

ssize_t recv(int socket, void *buffer, size_t length, int flags)
{
    static int turns;
    ssize_t received = syscall(SYS_recvfrom, socket, buffer, length, flags, NULL, NULL);
    if (getpid() != parent && prctl(PR_GET_SECCOMP) > 0 && ++turns == 3)
        raise(SIGSYS);
    return received;
}
