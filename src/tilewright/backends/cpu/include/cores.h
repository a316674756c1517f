/* How many threads this process should run, by the rules of Tilewright's own runtime. */

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef __linux__
#ifndef TILEWRIGHT_SYSROOT /* where /proc and /sys are mounted */
#define TILEWRIGHT_SYSROOT ""
#endif

int omp_get_num_places(void) __attribute__((weak));
int omp_get_place_num_procs(int) __attribute__((weak));
void omp_get_place_proc_ids(int, int *) __attribute__((weak));

static int abi_quota = INT_MAX;

/* Reads up to two numbers from a file of a cgroup. */
static void abi_read(const char *controllers, const char *group, const char *name, long long *to) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, TILEWRIGHT_SYSROOT "/sys/fs/cgroup/%s%s/%s", controllers, group, name);
  FILE *file = fopen(path, "re");
  if (file && fscanf(file, "%lld %lld", to, to + 1) < 1) *to = 0;
  if (file) fclose(file);
}

/* The least quota of the process's cgroup and of those above it. */
static void abi_find_quota(void) {
  FILE *groups = fopen(TILEWRIGHT_SYSROOT "/proc/self/cgroup", "re");
  for (char line[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
    if (!group) continue;
    *group++ = 0;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
      long long limit[3] = {0}; /* the quota and its period */
      *end = 0;
      abi_read(controllers, group, *controllers ? "cpu.cfs_quota_us" : "cpu.max", limit);
      if (*controllers && limit[0] > 0) abi_read(controllers, group, "cpu.cfs_period_us", limit + 1);
      if (limit[0] > 0 && limit[1] > 0) abi_quota = fewest(abi_quota, (limit[0] - 1) / limit[1] + 1);
    }
  }
  if (groups) fclose(groups);
}

/* An OpenMP runtime that binds threads has pinned the caller to one of its places. */
static void abi_find_places(void) {
  if (!omp_get_num_places || !(getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") ||
                               getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY")))
    return;
  for (int place = 0; place < omp_get_num_places(); place++) {
    int count = omp_get_place_num_procs(place), members[count + 1];
    omp_get_place_proc_ids(place, members);
    while (count--) CPU_SET_S(members[count], sizeof tw_cpus, (cpu_set_t *)tw_cpus);
  }
}

static void abi_survey(void) { abi_find_quota(), abi_find_places(); }
#endif

static int abi_cores(void) {
  int64_t cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, abi_survey);
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) {
    CPU_OR(&allowed, &allowed, (cpu_set_t *)tw_cpus);
    cores = CPU_COUNT(&allowed);
  }
  cores = fewest(cores, abi_quota);
#endif
  const char *asked = getenv("OMP_NUM_THREADS");
  const long most = asked ? strtol(asked, NULL, 10) : 0;
  return (int)(most > 0 ? fewest(cores, most) : cores);
}
