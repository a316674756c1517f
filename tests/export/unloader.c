/* Loads a library, calls it from a thread under two float modes, and unloads it: several times.
 * Prints how many threads the call started, and whether they may run on every CPU. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "third.h"

enum { COUNT = 1 << 21 };
static float x[COUNT], y[COUNT];
static int started, narrowest;

static int count_threads(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = 0;
  narrowest = CPU_SETSIZE;
  for (struct dirent *task; (task = readdir(tasks));) {
    cpu_set_t set;
    const int id = atoi(task->d_name);
    if (!id || id == getpid() || id == gettid() || sched_getaffinity(id, sizeof set, &set)) continue;
    count++;
    if (CPU_COUNT(&set) < narrowest) narrowest = CPU_COUNT(&set);
  }
  closedir(tasks);
  return count;
}

static void *use(void *path) {
  void *library = dlopen(path, RTLD_NOW);
  assert(library);
  __typeof__(third_create) *create = dlsym(library, "third_create");
  __typeof__(third_run) *run = dlsym(library, "third_run");
  __typeof__(third_destroy) *destroy = dlsym(library, "third_destroy");
  tilewright_tensor in = {x, TILEWRIGHT_F32, 1, (int64_t[]){COUNT}}, out = in;
  third_handle *handle;
  out.data = y;
  assert(!create(&handle, 0));
  for (int turn = 0; turn < 40; turn++) {
    fesetround(turn % 2 ? FE_DOWNWARD : FE_UPWARD);
    assert(!run(handle, &in, &out));
    for (int at = 0; at < COUNT; at += 997) assert(turn % 2 ? y[at] < 1 / 3.0 : y[at] > 1 / 3.0);
  }
  started = count_threads();
  destroy(handle);
  assert(!dlclose(library) && !dlopen(path, RTLD_NOW | RTLD_NOLOAD));
  return NULL;
}

int main(int count, char **words) {
  for (int at = 0; at < COUNT; at++) x[at] = 1;
  for (int turn = 0; turn < 3; turn++) {
    pthread_t thread;
    pthread_create(&thread, NULL, use, words[count - 1]);
    pthread_join(thread, NULL);
    if (turn == 2) printf("%d %d\n", started + 1, started ? narrowest : 0);
    while (count_threads()) sched_yield(); /* a thread that was joined is listed a moment longer */
  }
}
