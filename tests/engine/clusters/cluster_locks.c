/* Preload this to give the files below $LOCKS_BELOW the locks of a cluster's file system.
 * With $LOCKS=none every call fails, as on Lustre without flock. Otherwise every call succeeds and sees no
 * other holder, as on a second host of Lustre with localflock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_below(int fd) {
    char link[64], path[4096] = "", *folder = getenv("LOCKS_BELOW");
    sprintf(link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && !strncmp(path, folder, strlen(folder));
}

static int answer(void) {
    if (strcmp(getenv("LOCKS"), "none")) return 0;
    errno = ENOSYS;
    return -1;
}

int flock(int fd, int operation) {
    int (*real)(int, int) = dlsym(RTLD_NEXT, "flock");
    return is_below(fd) ? answer() : real(fd, operation);
}

int fcntl(int fd, int command, ...) {
    int (*real)(int, int, ...) = dlsym(RTLD_NEXT, "fcntl");
    va_list rest;
    va_start(rest, command);
    struct flock *lock = va_arg(rest, struct flock *);
    va_end(rest);
    int asks = command == F_GETLK || command == F_OFD_GETLK;
    int sets = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
    if (!(asks || sets) || !is_below(fd)) return real(fd, command, lock);
    if (asks) lock->l_type = F_UNLCK;
    return answer();
}

int fcntl64(int, int, ...) __attribute__((alias("fcntl")));
