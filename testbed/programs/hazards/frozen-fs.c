/*
 * Usage: frozen-fs FILE FOLDER USER
 * Mounts a FUSE file system on FOLDER for one user id, in which every name is FILE. Each line of
 * input freezes or thaws it, and is answered with "ok".
 *
 * It freezes between requests, so those who wait for it can still be killed. Its end frees them all.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static int device, file;
static struct {
    struct fuse_in_header header;
    union {
        struct fuse_read_in read;
        char bytes[1 << 16];
    };
} request;

static void reply(int error, void *body, size_t size)
{
    struct fuse_out_header header = { sizeof header + size, -error, request.header.unique };
    struct iovec parts[] = { { &header, sizeof header }, { body, size } };
    if (writev(device, parts, 2) < 0 && errno != ENOENT)
        err(1, "reply");
}

#define REPLY(type, ...) reply(0, &(struct type){ __VA_ARGS__ }, sizeof(struct type))

static struct fuse_attr attributes(unsigned long node)
{
    mode_t kind = node == FUSE_ROOT_ID ? S_IFDIR : S_IFREG;
    return (struct fuse_attr){ .ino = node, .size = lseek(file, 0, SEEK_END), .mode = kind | 0555, .nlink = 1 };
}

static void serve(void)
{
    static char content[1 << 20];
    if (read(device, &request, sizeof request) < 0)
        return;
    switch (request.header.opcode) {
    case FUSE_INIT:
        return REPLY(fuse_init_out, .major = 7, .minor = 31, .max_write = 4096);
    case FUSE_LOOKUP:
        return REPLY(fuse_entry_out, .nodeid = 2, .attr = attributes(2));
    case FUSE_GETATTR:
        return REPLY(fuse_attr_out, .attr = attributes(request.header.nodeid));
    case FUSE_OPEN:
        return REPLY(fuse_open_out, .open_flags = FOPEN_KEEP_CACHE);
    case FUSE_READ:
        return reply(0, content, pread(file, content, request.read.size, request.read.offset));
    case 52: /* FUSE_STATX, which squashfuse 0.6.1 leaves unanswered too */
    case FUSE_FORGET:
    case FUSE_BATCH_FORGET:
    case FUSE_INTERRUPT:
        return;
    default:
        return reply(ENOSYS, NULL, 0);
    }
}

int main(int argc, char **argv)
{
    char text[128];
    device = open("/dev/fuse", O_RDWR | O_NONBLOCK);
    if (argc != 4)
        errx(2, "usage: frozen-fs FILE FOLDER USER");
    snprintf(text, sizeof text, "fd=%d,rootmode=40000,user_id=%s,group_id=%s", device, argv[3], argv[3]);
    if ((file = open(argv[1], O_RDONLY)) < 0 || mount("frozen", argv[2], "fuse", MS_RDONLY, text))
        err(1, "cannot mount");
    struct pollfd sources[] = { { .fd = STDIN_FILENO, .events = POLLIN }, { .fd = device, .events = POLLIN } };
    for (int frozen = 0;; frozen = !frozen) {
        dprintf(STDOUT_FILENO, "ok\n");
        while (poll(sources, frozen ? 1 : 2, -1) > 0 && !sources[0].revents)
            serve();
        if (read(STDIN_FILENO, text, sizeof text) <= 0)
            return 0;
    }
}
