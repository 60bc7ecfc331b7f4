/* Preloaded into a build and all its processes: counts their writes under one folder, and fails a span of them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int is_full(int descriptor) {
    static long *state; /* The writes so far, the first that fails, and the first that succeeds again. */
    const char *folder = getenv("FULL_DISK_FOLDER");
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (!folder || readlink(link, path, sizeof path - 1) < 0 || strncmp(path, folder, strlen(folder))) return 0;
    if (!state) {
        int file = open(getenv("FULL_DISK_STATE"), O_RDWR);
        state = mmap(NULL, 3 * sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
    long number = __atomic_fetch_add(state, 1, __ATOMIC_SEQ_CST);
    return state[1] <= number && number < state[2];
}

#define FAILING(type, name, parameters, arguments)                 \
    type name parameters {                                         \
        if (is_full(descriptor)) return errno = ENOSPC, -1;        \
        return ((type(*) parameters)dlsym(RTLD_NEXT, #name)) arguments; \
    }

FAILING(ssize_t, write, (int descriptor, const void *data, size_t size), (descriptor, data, size))
FAILING(ssize_t, pwrite64, (int descriptor, const void *data, size_t size, off64_t at), (descriptor, data, size, at))
FAILING(int, ftruncate, (int descriptor, off_t size), (descriptor, size))
FAILING(int, fsync, (int descriptor), (descriptor))
