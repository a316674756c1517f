/* What generated code and the thread pool agree on. A task returns 0, or 1 after a failure. */
typedef struct tw_context tw_context;
typedef int (*tw_task)(tw_context *, const void *args, int64_t begin, int64_t end, char *scratch);
struct tw_context {
  /* Runs `task` over 0..units on up to `threads` threads, each with `bytes` of scratch. */
  int (*launch)(tw_context *, tw_task, const void *args, int64_t units, int threads, int64_t bytes);
  int threads; /* how many a launch from here may use */
  /* 0, -1 for no memory, -2 for an interrupt, or the number of a failed check; then its values */
  int64_t *status;
  /* The estimated cycles that this thread may work before it polls for an interrupt. A launch that
   * finds it overdrawn polls, and again after each quantum of the overdraft. */
  int64_t credit;
  void *scratch; /* the pool's own */
  /* What a task has left in its scratch for the launch's later tasks on this thread; 0 at first. */
  int64_t kept;
};
enum { TW_QUANTUM = 1 << 22 };
/* Charges work that no launch accounts for. Gives 1 if the call must stop. */
#define TW_POLL(cx, cycles) \
  (__builtin_expect(((cx)->credit -= (cycles)) < 0, 0) && (cx)->launch(cx, 0, 0, 0, 1, 0))
