/* For profiles. */

/* Takes the time from a launch's total as it starts, and adds it as it ends, when it counts a run. */
#include <time.h>
static void tw_clock(char *totals, int64_t launch, int has_ended) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  int64_t *own = (int64_t *)totals + 2 * launch, ns = time.tv_sec * 1000000000LL + time.tv_nsec;
  own[0] += has_ended ? ns : -ns, own[1] += has_ended;
}
