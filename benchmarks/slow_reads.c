/* Loaded with LD_PRELOAD, this makes some files behave as on a network file system.

   Every read of a file whose real path matches the pattern SLOW_READS_OF first sleeps for a millisecond,
   whatever its size and whatever is cached. Sleeps in different threads overlap, as requests to a server
   do, and read-ahead hints save nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static void round_trip(int descriptor) {
    const char *pattern = getenv("SLOW_READS_OF");
    char entry[40], target[PATH_MAX] = {0};
    sprintf(entry, "/proc/self/fd/%d", descriptor);
    if (pattern && readlink(entry, target, PATH_MAX - 1) > 0 && fnmatch(pattern, target, 0) == 0)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

/* The body of a wrapper: wait, then call the C library's function of the same name. */
#define AFTER_A_ROUND_TRIP(function, ...)                \
    static __typeof__(function) *original;               \
    if (!original) original = dlsym(RTLD_NEXT, __func__); \
    round_trip(fd);                                      \
    return original(fd, __VA_ARGS__)

ssize_t read(int fd, void *to, size_t size) { AFTER_A_ROUND_TRIP(read, to, size); }
ssize_t pread(int fd, void *to, size_t size, off_t offset) { AFTER_A_ROUND_TRIP(pread, to, size, offset); }
ssize_t pread64(int fd, void *to, size_t size, off64_t offset) { AFTER_A_ROUND_TRIP(pread64, to, size, offset); }

ssize_t preadv64(int fd, const struct iovec *parts, int count, off64_t offset) {
    AFTER_A_ROUND_TRIP(preadv64, parts, count, offset);
}

ssize_t preadv64v2(int fd, const struct iovec *parts, int count, off64_t offset, int flags) {
    AFTER_A_ROUND_TRIP(preadv64v2, parts, count, offset, flags);
}
