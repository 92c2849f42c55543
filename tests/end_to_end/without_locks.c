/* Preloaded, this makes every file lock end with the error LOCK_ERROR. With 0, each is granted and excludes nobody. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int descriptor, int operation) {
    errno = LOCK_ERROR;
    return LOCK_ERROR ? -1 : 0;
}

int fcntl(int descriptor, int command, ...) {
    if (command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW)
        return flock(descriptor, 0);
    va_list rest;
    va_start(rest, command);
    long argument = va_arg(rest, long);
    va_end(rest);
    return syscall(SYS_fcntl, descriptor, command, argument);
}

int fcntl64(int descriptor, int command, ...) __attribute__((alias("fcntl")));
