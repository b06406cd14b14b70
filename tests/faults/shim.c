// Preloaded into the command, this counts the calls by which it changes files. At call number FAULT_AT it kills the
// process, or with FAULT=full makes that call and all later ones fail as on a full disk. Only paths in FAULT_IN count.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int fails(const char* path, int needsSpace) {
  static int calls = 0;
  if (strncmp(path, getenv("FAULT_IN"), strlen(getenv("FAULT_IN"))) != 0) return 0;
  if (++calls < atoi(getenv("FAULT_AT"))) return 0;
  if (strcmp(getenv("FAULT"), "full") != 0) raise(SIGKILL);
  if (needsSpace) errno = ENOSPC;
  return needsSpace;
}

static int failsAt(int descriptor, int needsSpace) {
  char link[64];
  char path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && fails(path, needsSpace);
}

#define WRAP(type, name, parameters, arguments, condition) \
  type name parameters { return (condition) ? -1 : ((type(*) parameters)dlsym(RTLD_NEXT, #name))arguments; }

WRAP(ssize_t, write, (int file, const void* bytes, size_t size), (file, bytes, size), failsAt(file, 1))
WRAP(ssize_t, pwrite, (int file, const void* bytes, size_t size, off_t at), (file, bytes, size, at), failsAt(file, 1))
WRAP(int, fsync, (int file), (file), failsAt(file, 1))
WRAP(int, mkdir, (const char* path, unsigned mode), (path, mode), fails(path, 1))
WRAP(int, rename, (const char* from, const char* to), (from, to), fails(to, 1))
WRAP(int, remove, (const char* path), (path), fails(path, 0))
WRAP(int, unlink, (const char* path), (path), fails(path, 0))
WRAP(int, unlinkat, (int folder, const char* name, int flags), (folder, name, flags), failsAt(folder, 0))
